"""The ops under batch norm. An op with a gradient may not mutate, so the statistics have one of their own."""

import math
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.channel_order import empty_in_order, has_channels_last
from fastops.ops.core.copy import contiguous
from fastops.ops.core.cost import Cost, bytes_of
from fastops.ops.core.dtypes import MaybeTensor, accumulator, widen
from fastops.ops.core.layout import maybe_empty
from fastops.ops.core.registry import kernel
from fastops.ops.core.torch_internals import is_transformed
from fastops.ops.elementwise.activation import ACTIVATIONS

_OPERANDS = "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, float eps"


def values_per_channel(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _spread(per_channel: Tensor, x: Tensor) -> Tensor:
    return widen(per_channel)[(..., *[None] * (x.dim() - 2))]


def _sum_by_channel(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and its sum of squared deviations."""
    mean = _sum_by_channel(widen(x)) / max(values_per_channel(x), 1)
    return mean, _sum_by_channel((x - _spread(mean, x)).square())


def _merged(moments: Tensor) -> tuple[Tensor, Tensor]:
    counts, means, squares = moments.unbind(1)
    mean = (counts / counts.sum(0).clamp(min=1) * means).sum(0)
    return mean, (squares + counts * (means - mean).square()).sum(0)


def _empty_like(x: Tensor, wanted: bool = True) -> Any:
    return empty_in_order(x, x.shape, has_channels_last(x)) if wanted else None


@kernel(
    "batch_norm",
    "(Tensor x, Tensor? moments, Tensor(a!)? running_mean, Tensor(b!)? running_variance, Tensor(c!)? batches,"
    " float? momentum) -> (Tensor mean, Tensor variance)",
)
def batch_statistics(
    x: Tensor,
    moments: MaybeTensor,
    running_mean: MaybeTensor,
    running_variance: MaybeTensor,
    batches: MaybeTensor,
    momentum: float | None,
) -> tuple[Tensor, Tensor]:
    """Given the `moments`, [parts, 3, channels], it takes only the shape of `x`."""
    count = values_per_channel(x)
    mean, squares = _moments(x) if moments is None else _merged(moments)
    if batches is not None:
        batches += 1
    if running_mean is not None and running_variance is not None and count > 0:
        share = 1 / batches.to(mean.dtype) if momentum is None and batches is not None else momentum
        assert share is not None
        for running, value in ((running_mean, mean), (running_variance, squares / (count - 1))):
            running.copy_((1 - share) * widen(running) + share * value)
    return mean, squares / max(count, 1)


@batch_statistics.outputs
def _(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=accumulator(x.dtype)) for _ in range(2))


batch_statistics.cost = Cost(argument_bytes=lambda x, moments, *rest: bytes_of(x if moments is None else moments, rest))


def _evaluate(
    x: Tensor,
    residual: MaybeTensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    *,
    training: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """What the activation gets, its derivative by x if the statistics stand still, and x normalised."""
    if training and (is_transformed() or (x.requires_grad and torch.is_grad_enabled())):
        # They keep their values, and take on the derivatives of the batch's own.
        own_mean, squares = _moments(x)
        own_variance = squares / max(values_per_channel(x), 1)
        mean, variance = mean + (own_mean - own_mean.detach()), variance + (own_variance - own_variance.detach())
    rstd = torch.rsqrt(_spread(variance, x) + eps)
    centered = x - _spread(mean, x)
    scale = rstd if weight is None else rstd * _spread(weight, x)
    z = centered * scale + (0 if bias is None else _spread(bias, x))
    return z if residual is None else z + residual, scale, centered * rstd


@kernel("batch_norm", f"({_OPERANDS}, str activation, bool training) -> Tensor")
def batch_norm_forward(*operands: Any) -> Tensor:
    """With `training`, the statistics are those of x, and the gradient flows through them."""
    z, activation = _evaluate(*operands[:-2], training=operands[-1])[0], operands[-2]
    return z if activation == "none" else ACTIVATIONS[activation](z)[0]


batch_norm_forward.outputs(lambda x, *_: _empty_like(x))


def can_keep_signs(x: Tensor) -> bool:
    return has_channels_last(x) and x.shape[1] * x.itemsize % 64 == 0


def in_order_of_signs(x: Tensor) -> Tensor:
    """Channels last, as it was saved. A hook such as `save_on_cpu` may give it back in another order."""
    return x if has_channels_last(x) else contiguous(x.movedim(1, -1)).movedim(-1, 1)


def _bit_places(x: Tensor) -> Tensor:
    return torch.arange(16 // x.itemsize, dtype=torch.uint8, device=x.device)


def packed_signs(y: Tensor) -> Tensor:
    """A byte for each 16 of `y`, with a bit for each element that is not zero."""
    places = _bit_places(y)
    return ((y != 0).reshape(-1, len(places)).to(torch.uint8) << places).sum(1, dtype=torch.uint8).view(torch.int32)


def unpacked_signs(signs: Tensor, like: Tensor) -> Tensor:
    return (signs.contiguous().view(torch.uint8)[:, None] >> _bit_places(like) & 1).view(like.shape).to(like.dtype)


@kernel(
    "batch_norm",
    "(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, float eps)"
    " -> (Tensor y, Tensor signs)",
)
def batch_norm_with_signs(x: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    """With a residual and ReLU, for an `x` that `can_keep_signs`. Backward may read the signs in place of `y`."""
    y = _evaluate(x, *operands)[0].relu().to(x.dtype)
    return y, packed_signs(y.movedim(1, -1))


@batch_norm_with_signs.outputs
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(x), x.new_empty(x.numel() * x.element_size() // 64, dtype=torch.int32)


@kernel(
    "batch_norm",
    f"(Tensor grad_y, Tensor? other_grad_y, Tensor? y, {_OPERANDS}, str activation, bool training, bool needs_input,"
    " ScalarType? weight_dtype, ScalarType? bias_dtype)"
    " -> (Tensor? grad_x, Tensor? grad_z, Tensor? grad_weight, Tensor? grad_bias)",
)
def batch_norm_backward(grad_y: Tensor, other_grad_y: MaybeTensor, y: MaybeTensor, *rest: Any) -> tuple[Tensor, ...]:
    *operands, activation, training = rest[:-3]
    z, scale, normed = _evaluate(*operands, training=training)
    if y is not None and y.dtype == torch.int32:
        y = unpacked_signs(y, operands[0].movedim(1, -1)).movedim(-1, 1)
    g = widen(grad_y) if other_grad_y is None else widen(grad_y) + other_grad_y
    if activation != "none":
        derivative = ACTIVATIONS[activation](z if y is None else widen(y))[1]
        g = torch.where(derivative == 0, 0, g * derivative)
    grad_weight, grad_bias = _sum_by_channel(g * normed), _sum_by_channel(g)
    through_statistics = (_spread(grad_bias, g) + normed * _spread(grad_weight, g)) / values_per_channel(g)
    return (g - through_statistics if training else g) * scale, g, grad_weight, grad_bias


@batch_norm_backward.outputs
def _(
    grad_y: Tensor, other_grad_y: MaybeTensor, y: MaybeTensor, x: Tensor, residual: MaybeTensor, *options: Any
) -> tuple[MaybeTensor, ...]:
    needs_input, weight_dtype, bias_dtype = options[-3:]
    return (
        _empty_like(x, needs_input),
        _empty_like(x, other_grad_y is not None or y is not None or residual is not None),
        maybe_empty(x, x.shape[1:2], weight_dtype),
        maybe_empty(x, x.shape[1:2], bias_dtype),
    )


_NORM = "Tensor x{0}, Tensor? weight{0}, Tensor? bias{0}, Tensor mean{0}, Tensor variance{0}, float eps{0}"
_PAIR = ", ".join(f"{_NORM}, bool training{{0}}".format(suffix) for suffix in ("", 2))
_WANTED = "bool needs_input{0}, ScalarType? weight_dtype{0}, ScalarType? bias_dtype{0}"
_GRADIENTS = "Tensor? grad_x{0}, Tensor? grad_weight{0}, Tensor? grad_bias{0}"


def _sum_of_pair(norms: tuple[Any, ...]) -> Tensor:
    main, shortcut = [_evaluate(x, None, *rest, training=training)[0] for x, *rest, training in (norms[:7], norms[7:])]
    return main + shortcut


@kernel("batch_norm", f"({_PAIR}) -> Tensor")
def batch_norm_pair_forward(*norms: Any) -> Tensor:
    """ReLU of the sum of two norms."""
    return _sum_of_pair(norms).relu()


batch_norm_pair_forward.outputs(lambda x, *_: _empty_like(x))


@kernel(
    "batch_norm",
    f"(Tensor grad_y, Tensor? other_grad_y, {_PAIR}, {_WANTED.format('')}, {_WANTED.format(2)})"
    f" -> ({_GRADIENTS.format('')}, {_GRADIENTS.format(2)})",
)
def batch_norm_pair_backward(grad_y: Tensor, other_grad_y: MaybeTensor, *rest: Any) -> tuple[Tensor, ...]:
    total, grads = _sum_of_pair(rest[:14]), list[Tensor]()
    for x, *norm, training in (rest[:7], rest[7:14]):
        settings = ("relu", training, True, None, None)
        grad_x, _, *of_parameters = batch_norm_backward.body(grad_y, other_grad_y, total, x, None, *norm, *settings)
        grads += (grad_x, *of_parameters)
    return tuple(grads)


@batch_norm_pair_backward.outputs
def _(grad_y: Tensor, other_grad_y: MaybeTensor, x: Tensor, *rest: Any) -> tuple[MaybeTensor, ...]:
    grads: list[MaybeTensor] = []
    for needs_input, *dtypes in (rest[-6:-3], rest[-3:]):
        grads += (_empty_like(x, needs_input), *[maybe_empty(x, x.shape[1:2], dtype) for dtype in dtypes])
    return tuple(grads)
