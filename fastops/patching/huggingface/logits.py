"""Logits that have not been computed, as a model's own forward passes them to its loss.

They take a scale, a cap, a bias, a cast and a change of shape as notes, and cross-entropy then runs as one op with the
output layer. Any other use computes them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, accumulator, result_dtype
from fastops.patching.lazy import Lazy

# The loss runs when the activations are at their peak, so its chunks of logits are smaller than the op's default.
_LOGITS_BYTES = 512 << 20
_CROSS_ENTROPY = torch.nn.functional.cross_entropy
_LOSS_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")


class Uses:
    """Shared by all that derive from one call of the output layer."""

    def __init__(self) -> None:
        self.is_computed = False


class Logits(Lazy):
    """`scale * linear(hidden)`, or with a cap `cap * tanh(scale * linear(hidden))`. `hidden` is cast already."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: MaybeTensor,
        dtype: torch.dtype,
        scale: float = 1.0,
        cap: Any = None,
        uses: Uses | None = None,
    ) -> None:
        self.hidden, self.weight, self.bias, self.dtype, self.scale, self.cap = hidden, weight, bias, dtype, scale, cap
        self.value: MaybeTensor = None
        self.uses = Uses() if uses is None else uses

    def changed(self, **changes: Any) -> "Logits":
        notes = {"hidden": self.hidden, "weight": self.weight, "bias": self.bias, "dtype": self.dtype}
        return Logits(**{**notes, "scale": self.scale, "cap": self.cap, "uses": self.uses, **changes})

    def tensor(self) -> Tensor:
        if self.value is None:
            self.uses.is_computed = True
            weight, bias = [x if x is None else to_dtype(x, self.hidden.dtype) for x in (self.weight, self.bias)]
            z = F.linear(self.hidden, weight, bias)  # type: ignore[arg-type]
            z = z if self.scale == 1 else z * self.scale
            self.value = (z if self.cap is None else self.cap * z.tanh()).to(self.dtype)
        return self.value

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.weight.shape[0]])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:
        return self if self.value is None else self.value.contiguous()

    def float(self) -> Any:
        return self.to(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        (target,) = given if len(given := (*args, *kwargs.values())) == 1 else (None,)
        if self.value is None and isinstance(target, torch.device) and target == self.device:
            return self
        if self.value is None and isinstance(target, torch.dtype) and target in (self.hidden.dtype, torch.float32):
            return self.changed(dtype=target)
        return self.tensor().to(*args, **kwargs)

    def reshape(self, *shape: Any) -> Any:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if self.value is not None or len(sizes) < 2 or sizes[-1] != self.weight.shape[0]:
            return self.tensor().reshape(*shape)
        return self.changed(hidden=self.hidden.reshape(*sizes[:-1], self.hidden.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if self.value is not None or not all([part is Ellipsis or isinstance(part, slice) for part in parts]):
            return self.tensor()[index]
        has_ellipsis = any([part is Ellipsis for part in parts])
        if parts[-1] is Ellipsis or not (has_ellipsis or len(parts) == self.hidden.dim()):
            return self.changed(hidden=self.hidden[parts])
        hidden, classes = self.hidden[(*parts[:-1], slice(None))], parts[-1]
        if classes.start is None and classes.stop is None and classes.step is None:
            return self.changed(hidden=hidden)
        return self.changed(
            hidden=hidden, weight=self.weight[classes], bias=self.bias if self.bias is None else self.bias[classes]
        )

    def __mul__(self, factor: Any) -> Any:
        if self.value is not None or not isinstance(factor, int | float) or not 0 < factor < math.inf:
            return self.tensor() * factor
        return self.changed(scale=self.scale * factor) if self.cap is None else self.changed(cap=self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, int | float) and divisor > 0 else self.tensor() / divisor

    def __add__(self, bias: Any) -> Any:
        is_linear, classes = self.value is None and self.scale == 1 and self.cap is None, self.weight.shape[0]
        is_row = isinstance(bias, Tensor) and bias.shape in ((classes,), (1, classes)) and self.hidden.dim() > 1
        if not (is_linear and is_row and self.bias is None and bias.dtype == self.weight.dtype):
            return self.tensor() + bias
        return self.changed(bias=bias.flatten(), dtype=torch.promote_types(self.dtype, bias.dtype))

    def tanh(self) -> Any:
        return self.changed(cap=1.0) if self.value is None and self.cap is None else self.tensor().tanh()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if function is _CROSS_ENTROPY and isinstance(args[0], Logits) and len(args) > 1:
            options = {**dict(zip(_LOSS_OPTIONS, args[2:], strict=False)), **(kwargs or {})}
            is_modern = options.pop("size_average", None) is None and options.pop("reduce", None) is None
            if is_modern and args[0].is_fusable_with(args[1]):
                return args[0].cross_entropy(args[1], options)
        return Lazy.__torch_function__(function, types, args, kwargs)

    def is_fusable_with(self, target: Any) -> bool:
        is_index = isinstance(target, Tensor) and target.dtype == torch.int64 and target.device == self.device
        return self.value is None and is_index and self.hidden.dim() == 2 and target.shape == self.hidden.shape[:1]

    def cross_entropy(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        hidden, weight, bias, scale = self.hidden, self.weight, self.bias, self.scale * (self.cap or 1)
        if abs(scale - 1) > 1e-12:  # The input is far smaller than the logits.
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        sum_bytes = 4 * weight.numel() if weight.requires_grad and torch.is_grad_enabled() else 0
        loss = F.linear_cross_entropy(
            hidden,
            weight,
            target,
            linear_bias=bias,
            softcap=self.cap,
            workspace_bytes=_LOGITS_BYTES + sum_bytes,
            out_dtype=accumulator(hidden.dtype),
            **options,
        )
        is_widened = result_dtype("nll_loss", hidden) != hidden.dtype  # by autocast
        return loss if is_widened else to_dtype(loss, self.dtype)
