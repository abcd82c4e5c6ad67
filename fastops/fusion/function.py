"""`fuse`, and the function that it returns."""

import functools
import itertools
import numbers
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fastops.fusion import activations, listing, op  # noqa: F401 (importing activations adds their rules)
from fastops.fusion.execution import common_shape
from fastops.fusion.graph import C_TYPES, Graph
from fastops.fusion.program import Program
from fastops.fusion.tracing import trace
from fastops.fusion.values import Builder, Value
from fastops.ops.core.checks import check_dense, complaint
from fastops.ops.core.torch_internals import not_traced

# (the kind of each argument, the keywords, the default dtype, the device type if autocast is on)
Signature = tuple[tuple[tuple[Any, ...], ...], tuple[str, ...], torch.dtype, str | None]
Slots = tuple[int, ...]

_functions: "weakref.WeakValueDictionary[str, FusedFunction]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class _Call:
    """Sorts the arguments into what a trace depends on, and what a kernel reads."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        kinds = [self._take(index, value) for index, value in enumerate(args)]
        kinds += [self._take(name, value) for name, value in kwargs.items()]
        if not self.tensors:
            raise TypeError(complaint("fuse", "the number of tensor arguments", 0, "at least one"))
        device = "cuda" if self.tensors[0].is_cuda else self.tensors[0].device.type
        autocast = device if device != "meta" and torch.is_autocast_enabled(device) else None
        self.signature: Signature = (tuple(kinds), tuple(kwargs), torch.get_default_dtype(), autocast)

    def _take(self, name: int | str, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Tensor):
            check_dense("fuse", f"argument {name}", value, self.tensors[0].device if self.tensors else None)
            if value.dtype not in C_TYPES:
                accepted = "bool, uint8, a signed integer, or a float of 16 bits or more"
                raise TypeError(complaint("fuse", f"the dtype of argument {name}", value.dtype, accepted))
            self.tensors.append(value)
            return "tensor", len(self.tensors) - 1, value.dtype, value.dim() > 0
        if value is None or isinstance(value, (bool, str, torch.dtype)):
            return "fixed", value
        if isinstance(value, (int, torch.SymInt, numbers.Integral)):
            integer: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
            if not torch.compiler.is_compiling() and not -(2**63) <= integer < 2**63:
                raise ValueError(complaint("fuse", f"argument {name}", value, "an integer that fits in int64"))
            self.integers.append(integer)
            return "integer", len(self.integers) - 1
        if isinstance(value, (float, torch.SymFloat, numbers.Real)):
            self.reals.append(float(value))
            return "real", len(self.reals) - 1
        accepted = "a tensor, a real number, a bool, a string, a dtype or None"
        raise TypeError(complaint("fuse", f"argument {name}", f"of type {type(value).__name__}", accepted))


class _Trace:
    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        kinds, keywords, default_dtype, autocast = signature
        builder = Builder(Graph(), default_dtype, autocast)
        positional = len(kinds) - len(keywords)

        def stand_in(kind: str, *details: Any) -> Any:
            if kind == "fixed":
                return details[0]
            return builder.tensor(*details) if kind == "tensor" else builder.number(kind, *details)

        def call(*values: Any) -> Any:
            return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

        result = trace(builder, call, [stand_in(*kind) for kind in kinds])
        is_single = not isinstance(result, tuple | list)
        self._outputs: list[Value] = [result] if is_single else list(result)
        if not self._outputs or not all(isinstance(each, Value) and each.shaped_by for each in self._outputs):
            raise TypeError(complaint("fuse", "the result", "not all tensors", "a tensor, or a tuple of tensors"))
        self.outline = is_single, tuple(tuple(sorted(each.shaped_by)) for each in self._outputs)
        self._programs: dict[Slots, Program] = {}

    def program(self, outputs: Slots) -> Program:
        if outputs not in self._programs:
            chosen = [self._outputs[index] for index in outputs]
            shaped_by = [slot for each in chosen for slot in each.shaped_by]
            self._programs[outputs] = Program.of([(each.expr, each.dtype) for each in chosen], shaped_by)
        return self._programs[outputs]


# These take a function's key, which torch.compile guards on. It would take one closure for another.
@not_traced
def _outline(key: str, signature: Signature) -> tuple[bool, tuple[Slots, ...]]:
    """Whether the result is a bare tensor, and whose shapes each output has."""
    return _functions[key]._trace(signature).outline


@not_traced
def _program(key: str, signature: Signature, outputs: Slots) -> tuple[str, Slots]:
    program = _functions[key]._trace(signature).program(outputs)
    return program.text, program.slots


def _groups(shaped_by: tuple[Slots, ...], tensors: list[Tensor]) -> list[Slots]:
    """The outputs that have one shape, and so share a kernel."""
    if all([slots == shaped_by[0] for slots in shaped_by]):
        common_shape([tensors[slot] for slot in shaped_by[0]])  # for its error, which is then the same under compile
        return [tuple(range(len(shaped_by)))]
    shapes = [common_shape([tensors[slot] for slot in slots]) for slots in shaped_by]
    groups: list[list[int]] = []
    for index, shape in enumerate(shapes):
        alike = [group for group in groups if len(shapes[group[0]]) == len(shape) and shapes[group[0]] == shape]
        if alike:
            alike[0].append(index)
        else:
            groups.append([index])
    return [tuple(group) for group in groups]


class FusedFunction:
    """What `fuse` returns. Call it as you would the original, which is its `__wrapped__`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(complaint("fuse", "fn", f"of type {type(function).__name__}", "a function"))
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[Signature, _Trace] = {}
        self._key = f"fused{next(_serial_numbers)}"
        _functions[self._key] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any([isinstance(value, Proxy) for value in (*args, *kwargs.values())]):
            return self._function(*args, **kwargs)  # Inside another fused function, it joins that one's kernel.
        call = _Call(args, kwargs)
        is_single, shaped_by = _outline(self._key, call.signature)
        results: list[Any] = [None] * len(shaped_by)
        for outputs in _groups(shaped_by, call.tensors):
            text, slots = _program(self._key, call.signature, outputs)
            tensors = op.run(text, [call.tensors[slot] for slot in slots], call.integers, call.reals)
            for position, index in enumerate(outputs):
                results[index] = tensors[position]
        return results[0] if is_single else tuple(results)

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The CUDA C that a call with these arguments runs. They may be on any device."""
        return "\n".join(listing.forward(*part) for part in self._parts(_Call(args, kwargs)))

    def backward_source(self, *args: Any, **kwargs: Any) -> str:
        """The same for the gradients of the arguments that require one."""
        return "\n".join(listing.backward(*part) for part in self._parts(_Call(args, kwargs)))

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (FusedFunction, (self._function,))

    def _trace(self, signature: Signature) -> _Trace:
        if signature not in self._traces:
            self._traces[signature] = _Trace(self._function, signature)
        return self._traces[signature]

    def _parts(self, call: _Call) -> Iterator[tuple[Program, list[Tensor]]]:
        traced = self._trace(call.signature)
        for outputs in _groups(traced.outline[1], call.tensors):
            program = traced.program(outputs)
            yield program, [call.tensors[slot] for slot in program.slots]


def fuse(fn: Callable[..., Any]) -> FusedFunction:
    """Makes one kernel of an elementwise function of tensors and numbers, and one of its gradient.

    `fn` is traced once for each combination of dtypes. What it reads besides its arguments is fixed by then.
    """
    return FusedFunction(fn)
