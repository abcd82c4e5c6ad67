"""The ops that a graph is respelled in. Each runs as PyTorch's own call, with all its arguments by position."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as T

_ACTIVATIONS = {
    "relu": torch.relu,
    "relu2": lambda x: (positive := x.relu()) * positive,
    "gelu": T.gelu,
    "gelu_tanh": lambda x: T.gelu(x, approximate="tanh"),
    "silu": T.silu,
}


def alias(x: Tensor) -> Tensor:
    return x


def contiguous(x: Tensor, memory_format: torch.memory_format) -> Tensor:
    return x.contiguous(memory_format=memory_format)


def activation(x: Tensor, name: str) -> Tensor:
    return _ACTIVATIONS[name](x)


def full(sizes: Any, fill: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(sizes, fill, dtype=dtype, device=device)


def arange(start: Any, stop: Any, step: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(start, stop, step, dtype=dtype, device=device)


def baddbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.baddbmm(bias, a, b, beta=beta, alpha=alpha)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, scale: Any, gqa: bool) -> Tensor:
    return T.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=gqa)


def conv(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    return (T.conv1d, T.conv2d, T.conv3d)[weight.dim() - 3](x, weight, bias, stride, padding, dilation, groups)


def conv_transpose(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return (T.conv_transpose1d, T.conv_transpose2d)[weight.dim() - 3](x, weight, *settings)


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Any, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    return T.cross_entropy(logits, target, weight, None, ignored, None, reduction, smoothing)


def nll_loss(log_probabilities: Tensor, target: Tensor, weight: Any, ignored: int, reduction: str) -> Tensor:
    return T.nll_loss(log_probabilities, target, weight, None, ignored, None, reduction)


def split(x: Tensor, how: str, sizes: Any, dim: int) -> Any:
    return x.unbind(dim) if how == "unbind" else getattr(x, how)(sizes, dim)


UNARY = {
    name: getattr(torch, name)
    for name in ("neg", "abs", "sqrt", "rsqrt", "square", "reciprocal", "sigmoid", "tanh", "erf", "logical_not")
}
BINARY = {name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge")}
BINARY |= {"div": operator.truediv, "and": operator.and_, "or": operator.or_}

# They only select and rearrange their first argument. An "item" does if it is one of a "split".
VIEWS: dict[str, Any] = {
    "alias": alias,
    "contiguous": contiguous,
    "reshape": torch.reshape,
    "permute": torch.permute,
    "expand": "expand",
    "index": operator.getitem,  # by an integer or a slice for each dimension
    "split": split,
    "item": operator.getitem,  # of a tuple
}
POINTWISE: dict[str, Any] = {
    **UNARY,
    **BINARY,
    "cast": "to",
    "activation": activation,
    "where": torch.where,
    "masked_fill": "masked_fill",
}
# These call a library, so Inductor fuses nothing into them.
PRODUCTS: dict[str, Any] = {
    "linear": T.linear,
    "matmul": torch.matmul,
    "addmm": torch.addmm,
    "baddbmm": baddbmm,
    "einsum": torch.einsum,
    "sdpa": sdpa,
    "multi_head_attention": T.multi_head_attention_forward,
    "conv": conv,
    "conv_transpose": conv_transpose,
}
TARGETS: dict[str, Any] = {
    **VIEWS,
    **POINTWISE,
    **PRODUCTS,
    "clone": torch.clone,
    "index_and_unsqueeze": operator.getitem,
    "full": full,
    "arange": arange,
    "take": operator.getitem,  # by a tensor for each of the first dimensions
    "cat": torch.cat,
    "stack": torch.stack,
    "repeat_interleave": torch.repeat_interleave,
    "tril": torch.tril,
    "triu": torch.triu,
    "diff": torch.diff,
    "cumsum": torch.cumsum,
    "any": torch.any,
    "mean": torch.mean,
    "var": torch.var,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "dropout": T.dropout,
    "layer_norm": T.layer_norm,
    "rms_norm": T.rms_norm,
    "group_norm": T.group_norm,
    "batch_norm": T.batch_norm,
    "embedding": T.embedding,
    "max_pool2d": T.max_pool2d,
    "cross_entropy": cross_entropy,
    "nll_loss": nll_loss,
}
