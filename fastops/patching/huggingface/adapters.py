"""PEFT's LoRA layers, whose weights our products read. Every private name of PEFT's that we use is here.

PEFT usually wraps a model's layers after patch, so a block recognises these by their code, patched or not.
"""

import sys
from typing import Any

import torch
from torch import nn

from fastops.nn.fusable import KIND_TESTS, own_hook, unusual_weights
from fastops.ops.core.layer import Adapted, Parameters
from fastops.ops.core.random import draw_seed
from fastops.ops.core.recipes import recipe_of
from fastops.patching import swap
from fastops.patching.rule import qualified_name
from fastops.patching.stock import Stock

LORA, MODULES_TO_SAVE = "peft.tuners.lora.layer.Linear", "peft.utils.other.ModulesToSaveWrapper"
_stocks: dict[type, Stock] = {}


def _class_named(name: str) -> Any:
    home, _, cls = name.rpartition(".")
    return getattr(sys.modules.get(home), cls, None)


def is_lora(layer: Any) -> bool:
    """DoRA and the quantised bases are told apart by `why_not_folded`."""
    return "lora_A" in layer._modules and "base_layer" in layer._modules


def base_of(layer: Any) -> Any:
    return layer._modules["base_layer"]


def _active(layer: Any) -> list[str]:
    """The names of the adapters that the layer would run now."""
    state = layer.__dict__
    if state["_disable_adapters"] or state["merged_adapters"]:
        return []
    names, known = state["_active_adapter"], layer._modules["lora_A"]._modules
    return [name for name in ([names] if isinstance(names, str) else names) if name in known]


def _pieces(layer: Any, name: str) -> list[Any]:
    return [layer._modules[kind]._modules[name] for kind in ("lora_A", "lora_B", "lora_dropout")]


def _why_not_run_as(module: Any, *classes: type) -> str | None:
    """Why a call might do more than the known code of one of these classes."""
    cls = type(module)
    if cls not in classes:
        return f"it is a {qualified_name(cls)}"
    if cls not in _stocks:
        if torch.compiler.is_compiling():
            return "it has not yet run uncompiled"
        _stocks[cls] = Stock(cls, (), is_trusted=cls is nn.Identity)
    if "_hf_hook" in module.__dict__ or swap.has_foreign_forward(module):
        return "something else has replaced its forward"
    return own_hook(module) or _stocks[cls].why_not_run_by(module) or unusual_weights(module)


def why_not_folded(layer: Any) -> str | None:
    """For the layer's own options. Its base layer is a part like any other."""
    state, names = layer.__dict__, _active(layer)
    if state["_disable_adapters"] and state["merged_adapters"]:
        return "it is about to unmerge its adapter"
    if not names:
        return None
    if len(names) > 1:
        return "it has several active adapters"
    if names[0] in state["lora_variant"]:
        return f"its adapter is a {type(state['lora_variant'][names[0]]).__name__}"
    a, b, dropout = _pieces(layer, names[0])
    reason = (
        _why_not_run_as(a, nn.Linear)
        or _why_not_run_as(b, nn.Linear)
        or _why_not_run_as(dropout, nn.Identity, nn.Dropout)
    )
    if reason:
        return f"of its adapter: {reason}"
    if a._parameters["bias"] is not None or b._parameters["bias"] is not None:
        return "its adapter has a bias"
    dtypes = [each._parameters["weight"].dtype for each in (a, b)] + [base_of(layer).weight.dtype]
    if 0 < dtypes.count(torch.float64) < 3 or not isinstance(state["scaling"][names[0]], int | float):
        return "its adapter has an unusual dtype or scale"
    return None


def _why_not_read(layer: Any) -> str | None:
    if torch.compiler.is_compiling():
        return "its adapter is left to the compiler"
    return _why_not_run_as(layer, _class_named(LORA)) or why_not_folded(layer)


def why_not_own_call(layer: Any) -> str | None:
    return "its adapter is left to the compiler" if torch.compiler.is_compiling() else why_not_folded(layer)


KIND_TESTS[LORA] = _why_not_read
KIND_TESTS[MODULES_TO_SAVE] = lambda wrapper: _why_not_run_as(wrapper, _class_named(MODULES_TO_SAVE))


def with_adapter(layer: Any, base: Parameters) -> Parameters | Adapted:
    """Draws the seed of the adapter's dropout."""
    names = _active(layer)
    if not names:
        return base
    a, b, dropout = _pieces(layer, names[0])
    a, b, rate = a._parameters["weight"], b._parameters["weight"], dropout.training * dropout.__dict__.get("p", 0.0)
    seed = draw_seed(a.device) if rate else None
    return Adapted(*base, a, b, float(layer.scaling[names[0]]), seed, rate, recipe_of(base))


def active_copy(layer: Any) -> Any:
    """The layer that `modules_to_save` would call now, or else the layer itself."""
    held = layer._modules
    if "modules_to_save" not in held or "original_module" not in held:
        return layer
    names = layer.active_adapters
    is_off = layer.disable_adapters or not names or any([name not in layer._adapters for name in names])
    return held["original_module"] if is_off else held["modules_to_save"][names[0]]
