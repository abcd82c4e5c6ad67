"""Saves and loads a run's parts: its model, its optimizer, and whatever else has a `state_dict`."""

import copy
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fastops.checkpoint import archive, generators, matching, tree
from fastops.checkpoint.archive import CheckpointError
from fastops.ops.core.torch_internals import compiled_module

_MISMATCHES_SHOWN = 3


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def _unwrapped(part: Any) -> Any:
    """DDP and torch.compile put a prefix on every key."""
    if isinstance(part, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(part.module)
    inner = compiled_module(part)
    return part if inner is None else _unwrapped(inner)


def checked_parts(parts: dict[str, Stateful | None]) -> dict[str, Stateful]:
    for name, part in parts.items():
        if part is not None and not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                f"fastops.checkpoint: {name} is a {type(part).__name__};"
                " expected an object with state_dict and load_state_dict"
            )
    return {name: _unwrapped(part) for name, part in parts.items() if part is not None}


def gpus_of(parts: Iterable[Stateful]) -> list[torch.device]:
    """The GPUs whose generators belong to the run."""
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
    if not modules and torch.cuda.is_initialized():
        return [torch.device("cuda", torch.cuda.current_device())]
    return list(dict.fromkeys(p.device for module in modules for p in module.parameters() if p.is_cuda))


@contextmanager
def _saving(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise CheckpointError(f"cannot save {path}: {error}") from None


def check_savable(path: Path, parts: dict[str, Stateful], *, has_trained: bool) -> None:
    """Raises what `save` would, and copies nothing. Before any training, a part need not have its state yet."""
    for name, part in parts.items():
        try:
            state = part.state_dict()
        except Exception:
            if has_trained:
                raise
            continue
        if not has_trained and isinstance(state, dict):
            state = {key: value for key, value in state.items() if not torch.nn.parameter.is_lazy(value)}
        with _saving(path):
            tree.Encoder().encode(state, name)


def save(path: str | os.PathLike[str], /, *, step: int, **parts: Stateful | None) -> None:
    """Writes `step`, the random state, and each part that is not None. A save that fails leaves `path` as it was."""
    given, encoder = checked_parts(parts), tree.Encoder()
    manifest: dict[str, Any] = {"step": operator.index(step), "parts": {}}
    with _saving(path):
        for name, part in given.items():
            manifest["parts"][name] = {**matching.describe(part), "state": encoder.encode(part.state_dict(), name)}
    manifest["random"] = encoder.encode(generators.capture(gpus_of(given.values())), "random")
    archive.write(Path(os.path.expanduser(path)), manifest, encoder.arrays)


def _located(path: str | os.PathLike[str]) -> Path:
    """Release 0.1.0 saved "~/run.npz" in a folder named "~". That file counts until there is one at home."""
    expanded = os.path.expanduser(path)
    return Path(path if os.path.exists(path) and not os.path.exists(expanded) else expanded)


def _matching_state(reader: archive.Reader, name: str, part: Stateful) -> Any:
    saved = reader.manifest["parts"]
    if name not in saved:
        raise CheckpointError(f"it has no {name}, only {', '.join(saved) or 'a step and the random state'}")
    state = reader.decode(saved[name]["state"])
    if problems := matching.mismatches(part, saved[name], state):
        more = [f"and {len(problems) - _MISMATCHES_SHOWN} more"] * (len(problems) > _MISMATCHES_SHOWN)
        raise CheckpointError(f"its {name} does not match: {'; '.join(problems[:_MISMATCHES_SHOWN] + more)}")
    return state


def _snapshot(part: Stateful) -> Any:
    state = part.state_dict()
    if isinstance(part, torch.optim.Optimizer):  # Loading replaces its tensors, and never writes to them.
        return state
    if not isinstance(part, torch.nn.Module):
        return copy.deepcopy(state)
    for key, value in state.items():
        if not torch.nn.parameter.is_lazy(value):
            state[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    return state


def load(path: str | os.PathLike[str], /, *, restore_random: bool = True, **parts: Stateful | None) -> int:
    """Loads the given parts in place, on their own devices, and returns the step. If it raises, nothing has changed."""
    given = checked_parts(parts)
    with archive.reading(_located(path)) as reader:
        step = operator.index(reader.manifest["step"])
        states = {name: _matching_state(reader, name, part) for name, part in given.items()}
        random_state = reader.decode(reader.manifest["random"])
    # A part's own loader may still refuse its state, after others have taken theirs.
    with ExitStack() as undo:
        try:
            for name, part in given.items():
                undo.callback(part.load_state_dict, _snapshot(part))
                part.load_state_dict(states[name])
            if restore_random:
                name, gpus = "random state", gpus_of(given.values())
                undo.callback(generators.restore, generators.capture(gpus), gpus)
                generators.restore(random_state, gpus)
        except Exception as error:
            raise CheckpointError(f"cannot load {path}: its {name} was refused: {error}") from error
        undo.pop_all()
    return step
