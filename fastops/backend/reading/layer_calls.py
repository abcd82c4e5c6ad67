"""The readers of products, attention, convolutions, norms and losses."""

import functools
from typing import Any

from torch import Tensor
from torch.fx import Node

from fastops.backend.reading.spellings import Spelled, axis, reads
from fastops.backend.values import shape, value


def _softmax(op: str, y: Tensor, input: Node, dim: int, dtype: Any = None) -> Spelled:
    return op, input, axis(dim, y.dim()), dtype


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
