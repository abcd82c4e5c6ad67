"""The modules through which a mask passes to an attention function, and whether they would mind ours."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fastops.ops.core.torch_internals import not_traced
from fastops.patching import swap
from fastops.patching.huggingface.internals import DECORATORS, EAGER, IMPLEMENTATION, INTERFACE, attention_name
from fastops.patching.huggingface.reading.eager import read_eager
from fastops.patching.huggingface.reading.reader import Reader
from fastops.patching.proof import definition_of
from fastops.patching.stock import Stock, unsharded

# They compare their attention's name, and were found to compute the same under ours.
KNOWN_BY_FINGERPRINT = ("transformers.models.gpt2.modeling_gpt2.GPT2Attention",)

_stocks: dict[type, tuple[Stock, str | None]] = {}
_passes: dict[type, bool] = {}


@not_traced
def uses_interface(cls: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return code is not None and INTERFACE in code.co_names


def modules_of(backbone: nn.Module) -> Iterator[nn.Module]:
    """All but those of the models inside it."""
    for module in backbone.children():
        if not isinstance(module, PreTrainedModel):
            yield module
            yield from modules_of(module)


def attentions_of(backbone: nn.Module) -> list[Any]:
    return [module for module in modules_of(backbone) if uses_interface(type(module)) and "config" in vars(module)]


@not_traced
def _takes_mask(cls: type[nn.Module]) -> bool:
    if cls not in _passes:
        names = inspect.signature(cls.forward).parameters
        _passes[cls] = any("mask" in name for name in names) and not issubclass(cls, PreTrainedModel)
    return _passes[cls]


def mask_carriers(owner: nn.Module) -> list[nn.Module]:
    """Each layer, inside any list or wrapper of torch's, and its attention."""
    found = []
    for module in owner._modules.values():
        if module is None:
            continue
        if _takes_mask(type(module)):
            found += [module, *mask_carriers(module)]
        elif module._modules and unsharded(type(module)).__module__.startswith("torch."):
            found += mask_carriers(module)
    return found


def _objection(node: ast.AST) -> str | None:
    """Our mask turns into the stock one for any use but a test of its type."""
    if isinstance(node, ast.Raise):
        return None
    if isinstance(node, ast.Attribute) and node.attr == IMPLEMENTATION:
        return "it asks for its attention's name"
    if isinstance(node, ast.Call):
        callee, arguments = ast.unparse(node.func), " ".join(map(ast.unparse, node.args))
        if callee == f"{INTERFACE}.get_interface":
            return None
        asks_type = callee.endswith("is_tensor") or (callee == "isinstance" and "Tensor" in arguments)
        if asks_type and "mask" in arguments:
            return "it asks whether its mask is a tensor"
    return next(filter(None, map(_objection, ast.iter_child_nodes(node))), None)


def _read(cls: type[nn.Module]) -> tuple[Stock, str | None]:
    stock = Stock(cls, DECORATORS)
    if stock.name in KNOWN_BY_FINGERPRINT and stock.is_known:
        return stock, None
    if not stock.proof.has_source:
        return stock, "its source cannot be found"
    if uses_interface(cls) and EAGER not in stock.proof.names:
        return stock, "it has no eager attention of the usual name"
    return stock, next(filter(None, [_objection(definition_of(each)) for each in stock.proof.functions]), None)  # type: ignore[arg-type]


def _entry(module: nn.Module) -> tuple[Stock, str | None]:
    cls = unsharded(type(module))
    if cls not in _stocks or not _stocks[cls][0].proof.holds():
        if torch.compiler.is_compiling():
            return _stocks[nn.Identity][0], "its code has changed since it was last read"
        _stocks[cls] = _read(cls)
    return _stocks[cls]


def why_minds(module: Any) -> str | None:
    """Why its code might do something else under our attention's name, or with our mask."""
    return _entry(module)[1]


def asks_for_name(attention: Any) -> bool:
    """It is read under our name alone, but may run under any."""
    stock, objection = _entry(attention)
    return (
        stock.name in KNOWN_BY_FINGERPRINT or bool(objection) or "is_flash_attention_requested" in stock.proof.all_names
    )


def why_not_carried_by(module: Any, config: Any) -> str | None:
    if swap.has_foreign_forward(module):
        return "something else has replaced its forward"
    own = module.__dict__.get("config", config)
    if own is not config and attention_name(own) != attention_name(config) and uses_interface(type(module)):
        return "its config names another attention"
    return why_minds(module)


_stocks[nn.Identity] = Stock(nn.Identity, ()), None  # It has no readings, and stands in for a class that is unread.
eager_form = Reader("softmax attention", read_eager, lambda module: _entry(module)[0])
