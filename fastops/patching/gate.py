"""Decides, on each call of a patched module, between the rule's forward and the stock one.

Whatever is not known to be right goes to the stock forward, which then says so once.
"""

import inspect
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastops.nn.fallback import PATCH, say_once
from fastops.nn.fusable import PLAIN_TYPES, Kind, unusual_weights
from fastops.ops.core import torch_internals
from fastops.ops.core.torch_internals import not_traced
from fastops.patching.lazy import Lazy
from fastops.patching.rule import Forward, Rule
from fastops.patching.speed import slower_dtype
from fastops.patching.stock import Stock, unsharded

FALLS_BACK = "runs its stock forward"

# How an op refuses its arguments.
_REFUSALS = (TypeError, ValueError, IndexError, NotImplementedError)


class Gate:
    """One rule, for one class as it is now.

    A call enters at `forward`, which the module is given. It passes copies of the stock forward's decorators, and
    reaches `_choose`.
    """

    def __init__(self, cls: type[nn.Module], rule: Rule) -> None:
        self.rule = rule
        self.stock = Stock(cls, rule.decorators, is_trusted=rule.is_custom or rule.is_read, known_as=rule.known_as)
        self.kind: Kind = rule.kind or rule.forward
        self.keywords = _keywords(self.stock, rule)

        def choose(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _choose(self, module, args, kwargs)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            patch = module.__dict__.get(PATCH)
            if patch is None:  # A library that has wrapped this function goes on calling it after unpatch.
                return type(module).forward(module, *args, **kwargs)
            if reason := patch.why_not(module):
                say_once(module, FALLS_BACK, reason)
                return rule.hand_back(type(module).forward, module, *args, **kwargs)
            return patch.gate.decorated(module, *args, **kwargs)

        self.decorated = self.stock.decorated(_with_own_code(choose))
        self.forward = _with_own_code(forward)
        # Trainer and generate read the signature. functools.wraps would let accelerate unwrap to the stock forward.
        self.forward.__signature__ = inspect.signature(cls.forward)
        self.forward.__doc__ = cls.forward.__doc__


_gates: dict[tuple[type, Rule], Gate] = {}


def gate_for(cls: type[nn.Module], rule: Rule) -> Gate:
    """A custom rule keeps its first gate, since it was written for the forward that the class had then."""
    gate = _gates.get((cls, rule))
    if gate is None or not (rule.is_custom or gate.stock.proof.holds()):
        gate = _gates[cls, rule] = Gate(cls, rule)
    return gate


@dataclass(eq=False)
class Patch:
    """What a patched module holds. `said` is shared with the rest of its model."""

    gate: Gate  # another, once FSDP has changed the class
    bound: Forward
    said: set[str]
    form: Any = None  # what its rule last read of it

    def why_not(self, module: nn.Module) -> str | None:
        """All that concerns the module itself."""
        cls, stock = type(module), self.gate.stock
        if cls is not stock.cls:
            if unsharded(cls) is not stock.cls or (cls.forward is not stock.forward and torch.compiler.is_compiling()):
                return f"it was patched as a {stock.cls.__name__}, and its class has changed"
            if cls.forward is not stock.forward:
                self.gate = gate_for(cls, self.gate.rule)
        return self.gate.stock.why_not_run_by(module) or unusual_weights(module) or self.gate.rule.obstacle(module)

    def why_not_inlined(self, module: nn.Module, kind: Kind) -> str | None:
        """Why its parent may not do its work, taking it for a `kind`."""
        if kind is not self.gate.kind:
            return f"it is a {type(module).__name__}"
        if function_of(module.forward) is not self.bound:
            return "something else has replaced its forward"
        if type(module).__call__ is not _MODULE_CALL and not torch.compiler.is_compiling():
            return "something else has replaced its __call__"
        return self.why_not(module) or self.gate.rule.parts(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        return Patch(self.gate, self.bound, memo.setdefault(id(self.said), set()))


_MODULE_CALL = nn.Module.__call__


def function_of(method: Any) -> Forward | None:
    return method.__func__ if isinstance(method, MethodType) else None


def stock_of(module: nn.Module) -> Stock:
    """For a rule's forward."""
    return module.__dict__[PATCH].gate.stock


def _choose(gate: Gate, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule = gate.rule
    if rule.is_pure and args and isinstance(args[0], Lazy):  # It chooses its own kernel, by what is asked of it.
        return rule.hand_back(gate.stock.core, module, *args, **kwargs)
    reason = (
        transformation()
        or unknown_keyword(kwargs, gate.keywords)
        or unusual_input((*args, *kwargs.values()))
        or rule.parts(module)
        or rule.inputs(module, *args, **kwargs)
    )
    if not reason:
        if not rule.is_pure:
            return rule.forward(module, *args, **kwargs)
        try:
            return rule.forward(module, *args, **kwargs)
        except _REFUSALS as error:
            reason = "our op refuses its arguments"
            if not torch.compiler.is_compiling():
                if not str(error).startswith("fastops."):
                    raise
                reason = f"{str(error).partition(' is ')[0].replace(': ', ' refuses ', 1)} as given"
    result = rule.hand_back(gate.stock.core, module, *args, **kwargs)
    say_once(module, FALLS_BACK, reason)  # Only now, since a call that is simply wrong has raised the stock error.
    return result


@not_traced
def transformation() -> str | None:
    """What is running the model, if it would not understand our ops."""
    if torch_internals.is_transformed():
        return "it is under torch.func or forward-mode differentiation"
    if torch.jit.is_tracing() or torch_internals.is_exporting_to_onnx():
        return "it is being traced for TorchScript or ONNX"
    for mode in torch_internals.function_modes():
        if not type(mode).__module__.startswith("torch."):
            return f"{type(mode).__name__} may override torch's functions"
    return None


def unknown_keyword(kwargs: dict[str, Any], known: frozenset[str] | None) -> str | None:
    """One that is None asks for nothing, and is passed on."""
    for name, value in kwargs.items():
        if known is not None and name not in known and value is not None:
            return f"it was given the unknown argument {name}"
    return None


def unusual_input(values: tuple[Any, ...]) -> str | None:
    for value in values:
        if type(value) in PLAIN_TYPES:
            if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_complex():
                return "it was given a sparse, nested, quantised or complex tensor"
            if reason := slower_dtype(value):
                return reason
        elif isinstance(value, Tensor | torch.fx.Proxy):
            return f"it was given a {type(value).__name__}"
    return None


def _keywords(stock: Stock, rule: Rule) -> frozenset[str] | None:
    ours = inspect.signature(rule.forward).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in ours.values())
    if rule.keywords is None or (takes_any and rule.is_custom):
        return None
    if not takes_any:
        return frozenset(ours)
    return rule.keywords | frozenset(stock.defaults)


def _with_own_code(function: Any) -> Any:
    """torch.compile limits how often one code object is compiled, and each class would count as once."""
    return FunctionType(function.__code__.replace(), function.__globals__, None, None, function.__closure__)
