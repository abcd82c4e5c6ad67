"""The rewrites, in the order in which they run."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fastops.backend.graph import Op
from fastops.backend.replacing import Rule
from fastops.backend.vocabulary import TARGETS
from fastops.ops.core.checks import complaint

_F = TypeVar("_F", bound=Callable[..., Any])

# The larger patterns come first, and take the pieces that a smaller one would.
BUILT_IN = ["experts", "loss", "attention", "rope", "qkv", "norm", "mlp", "stacked", "linear"]
BUILT_IN += ["batch_norm", "group_norm", "conv", "pool", "embedding"]
# These join what the others have made. FP8 is applied to single layers, so it does without them.
BLOCKS = ["pre_norm", "post_norm"]
BUILT_IN += BLOCKS


class Rewrite(NamedTuple):
    name: str
    ops: tuple[Op, ...]
    rule: Rule
    kernels: tuple[str, ...] = ()  # the families that it runs, which a cold cache builds together
    # It starts from calls of these names in Dynamo's own spelling, changes the graph itself, and says whether it has.
    is_before_reading: bool = False


_registered: dict[str, Rewrite] = {}


def register(*ops: str, name: str | None = None) -> Callable[[_F], _F]:
    """Adds `rewrite(graph, node)`, which runs on each node of these ops, before fastops' own rewrites.

    It returns None if the node does not match, raises `Leave` with a reason for the report, or returns the node that is
    to replace it; or a dict of old nodes and new ones. A rewrite with the name of an earlier one takes its place.
    """
    for op in ops or (None,):
        if not isinstance(op, str) or op not in TARGETS:
            raise ValueError(complaint("backend.register", "op", repr(op), f"one of {', '.join(sorted(TARGETS))}"))

    def add(rule: _F) -> _F:
        _registered[name or rule.__name__] = Rewrite(name or rule.__name__, ops, rule)
        return rule

    return add


def rewrites() -> list[Rewrite]:
    modules = {name: importlib.import_module(f"fastops.backend.rewrites.{name}") for name in BUILT_IN}
    ours = [
        Rewrite(name, each.OPS, each.rewrite, each.KERNELS, getattr(each, "IS_BEFORE_READING", False))
        for name, each in modules.items()
    ]
    return [*_registered.values(), *[each for each in ours if each.name not in _registered]]
