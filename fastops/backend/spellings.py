"""From the many ways to write a call, as a function, a method or an operator, to one op of the vocabulary.

A reader has the signature of the call that it reads, after the call's result `y`. So an argument that it does not know
is a TypeError, and the call is then not understood. It gives the op and its arguments, or None.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.values import dtype, is_number, is_tensor, name_of, shape, value
from fastops.backend.vocabulary import BINARY, UNARY

Spelled = tuple[Any, ...] | None
Reader = Callable[..., Spelled]

_READERS: dict[str, Reader] = {}
_WHOLE = slice(None)

# No rewrite looks into these, but their values do not depend on their inputs' strides.
_INDIFFERENT = frozenset(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d all amax amin any argmax avg_pool1d
    avg_pool2d avg_pool3d cat dropout1d dropout2d flip gather glu hardsigmoid hardswish hardtanh index_select l1_loss
    interpolate leaky_relu logsumexp masked_fill max max_pool1d max_pool3d mean min mse_loss norm normalize outer pad
    pixel_shuffle pixel_unshuffle prelu relu6 repeat repeat_interleave roll softplus std sum topk var
    """.split()  # noqa: SIM905
)


def reads(*names: str) -> Callable[[Reader], Reader]:
    """A name holds in every namespace, unless it has one, as "F.dropout" has."""

    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def read(node: Node) -> Spelled:
    home, name = name_of(node)
    if (reader := _READERS.get(f"{home}.{name}") or _READERS.get(name)) is None:
        return None
    try:
        return reader(value(node), *node.args[: 1 if node.target is getattr else None], **node.kwargs)
    except TypeError:
        return None


@functools.cache
def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def category(node: Node) -> str | None:
    """The op of a call that has no reader, or whose reader gave up, if it is known to be harmless."""
    name = name_of(node)[1]
    if name in _INDIFFERENT:
        return "other"
    return "pointwise" if is_pointwise(name) or (name in ("floordiv", "mod", "xor") and is_tensor(node)) else None


def is_known(node: Node) -> bool:
    return read(node) is not None or category(node) is not None


def _dim(dim: Any, rank: int) -> int:
    if type(dim) is not int or rank == 0:
        raise TypeError
    return dim % rank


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
    return "permute", input, tuple([_dim(dim, y.dim()) for dim in dims])


@reads("transpose", "swapaxes", "swapdims", "mT", "t")
def _(y: Tensor, input: Node, dim0: int = -2, dim1: int = -1) -> Spelled:
    dims, first, second = list(range(y.dim())), _dim(dim0, y.dim()), _dim(dim1, y.dim())
    dims[first], dims[second] = second, first
    return "permute", input, tuple(dims)


reads("T", "numpy_T")(lambda y, input: ("permute", input, tuple(range(y.dim()))[::-1]))


@reads("movedim", "moveaxis")
def _(y: Tensor, input: Node, source: int, destination: int) -> Spelled:
    dims = list(range(y.dim()))
    dims.insert(_dim(destination, y.dim()), dims.pop(_dim(source, y.dim())))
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
    return "index", input, tuple([key if each == _dim(dim, _rank(input)) else _WHOLE for each in range(_rank(input))])


reads("select")(lambda y, input, dim, index: _along(input, dim, index))


@reads("narrow")
def _(y: Tensor, input: Node, dim: int, start: int, length: int) -> Spelled:
    is_plain = is_number(start) and start >= 0
    return _along(input, dim, slice(start, start + y.shape[dim])) if is_plain else None


reads("chunk")(lambda y, input, chunks, dim=0: ("split", input, "chunk", chunks, dim))
reads("unbind")(lambda y, input, dim=0: ("split", input, "unbind", None, dim))
reads("split", "split_with_sizes")(lambda y, input, split_size, dim=0: ("split", input, "split", split_size, dim))
reads("cat", "concat", "concatenate")(lambda y, tensors, dim=0: ("cat", list(tensors), _dim(dim, y.dim())))
reads("stack")(lambda y, tensors, dim=0: ("stack", list(tensors), _dim(dim, y.dim())))
reads("tril")(lambda y, input, diagonal=0: ("tril", input, diagonal))
reads("triu")(lambda y, input, diagonal=0: ("triu", input, diagonal))
reads("cumsum")(lambda y, input, dim: ("cumsum", input, _dim(dim, y.dim())))
reads("diff")(lambda y, input, n=1, dim=-1, prepend=None: ("diff", input, n, _dim(dim, y.dim()), prepend))


@reads("repeat_interleave")
def _(y: Tensor, input: Node, repeats: int, dim: int, output_size: Any = None) -> Spelled:
    return ("repeat_interleave", input, repeats, _dim(dim, y.dim())) if is_number(repeats) else None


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
    return [_dim(each, _rank(input)) for each in (dim if isinstance(dim, tuple | list) else [dim])]


