"""Which of a model's layers run in FP8. A layer carries its recipe as an attribute, which no `state_dict` has."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from fastops import toolchain
from fastops.nn.fusable import FLOAT8

# A product's gain grows with its weight's area, and the casts' cost with its two sides. This is the least ratio of the
# two, which a square weight of 768 has.
LEAST_SIZE = 384
HEAD, ROUTER, TOO_SMALL = "it is the head", "it is a router", "it is too small to gain"


def is_too_small(rows: int, cols: int) -> bool:
    return rows * cols < LEAST_SIZE * (rows + cols) or rows * cols == 0


def is_in_a_block(name: str) -> bool:
    """Whether it lies inside a member of a list, as a head does not."""
    return re.search(r"(^|\.)\d+\.", name) is not None


def check_card(op: str, device: torch.device) -> None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise RuntimeError(
            f"fastops.{op}: FP8 needs a GPU of compute capability 8.9 or later, and "
            f"{torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}"
        )


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "nf" in vars(module)  # The second is GPT-2's.


def _heads(model: Any, linears: dict[str, Any]) -> set[nn.Module]:
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = {layer for layer in linears.values() if id(layer.weight) in tables}
    if hasattr(model, "get_output_embeddings") and (declared := model.get_output_embeddings()) is not None:
        return heads | set(declared.modules())
    return heads | {layer for name, layer in list(linears.items())[-1:] if name and not is_in_a_block(name)}


def _why_not(model: nn.Module, name: str, module: Any, heads: Collection[nn.Module]) -> str | None:
    *path, last = name.split(".")
    parent = model.get_submodule(".".join(path))
    if isinstance(module, nn.Embedding):
        return "it is an embedding"
    if last == "router" or (last == "gate" and hasattr(parent, "experts")):
        return ROUTER
    if any([isinstance(each, nn.MultiheadAttention) for each in (module, parent)]):
        return "MultiheadAttention has no FP8"
    if not _is_linear(module):
        return "it is no linear layer"
    if module in heads:
        return HEAD
    if "lora_A" in path or "lora_B" in path:
        return "it is an adapter"
    if path and hasattr(model.get_submodule(".".join(path[:-1])), "conv_dw"):
        return "ConvNeXt's block has no FP8"
    if module.weight.dtype == torch.float64:
        return "it is in float64"
    return TOO_SMALL if is_too_small(*module.weight.shape) else None


def plan(
    op: str, model: nn.Module, is_ours: Callable[[nn.Module], bool], stacks: Collection[list[Any]] = ()
) -> dict[str, str | None]:
    """For each module with a matrix of its own: why it stays as it is, or None. The layers of a stack go together."""
    weighted = {
        name: module
        for name, module in model.named_modules()
        if any([parameter.dim() > 1 for parameter in module.parameters(recurse=False)])
    }
    heads = _heads(model, {name: module for name, module in weighted.items() if _is_linear(module)})
    reasons = {
        module: _why_not(model, name, module, heads) or (None if is_ours(module) else "it is not patched")
        for name, module in weighted.items()
    }
    for stack in stacks:
        if all([reasons.get(layer, "") in (None, TOO_SMALL) for layer in stack]):
            rows, cols = sum([layer.weight.shape[0] for layer in stack]), stack[0].weight.shape[1]
            reasons |= dict.fromkeys(stack, TOO_SMALL if is_too_small(rows, cols) else None)
    for device in {module.weight.device for module, reason in reasons.items() if reason is None}:
        check_card(op, device)  # type: ignore[arg-type]
    return {name: reasons[module] for name, module in weighted.items()}


def set_recipe(model: nn.Module, recipe: str | None, reasons: dict[str, str | None]) -> None:
    """On the layers for which `plan` gave no reason, and on no others."""
    for name, module in model.named_modules():
        vars(module).pop(FLOAT8, None)
        if recipe and reasons.get(name, "") is None:
            vars(module)[FLOAT8] = recipe
            toolchain.expect("float8")
