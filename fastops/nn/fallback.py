"""Says, once, that a module leaves work to PyTorch or runs without its fusion."""

import warnings
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fastops.ops.core.torch_internals import not_traced

# In a patched module: its record, which fastops.patching keeps.
PATCH = "_fastops"

_said: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class FallbackWarning(UserWarning):
    """Speed was lost, and nothing else."""


@not_traced
def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)


def say_once(module: nn.Module, outcome: str, reason: str) -> None:
    """The modules of one `patch` share their memory, so a model's layers do not each say the same."""
    message = f"fastops: {type(module).__name__} {outcome}, because {reason}"
    if not torch.compiler.is_compiling():
        patch = module.__dict__.get(PATCH)
        said = _said.setdefault(module, set()) if patch is None else patch.said
        if message in said:
            return
        said.add(message)
    _warn(message)
