"""Names what a module's forward computes itself, beside calling its layers.

It reads bytecode, which a notebook's classes have too. That cannot tell a size from a tensor, or which branch will run,
so it errs towards naming too much.
"""

import dis
import inspect
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fastops.patching.catalog import is_ours
from fastops.patching.proof import nested_code

# They launch no kernel, or are as likely a method of a list, a dict or a string.
_FREE = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"}
    | {"transpose", "permute", "movedim", "t", "chunk", "split", "split_with_sizes", "unbind", "narrow", "select"}
    | {"detach", "size", "dim", "numel", "stride", "index", "values", "type", "register_hook"}
)
_OPERATORS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "MATRIX_MULTIPLY": "@", "POWER": "**"}
_MOST_NAMED = 8


def own_work(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return ["TorchScript"]
    if is_ours(module):
        return []
    names = list(dict.fromkeys(_work_of(type(module).forward, module, set())))
    names.sort(key=lambda name: not name.isidentifier())
    return names if len(names) <= _MOST_NAMED else [*names[:_MOST_NAMED], "..."]


def _work_of(function: Any, module: nn.Module, seen: set[Any]) -> Iterator[str]:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    for code in nested_code(function.__code__):
        owner: Any = None  # what the instruction before has loaded, if that is known
        for instruction in dis.get_instructions(code):
            kind, name = instruction.opname, instruction.argval
            if kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL"):
                owner = function.__globals__.get(name) if kind == "LOAD_GLOBAL" else _attribute(owner, name, module)
                yield from _work_in_calling(owner, name, function, module, seen)
            elif kind != "EXTENDED_ARG":
                is_self = kind.startswith("LOAD_") and (name[-1:] if isinstance(name, tuple) else (name,)) == ("self",)
                owner = module if is_self else None
                symbol = (
                    instruction.argrepr.rstrip("=") if kind == "BINARY_OP" else _OPERATORS.get(kind.partition("_")[2])
                )
                if symbol and symbol in _OPERATORS.values():
                    yield symbol


def _attribute(owner: Any, name: str, module: nn.Module) -> Any:
    """Runs no property. What cannot be followed is taken for a tensor."""
    if owner is None:
        return getattr(Tensor, name, None)
    if isinstance(owner, nn.Module):
        found = owner._modules.get(name) or inspect.getattr_static(owner, name, None)
        return found if owner is module or isinstance(found, nn.Module) else None
    return vars(owner).get(name, False) if inspect.ismodule(owner) else getattr(Tensor, name, None)


def _work_in_calling(value: Any, name: str, caller: FunctionType, module: nn.Module, seen: set[Any]) -> Iterator[str]:
    if (
        name in _FREE
        or name.startswith(("is_", "_is_", "has_", "get_", "_assert"))
        or isinstance(value, nn.Module | type)
    ):
        return
    home = getattr(value, "__module__", None) or ""
    is_tensor_method = callable(value) and value is getattr(Tensor, name, None)
    is_function = isinstance(value, BuiltinFunctionType | FunctionType)
    if is_tensor_method or (
        is_function and home in ("torch", "torch._C._nn", "torch.nn.functional", "torch.functional")
    ):
        yield value.__name__
    elif is_function and home == caller.__module__:
        yield from _work_of(value, module, seen)
    elif is_function and home.startswith(("torch._C.", "einops")):
        yield name