reads("mean")(lambda y, input, dim, keepdim=False: ("mean", input, _dims(dim, input), keepdim))


@reads("var")
def _(
    y: Tensor, input: Node, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Spelled:
    is_unbiased = unbiased if correction is None else {0: False, 1: True}.get(correction)
    return None if is_unbiased is None else ("var", input, _dims(dim, input), is_unbiased, keepdim)


def _softmax(op: str, y: Tensor, input: Node, dim: int, dtype: Any = None) -> Spelled:
    return op, input, _dim(dim, y.dim()), dtype


def _functional_softmax(op: str, y: Tensor, input: Node, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Spelled:
    return _softmax(op, y, input, dim, dtype)


for _op in ("softmax", "log_softmax"):
    reads(_op)(functools.partial(_softmax, _op))
    reads(f"F.{_op}")(functools.partial(_functional_softmax, _op))


@reads("F.dropout")
def _dropout(y: Tensor, input: Node, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Spelled:
    return ("alias", input) if not training or p == 0 or y is value(input) else ("dropout", input, p)


reads("torch.dropout")(lambda y, input, p, train: _dropout(y, input, p, train))
reads("linear")(lambda y, input, weight, bias=None: ("linear", input, weight, bias))
reads("matmul")(lambda y, input, other: ("matmul", input, other))
reads("mm", "bmm")(lambda y, input, mat2: ("matmul", input, mat2))
reads("baddbmm")(lambda y, input, batch1, batch2, *, beta=1, alpha=1: ("baddbmm", input, batch1, batch2, beta, alpha))


@reads("addmm")
def _(y: Tensor, input: Node, mat1: Node, mat2: Node, *, beta: Any = 1, alpha: Any = 1) -> Spelled:
    return ("addmm", input, mat1, mat2) if beta == 1 and alpha == 1 else None


@reads("einsum")
def _(y: Tensor, equation: str, *operands: Any) -> Spelled:
    factors = operands[0] if len(operands) == 1 and isinstance(operands[0], tuple | list) else operands
    return ("einsum", equation, *factors) if isinstance(equation, str) else None


@reads("scaled_dot_product_attention")
def _(
    y: Tensor,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Spelled:
    return "sdpa", query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


@reads("F.multi_head_attention_forward")
def _(
    y: Any,
    *operands: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Spelled:
    """As nn.MultiheadAttention calls it."""
    masks, weights = (key_padding_mask, need_weights, attn_mask), (q_proj_weight, k_proj_weight, v_proj_weight)
    settings = (training, *masks, use_separate_proj_weight, *weights, None, None, average_attn_weights, is_causal)
    return ("multi_head_attention", *operands, *settings) if len(operands) == 13 else None


@reads("conv1d", "conv2d", "conv3d")
def _(
    y: Tensor,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Spelled:
    return "conv", input, weight, bias, stride, padding, dilation, groups


@reads("conv_transpose1d", "conv_transpose2d")
def _(
    y: Tensor,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Spelled:
    return "conv_transpose", input, weight, bias, stride, padding, output_padding, groups, dilation


@reads("layer_norm")
def _(y: Tensor, input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Spelled:
    return "layer_norm", input, shape(input)[-len(value(normalized_shape)) :], weight, bias, eps


@reads("rms_norm")
def _(y: Tensor, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Spelled:
    return "rms_norm", input, shape(input)[-len(value(normalized_shape)) :], weight, eps


@reads("group_norm")
def _(y: Tensor, input: Node, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Spelled:
    return "group_norm", input, num_groups, weight, bias, eps


@reads("F.batch_norm")
def _(
    y: Tensor,
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Spelled:
    return "batch_norm", input, running_mean, running_var, weight, bias, training, momentum, eps


@reads("F.embedding")
def _(
    y: Tensor,
    input: Node,
    weight: Node,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Spelled:
    is_plain = max_norm is None and not sparse
    return ("embedding", input, weight, padding_idx, None, 2.0, scale_grad_by_freq) if is_plain else None


@reads("max_pool2d")
def _(
    y: Tensor,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Spelled:
    return None if return_indices else ("max_pool2d", input, kernel_size, stride or None, padding, dilation, ceil_mode)


@reads("F.cross_entropy")
def _(
    y: Tensor,
    input: Node,
    target: Node,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Spelled:
    is_legacy = size_average is not None or reduce is not None
    return None if is_legacy else ("cross_entropy", input, target, weight, ignore_index, reduction, label_smoothing)


@reads("F.nll_loss")
def _(
    y: Tensor,
    input: Node,
    target: Node,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Spelled:
    is_legacy = size_average is not None or reduce is not None
    return None if is_legacy else ("nll_loss", input, target, weight, ignore_index, reduction)
