"""Gives one module another forward, and takes it away again.

The forward is bound to the instance, so the module's class stays what other code expects. A copy would go on calling
the original, so the instance also gets methods that bind its copies anew.
"""

from collections import defaultdict
from types import MethodType
from typing import Any
from weakref import WeakSet

from torch import nn

from fastops.nn.fallback import PATCH
from fastops.patching.catalog import custom_rule, rule_for
from fastops.patching.gate import Gate, Patch, function_of, gate_for
from fastops.patching.hub_kernels import is_from_hub
from fastops.patching.rule import Forward, Rule
from fastops.patching.stock import unsharded
from fastops.patching.wrappers import places_inside, put_inside

# accelerate's hooks take the place of `forward`, and call what was there by the second name.
_SLOTS = ("forward", "_old_forward")
# In a model that fastops 0.1 patched and pickled: the class that the module had before.
_FORMER_CLASS = "_fastops_stock"

# Every module that has each rule, copies included.
patched: defaultdict[Rule, WeakSet[nn.Module]] = defaultdict(WeakSet)


def patch_of(module: nn.Module) -> Patch | None:
    """Reads `vars`, since a wrapper may answer for the attributes of the module inside it."""
    return vars(module).get(PATCH)


def _slot(module: nn.Module) -> str:
    return "_old_forward" if "_hf_hook" in module.__dict__ and "_old_forward" in module.__dict__ else "forward"


def has_foreign_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get(_slot(module))
    if forward is None:
        return False
    function, patch = function_of(forward), module.__dict__.get(PATCH)
    if function is type(module).forward or (patch is not None and function is patch.bound):
        return False
    return not is_from_hub(module, function)


def install(module: nn.Module, gate: Gate, said: set[str]) -> None:
    vars(module)[PATCH] = Patch(gate, gate.forward, said)
    if places := places_inside(module, gate.rule.wrappers):
        put_inside(module, places, gate.forward)
    else:
        vars(module)[_slot(module)] = MethodType(gate.forward, module)
    patched[gate.rule].add(module)
    for method in _COPIERS:
        vars(module)[method.__name__] = MethodType(method, module)


def _our_slots(module: nn.Module) -> list[str]:
    state = vars(module)
    return [slot for slot in _SLOTS if function_of(state.get(slot)) is state[PATCH].bound]


def remove(module: nn.Module) -> None:
    state = vars(module)
    for slot in _our_slots(module):
        if slot == "forward":
            del state[slot]
        else:
            state[slot] = MethodType(type(module).forward, module)
    patched[state[PATCH].gate.rule].discard(module)
    for name in _OUR_NAMES:
        del state[name]


def undo_first_release(module: nn.Module, model: nn.Module) -> None:
    if stock := vars(module).pop(_FORMER_CLASS, None):
        module.__class__ = stock
        if rule := rule_for(stock):
            rule.leave(module, model)


def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
    """For pickle and copy. The code is proven again where the module is loaded."""
    patch = vars(self)[PATCH]
    state: Any = type(self).__reduce_ex__(self, protocol)[2]
    left_out = (*_OUR_NAMES, *[slot for slot in _our_slots(self) if slot == "forward"])
    rule = patch.gate.rule
    arguments = (type(self), patch.said, *([rule.forward, patch.gate.stock.cls] if rule.is_custom else []))
    return _patched_blank, arguments, {name: value for name, value in state.items() if name not in left_out}


def _patched_blank(cls: Any, said: set[str], forward: Forward | None = None, stock: Any = None) -> nn.Module:
    module, stock = cls.__new__(cls), stock or unsharded(cls)
    rule = rule_for(stock) or (forward and custom_rule(forward))
    if rule:
        install(module, gate_for(stock, rule), said)
    return module


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    replica, patch = type(self)._replicate_for_data_parallel(self), vars(self)[PATCH]
    if _our_slots(self) == ["forward"]:
        install(replica, patch.gate, patch.said)
    return replica


def _blank(stock: Any, forward: Forward) -> nn.Module:
    """The pickles of fastops 0.1 name this, and the rules' forwards. Another `patch` moves such a module again."""
    return object.__new__(stock)


_COPIERS = (__reduce_ex__, _replicate_for_data_parallel)
_OUR_NAMES = (PATCH, *[method.__name__ for method in _COPIERS])
