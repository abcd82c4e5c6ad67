"""The rule for a model's stack of layers: our attention runs whenever nothing else would meet our mask."""

import ast
import functools
import inspect
from typing import Any

import torch
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.core import torch_internals
from fastops.ops.core.torch_internals import not_traced
from fastops.patching.gate import stock_of
from fastops.patching.huggingface import carriers, trl_head
from fastops.patching.huggingface.attention import former_attention, former_name
from fastops.patching.huggingface.internals import CACHES, MASK, NAMES, RENAMES_ARGUMENT, attention_name
from fastops.patching.huggingface.masks import Mask, no_padding
from fastops.patching.huggingface.switch import note_former
from fastops.patching.proof import definition_of, name_of
from fastops.patching.rule import Forward

_STOCK_NAMES = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


@functools.cache
def _only_makes_masks_of_padding(function: Any) -> bool:
    """Whether its `attention_mask` goes nowhere but into transformers' masks, which also get positions."""
    nodes = list(ast.walk(definition)) if (definition := definition_of(function)) else []
    makers = [node for node in nodes if isinstance(node, ast.Call) and "create_" in ast.unparse(node.func)]
    passed = [each.value for call in makers for each in call.keywords]
    passed += [value for node in nodes if isinstance(node, ast.Dict) for value in node.values]
    passed += [node.value for node in nodes if isinstance(node, ast.NamedExpr)]
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == MASK and isinstance(node.ctx, ast.Load)]
    has_positions = any(isinstance(each, ast.Name) and each.id == "position_ids" for each in passed)
    is_recurrent = any("recurrent" in ast.unparse(call.func) for call in makers)
    return has_positions and not is_recurrent and bool(uses) and all(use in passed for use in uses)


@not_traced
def _may_be_told_no_padding(cls: type[nn.Module]) -> bool:
    return _only_makes_masks_of_padding(inspect.unwrap(cls.forward))


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Given no mask, transformers would wait for the GPU to look for packed sequences, where there can be none."""
    trl_head.route()
    tokens = args[0] if len(args) == 1 else None if args else kwargs.get("input_ids")
    is_bare = all([kwargs.get(name) is None for name in (MASK, "position_ids", *CACHES)])
    if isinstance(tokens, torch.Tensor) and tokens.dim() == 2 and is_bare and _may_be_told_no_padding(type(self)):
        kwargs[MASK] = no_padding(tokens)
    return stock_of(self).core(self, *args, **kwargs)


def hand_back(stock: Forward, backbone: Any, /, *args: Any, **kwargs: Any) -> Any:
    if attention_name(backbone.config) not in NAMES:
        return stock(backbone, *args, **kwargs)
    former = former_attention(backbone)
    if not torch.compiler.is_compiling():
        note_former(backbone, former)  # for layers that are new since patch
    with former_name(backbone):  # generate, or a model around this one, may have made the masks already.
        return stock(backbone, *[_as_stock(each, former) for each in args], **_as_stock(kwargs, former))


def _as_stock(mask: Any, former: str) -> Any:
    if type(mask) is dict:
        return {kind: _as_stock(each, former) for kind, each in mask.items()}
    return mask.stock(former) if isinstance(mask, Mask) else mask


def _could_see_mask(module: nn.Module) -> bool:
    """torch's own hooks, such as FSDP's, pass arguments on as they are."""
    hooks = [hook for key, hook in module._forward_hooks.items() if key in module._forward_hooks_with_kwargs]
    return any([not _is_torchs(hook) for hook in (*hooks, *module._forward_pre_hooks.values())])


def _is_torchs(hook: Any) -> bool:
    return (hook.__module__ or "").startswith("torch.")


@not_traced
def _has_global_hook_on_inputs() -> bool:
    return not all(map(_is_torchs, torch_internals.global_hooks_on_inputs()))


@not_traced
def _replaced_function(former: str) -> str | None:
    """A model's eager attention is read. The others keep to transformers' interface."""
    tables: list[Any] = [ALL_MASK_ATTENTION_FUNCTIONS, *[ALL_ATTENTION_FUNCTIONS] * (former != "eager")]
    for table in tables:
        function = inspect.unwrap(table[former], stop=lambda outer: name_of(outer) != RENAMES_ARGUMENT)
        if not name_of(function).startswith("transformers."):
            return f"something else has been registered as {former!r}"
    if former == "sdpa" and name_of(nn.functional.scaled_dot_product_attention) != "scaled_dot_product_attention":
        return "something else has replaced torch's scaled_dot_product_attention"
    return None


def _unknown_code(backbone: Any, modules: list[nn.Module], former: str) -> str | None:
    config = backbone.config
    for module in modules:
        if reason := carriers.why_not_carried_by(module, config):
            return f"of its {type(module).__name__}: {reason}"
    return _replaced_function(former)


def parts(backbone: Any) -> str | None:
    if (name := attention_name(backbone.config)) not in NAMES:
        return f"its config names the attention {name!r}"
    modules = carriers.mask_carriers(backbone)
    if any([_could_see_mask(module) for module in modules]) or _has_global_hook_on_inputs():
        return "a hook on one of its layers is to see the stock mask"
    return _unknown_code(backbone, modules, former_attention(backbone))


def inputs(backbone: Any, /, *_: Any, output_attentions: Any = None, **__: Any) -> str | None:
    """GPT-2's layers do not tell their attention function."""
    is_asked = backbone.config.output_attentions if output_attentions is None else output_attentions
    return "the attention's weights were asked for" if is_asked else None


def first_obstacle(backbone: Any) -> str | None:
    config, attentions = backbone.config, carriers.attentions_of(backbone)
    name = attention_name(config)
    former = former_attention(backbone) if name in NAMES else name
    if former not in _STOCK_NAMES:
        return f"it has an attention of its own, {name!r}"
    if config.output_attentions:
        return "its config asks for the attention's weights"
    head_size = min(vars(attention).get("head_dim") or 0 for attention in attentions)
    if head_size > MAX_HEAD_SIZE:
        return f"its head size, {head_size}, is above {MAX_HEAD_SIZE}"
    unknown = [carriers.eager_form.reading(attention).failure for attention in attentions if former == "eager"]
    if unknown and all(unknown):
        return f"of its eager attention: {unknown[0]}"
    modules = list(dict.fromkeys([*carriers.mask_carriers(backbone), *attentions]))
    return carriers.why_minds(backbone) or _unknown_code(backbone, modules, former)
