"""The readers of arithmetic, casts, views, factories and reductions."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.reading.spellings import Spelled, axis, reads
from fastops.backend.values import dtype, is_number, is_tensor, value
from fastops.backend.vocabulary import BINARY, UNARY

_WHOLE = slice(None)


def _rank(x: Node) -> int:
    return value(x).dim()


def _unary(op: str, y: Any, input: Any) -> Spelled:
    return (op, input) if is_tensor(input) else None


def _binary(op: str, y: Any, input: Any, other: Any) -> Spelled:
    return (op, input, other) if is_tensor(input) or is_tensor(other) else None


for _op in UNARY:
    reads(_op)(functools.partial(_unary, _op))
for _op in BINARY:
    reads(_op)(functools.partial(_binary, _op))
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_SYNONYMS |= {"and_": "and", "bitwise_and": "and", "or_": "or", "bitwise_or": "or"}
for _name, _op in _SYNONYMS.items():
    reads(_name)(functools.partial(_binary, _op))


@reads("invert", "bitwise_not")
def _(y: Tensor, input: Node) -> Spelled:
    return ("logical_not", input) if is_tensor(y) and y.dtype == torch.bool else None


def _logical(op: str, y: Tensor, input: Node, other: Node) -> Spelled:
    return (op, input, other) if dtype(input) == dtype(other) == torch.bool else None


reads("logical_and")(functools.partial(_logical, "and"))
reads("logical_or")(functools.partial(_logical, "or"))
reads("torch.where")(lambda y, condition, input, other: ("where", condition, input, other))
reads("Tensor.where")(lambda y, input, condition, other: ("where", condition, input, other))
reads("masked_fill")(lambda y, input, mask, value: ("masked_fill", input, mask, value))
reads("relu")(lambda y, input, inplace=False: ("activation", input, "relu"))
reads("silu")(lambda y, input, inplace=False: ("activation", input, "silu"))
reads("gelu")(lambda y, input, approximate="none": ("activation", input, "gelu" + "_tanh" * (approximate == "tanh")))


@reads("Tensor.to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "long", "int")
def _(y: Any, input: Node, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Spelled:
    is_cast = is_tensor(y) and y.device == value(input).device and len(args) <= 2
    return ("cast", input, y.dtype) if is_cast else None


reads("clone")(lambda y, input: ("clone", input))


@reads("contiguous")
def _(y: Tensor, input: Node, memory_format: torch.memory_format = torch.contiguous_format) -> Spelled:
    return ("alias", input) if y is value(input) else ("contiguous", input, memory_format)


@reads("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
def _(y: Tensor, input: Node, *args: Any, **kwargs: Any) -> Spelled:
    return ("reshape", input, tuple(y.shape)) if y.dtype == dtype(input) else None


reads("expand", "expand_as", "broadcast_to")(lambda y, input, *args, **kwargs: ("expand", input, tuple(y.shape)))


@reads("permute")
def _(y: Tensor, input: Node, *order: Any, dims: Any = None) -> Spelled:
    dims = dims or (order[0] if len(order) == 1 and isinstance(order[0], tuple | list) else order)
    return "permute", input, tuple([axis(dim, y.dim()) for dim in dims])


@reads("transpose", "swapaxes", "swapdims", "mT", "t")
def _(y: Tensor, input: Node, dim0: int = -2, dim1: int = -1) -> Spelled:
    dims, first, second = list(range(y.dim())), axis(dim0, y.dim()), axis(dim1, y.dim())
    dims[first], dims[second] = second, first
    return "permute", input, tuple(dims)


reads("T", "numpy_T")(lambda y, input: ("permute", input, tuple(range(y.dim()))[::-1]))


@reads("movedim", "moveaxis")
def _(y: Tensor, input: Node, source: int, destination: int) -> Spelled:
    dims = list(range(y.dim()))
    dims.insert(axis(destination, y.dim()), dims.pop(axis(source, y.dim())))
    return "permute", input, tuple(dims)


@reads("operator.getitem")
def _(y: Any, input: Node, key: Any) -> Spelled:
    if not is_tensor(input):
        return ("item", input, key) if is_tensor(y) and type(key) is int else None
    keys = list(key) if isinstance(key, tuple) else [key]
    if keys and all(is_tensor(each) and dtype(each) in (torch.int64, torch.int32) for each in keys):
        return "take", input, tuple(keys)
    if all(each is None or each is ... or (type(each) is slice and each == _WHOLE) for each in keys):
        return "reshape", input, tuple(y.shape)
    bounds = [part for each in keys if isinstance(each, slice) for part in (each.start, each.stop, each.step)]
    kinds = {type(value(each)) for each in (*keys, *bounds)}
    if not kinds <= {int, torch.SymInt, slice, type(...), type(None)} or keys.count(...) > 1:
        return None
    place = keys.index(...) if ... in keys else len(keys)
    before, after = keys[:place], keys[place + 1 :]
    filling = [_WHOLE] * (_rank(input) + keys.count(None) - len(before) - len(after))
    return "index_and_unsqueeze" if None in keys else "index", input, (*before, *filling, *after)


def _along(input: Node, dim: int, key: Any) -> Spelled:
    return "index", input, tuple([key if each == axis(dim, _rank(input)) else _WHOLE for each in range(_rank(input))])


reads("select")(lambda y, input, dim, index: _along(input, dim, index))


@reads("narrow")
def _(y: Tensor, input: Node, dim: int, start: int, length: int) -> Spelled:
    is_plain = is_number(start) and start >= 0
    return _along(input, dim, slice(start, start + y.shape[dim])) if is_plain else None


reads("chunk")(lambda y, input, chunks, dim=0: ("split", input, "chunk", chunks, dim))
reads("unbind")(lambda y, input, dim=0: ("split", input, "unbind", None, dim))
reads("split", "split_with_sizes")(lambda y, input, split_size, dim=0: ("split", input, "split", split_size, dim))
reads("cat", "concat", "concatenate")(lambda y, tensors, dim=0: ("cat", list(tensors), axis(dim, y.dim())))
reads("stack")(lambda y, tensors, dim=0: ("stack", list(tensors), axis(dim, y.dim())))
reads("tril")(lambda y, input, diagonal=0: ("tril", input, diagonal))
reads("triu")(lambda y, input, diagonal=0: ("triu", input, diagonal))
reads("cumsum")(lambda y, input, dim: ("cumsum", input, axis(dim, y.dim())))
reads("diff")(lambda y, input, n=1, dim=-1, prepend=None: ("diff", input, n, axis(dim, y.dim()), prepend))


@reads("repeat_interleave")
def _(y: Tensor, input: Node, repeats: int, dim: int, output_size: Any = None) -> Spelled:
    return ("repeat_interleave", input, repeats, axis(dim, y.dim())) if is_number(repeats) else None


def _filled(fill: Any, y: Tensor, *args: Any, dtype: Any = None, device: Any = None, size: Any = None) -> Spelled:
    if type(fill) not in (bool, int, float):
        return None
    try:
        torch.full((), fill, dtype=y.dtype, device="cpu")
    except RuntimeError:  # torch.tensor lets a number overflow.
        return None
    return "full", tuple(y.shape), fill, y.dtype, y.device


reads("zeros", "zeros_like", "new_zeros")(functools.partial(_filled, 0))
reads("ones", "ones_like", "new_ones")(functools.partial(_filled, 1))
reads("full", "full_like")(lambda y, size, fill_value, **kwargs: _filled(fill_value, y, **kwargs))
reads("new_full")(lambda y, input, size, fill_value, **kwargs: _filled(fill_value, y, **kwargs))
reads("torch.tensor", "scalar_tensor")(lambda y, data, **kwargs: _filled(data if y.numel() else 0, y, **kwargs))


@reads("arange")
def _(y: Tensor, start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Spelled:
    bounds = (0, start, step) if end is None else (start, end, step)
    return None if any(map(is_tensor, bounds)) else ("arange", *bounds, y.dtype, y.device)


def _dims(dim: Any, input: Node) -> list[int]:
    return [axis(each, _rank(input)) for each in (dim if isinstance(dim, tuple | list) else [dim])]


reads("mean")(lambda y, input, dim, keepdim=False: ("mean", input, _dims(dim, input), keepdim))


@reads("var")
def _(
    y: Tensor, input: Node, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Spelled:
    is_unbiased = unbiased if correction is None else {0: False, 1: True}.get(correction)
    return None if is_unbiased is None else ("var", input, _dims(dim, input), is_unbiased, keepdim)
