"""What a forward gets for `self`. It notes each setting that is read, since the reading holds only while those do."""

import copy
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from fastops.patching.huggingface.internals import IMPLEMENTATION, NAME
from fastops.patching.huggingface.reading.probe import Opaque, Probe, Trial, Unreadable, require

_LARGEST_TENSOR = 1 << 17
_MISSING = "<missing>"


class Guard(NamedTuple):
    """A setting by its value, a tensor by its shape, and a layer by its width."""

    path: tuple[str, ...]
    kind: str
    expected: Any


def attribute(owner: Any, name: str) -> Any:
    """`getattr`, which takes several times as long for a module's layers and parameters."""
    if isinstance(owner, nn.Module):
        if name in owner._modules:
            return owner._modules[name]
        if name in owner._parameters:
            return owner._parameters[name]
    return getattr(owner, name, _MISSING)


def width_of(layer: Any) -> int | None:
    """Of a linear layer's result, whatever wraps the layer."""
    width = layer.__dict__.get("out_features") or layer.__dict__.get("nf")
    if width is None and "original_module" in layer._modules:
        return width_of(layer._modules["original_module"])
    return width


def holds(guards: tuple[Guard, ...], module: nn.Module) -> bool:
    state, layers = module.__dict__, module._modules
    for path, kind, expected in guards:
        name = path[0]
        value = state[name] if name in state else layers[name] if name in layers else attribute(module, name)
        for inner in path[1:]:
            value = attribute(value, inner)
        if kind == "layer":
            is_same = isinstance(value, nn.Module) and width_of(value) == expected
        elif kind == "tensor":
            is_same = isinstance(value, Tensor) and value.shape == expected
        else:
            is_same = type(value) is type(expected) and value == expected
        if not is_same:
            return False
    return True


def _is_setting(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool | int | float | str | FunctionType | BuiltinFunctionType)


class Subject:
    """A module that is being read, in training mode or not."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], training: bool, hides_index: bool) -> None:
        self.module, self.forward, self.training = module, forward, training
        self.hides_index = hides_index  # so that one reading serves every layer of a model
        self.guards: dict[tuple[str, ...], Guard] = {}
        self.parameters = list(inspect.signature(forward).parameters.values())[1:]

    def setting(self, *path: str) -> Any:
        """For a reader's own use. None if there is none."""
        value: Any = Run(self, Trial(frozenset())).stand_in
        for name in path:
            value = getattr(value, name, None)
        return value


class Run:
    """One call of the subject's forward."""

    def __init__(self, subject: Subject, trial: Trial, dtype: Any = None) -> None:
        self.subject, self.trial, self.dtype = subject, trial, dtype  # of the parameters
        self.tensors: dict[str, Probe] = {}
        self.idle: list[str] = []  # the layers that gave their input back
        self.on_call: Callable[..., Any] = self._call_layer
        self.attend: Any = None
        self.stand_in = StandIn(self, subject.module, ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.subject.forward(self.stand_in, *args, **kwargs)

    def _call_layer(self, name: str, *args: Any, **kwargs: Any) -> Any:
        require(len(args) == 1 and not kwargs, f"its {name} takes more than a tensor")
        layer = attribute(self.subject.module, name)
        if type(layer) is nn.Dropout and not (self.read(layer, (name, "training")) and self.read(layer, (name, "p"))):
            self.idle.append(name)
            return args[0]
        return self.trial.call(name, args[0], width_of(layer))

    def read(self, owner: Any, path: tuple[str, ...]) -> Any:
        name, subject = path[-1], self.subject
        if name == IMPLEMENTATION:
            return NAME
        if path == ("layer_idx",) and subject.hides_index and hasattr(owner, name):
            return Opaque(name)
        value = subject.training if name == "training" else attribute(owner, name)
        if isinstance(value, PreTrainedConfig):
            return StandIn(self, value, path)
        if isinstance(value, nn.Module):
            subject.guards[path] = Guard(path, "layer", width_of(value))
            return StandIn(self, value, path)
        if isinstance(value, Tensor):
            subject.guards[path] = Guard(path, "tensor", value.shape)
            require(len(path) == 1 and 0 < value.numel() <= _LARGEST_TENSOR and value.dim(), f"it reads its {name}")
            return self.tensors.setdefault(name, self.trial.probe(*value.shape, dtype=self.dtype))
        require(_is_setting(value), f"it reads its {name}")
        subject.guards[path] = Guard(path, "setting", copy.deepcopy(value))
        if value is _MISSING:
            raise AttributeError(name)
        return copy.deepcopy(value)


class StandIn:
    """For the module, its config or one of its layers."""

    def __init__(self, run: Run, owner: Any, path: tuple[str, ...]) -> None:
        vars(self)["stands_for"] = run, owner, path

    def __getattr__(self, name: str) -> Any:
        run, owner, path = self.stands_for
        member = inspect.getattr_static(type(owner), name, None) if not path else None
        if isinstance(member, FunctionType):
            return MethodType(member, self)
        if isinstance(member, property):
            return member.__get__(self)
        return run.read(owner, (*path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unreadable(f"it sets its {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run, _, path = self.stands_for
        require(len(path) == 1, "it calls a layer of a layer")
        return run.on_call(path[0], *args, **kwargs)
