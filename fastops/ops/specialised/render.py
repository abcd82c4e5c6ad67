"""Volume rendering: the samples along each ray, blended front to back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastops.ops.core.checks import check_dtype, check_floats, check_shape, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, is_autocast, widen
from fastops.ops.core.layout import empty_if
from fastops.ops.core.offsets import check_offsets, span_of_each
from fastops.ops.core.registry import kernel

_RAYS = "Tensor density, Tensor color, Tensor step, Tensor? distance, Tensor? offsets"


def _sum_before(x: Tensor) -> Tensor:
    return pad(x, (1, 0))[..., :-1].cumsum(-1)


def _sum_behind(x: Tensor) -> Tensor:
    return _sum_before(x.flip(-1)).flip(-1)


class _Rays:
    """The mathematics. Packed rays are padded with empty space to the length of the longest."""

    def __init__(
        self, density: Tensor, color: Tensor, step: Tensor, distance: MaybeTensor, offsets: MaybeTensor
    ) -> None:
        self.places = None
        if offsets is not None:
            ray = span_of_each("volume_render", offsets, len(density))
            self.places = ray, torch.arange(len(ray), device=ray.device) - offsets[ray]
            self.shape = len(offsets) - 1, int(offsets.diff().max()) if len(ray) else 0
        self.density, self.color, self.step = map(self.padded, (density, color, step))
        self.distance = _sum_before(self.step) + self.step / 2 if distance is None else self.padded(distance)
        self.thickness = self.density * self.step
        self.light_before = torch.exp(-_sum_before(self.thickness))
        self.weights = self.light_before * -torch.expm1(-self.thickness)

    def padded(self, x: Tensor) -> Tensor:
        x = widen(x)
        return x if self.places is None else x.new_zeros(*self.shape, *x.shape[1:]).index_put_(self.places, x)

    def packed(self, x: Tensor) -> Tensor:
        return x if self.places is None else x[self.places]


@kernel("render", f"({_RAYS}) -> (Tensor color, Tensor depth, Tensor opacity, Tensor weights)")
def volume_render_op(*inputs: Any) -> tuple[Tensor, ...]:
    rays = _Rays(*inputs)
    color, depth = (rays.weights[..., None] * rays.color).sum(-2), (rays.weights * rays.distance).sum(-1)
    return color, depth, -torch.expm1(-rays.thickness.sum(-1)), rays.packed(rays.weights)


@kernel(
    "render",
    f"({_RAYS}, Tensor? grad_pixel, Tensor? grad_depth, Tensor? grad_opacity, Tensor? grad_weights, bool wants_density,"
    " bool wants_color, bool wants_step, bool wants_distance) -> (Tensor, Tensor, Tensor, Tensor)",
)
def volume_render_backward(*arguments: Any) -> tuple[Tensor, ...]:
    rays, distance, grad_weights = _Rays(*arguments[:5]), arguments[3], arguments[8]
    zero = rays.weights.new_zeros(1)
    grad_pixel = zero if arguments[5] is None else widen(arguments[5])[..., None, :]
    grad_depth, grad_opacity = (zero if grad is None else widen(grad)[..., None] for grad in arguments[6:8])
    worth = (grad_pixel * rays.color).sum(-1) + grad_depth * rays.distance
    if grad_weights is not None:
        worth = worth + rays.padded(grad_weights)
    grad_thickness = worth * rays.light_before * torch.exp(-rays.thickness) - _sum_behind(worth * rays.weights)
    grad_thickness += grad_opacity * torch.exp(-rays.thickness.sum(-1, keepdim=True))
    grad_distance, grad_step = grad_depth * rays.weights, grad_thickness * rays.density
    if distance is None:
        grad_step += _sum_behind(grad_distance) + grad_distance / 2
    grads = grad_thickness * rays.step, grad_pixel * rays.weights[..., None], grad_step, grad_distance
    return tuple(map(rays.packed, grads))


@volume_render_op.outputs
def _(density: Tensor, color: Tensor, step: Tensor, distance: MaybeTensor, offsets: MaybeTensor) -> tuple[Tensor, ...]:
    rays = density.shape[:-1] if offsets is None else (offsets.shape[0] - 1,)
    return tuple(density.new_empty(shape) for shape in ((*rays, color.shape[-1]), rays, rays, density.shape))


@volume_render_backward.outputs
def _(density: Tensor, color: Tensor, *others: Any) -> tuple[Tensor, ...]:
    likes = density, color, density, density
    return tuple(empty_if(wanted, like, like.shape) for wanted, like in zip(others[-4:], likes, strict=True))


@volume_render_op.gradient(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), outputs=4)
def _(ctx: Any, *grads: MaybeTensor) -> tuple[Tensor, ...]:
    return volume_render_backward(*ctx.saved_tensors, *grads, *ctx.needs_input_grad[:4])


def volume_render(
    density: Tensor, color: Tensor, step: Tensor, *, distance: MaybeTensor = None, offsets: MaybeTensor = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each ray's colour, depth and opacity, and each sample's weight.

    `density`, `step` and `distance` are `[..., samples]`, and `color` is `[..., samples, channels]`. With `offsets`,
    the rays lie in turn along one dimension, and ray `r` has the samples from `offsets[r]` up to `offsets[r + 1]`.
    Depth is the weighted sum of `distance`, which defaults to the middle of each step, from the ray's start.
    """
    op = "volume_render"
    check_floats(op, density=density, distance=distance)
    check_floats(op, color=color, density=density)
    check_floats(op, step=step, density=density)
    if density.dim() == 0 or (offsets is not None and density.dim() != 1):
        raise shape_error(op, "density", density, "[..., samples], or [samples] with offsets")
    if color.shape[:-1] != density.shape:
        raise shape_error(op, "color", color, f"{tuple(density.shape)}, and then the channels")
    check_shape(op, "step", step, density.shape)
    check_shape(op, "distance", distance, density.shape)
    if offsets is not None:
        check_offsets(op, "offsets", offsets, density)
    inputs = [density, color, step, distance]
    inputs = [to_dtype(x, torch.float32) if x is not None and is_autocast(x) else x for x in inputs]
    dtypes = [x.dtype for x in inputs if x is not None]
    for name, dtype in zip(("color", "step", "distance"), dtypes[1:], strict=False):
        check_dtype(op, name, dtype, dtypes[0])
    return volume_render_op(*inputs, offsets)
