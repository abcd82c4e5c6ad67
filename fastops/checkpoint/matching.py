"""Finds what would keep a saved state from fitting its model or optimizer, before either is changed."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fastops.checkpoint.tree import check_plain, memory_of


def describe(part: Any) -> dict[str, Any]:
    """What a later load is compared with. An optimizer's state does not say which parameters it was made for."""
    description: dict[str, Any] = {"class": type(part).__name__}
    if isinstance(part, torch.optim.Optimizer):
        description["shapes"] = [[list(p.shape) for p in group["params"]] for group in part.param_groups]
    return description


def _form(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (a, b)))


def _module_mismatches(module: torch.nn.Module, saved: Mapping[str, Any]) -> Iterator[str]:
    current = module.state_dict()
    yield from (f"the file lacks {key}" for key in current if key not in saved)
    yield from (f"the file has {key}, which the model lacks" for key in saved if key not in current)
    first_keys: dict[Hashable, str] = {}
    for key, value in current.items():
        # A lazy module takes its shapes from the file, and extra state is the module's own affair.
        if key not in saved or torch.nn.parameter.is_lazy(value) or key.endswith("_extra_state"):
            continue
        try:
            check_plain(value, key)
        except TypeError as error:
            yield str(error)
            continue
        first = first_keys.setdefault(memory_of(value), key)
        if _form(saved[key]) != _form(value):
            yield f"{key} is {_form(saved[key])} in the file, and {_form(value)} here"
        elif first != key and _form(saved[first]) == _form(value) and not _same_bits(saved[first], saved[key]):
            yield f"{first} and {key} are tied here, but differ in the file"


def _optimizer_mismatches(saved: list[list[list[int]]], current: list[list[list[int]]]) -> Iterator[str]:
    if (saved_sizes := [len(group) for group in saved]) != (sizes := [len(group) for group in current]):
        yield f"its groups have {saved_sizes} parameters in the file, and {sizes} here"
        return
    for group, shapes in enumerate(zip(saved, current, strict=True)):
        for index, (then, now) in enumerate(zip(*shapes, strict=True)):
            if then != now:
                yield f"parameter {index} of group {group} is {then} in the file, and {now} here"


def mismatches(part: Any, description: dict[str, Any], state: Any) -> list[str]:
    if isinstance(part, torch.nn.Module):  # Any class with the same keys will do.
        return list(_module_mismatches(part, state))
    current = describe(part)
    if description["class"] != current["class"]:
        return [f"its class is {description['class']} in the file, and {current['class']} here"]
    return list(_optimizer_mismatches(description["shapes"], current["shapes"])) if "shapes" in current else []
