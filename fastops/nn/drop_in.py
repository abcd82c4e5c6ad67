"""torch.nn's modules, with our kernels in `forward`."""

import torch
from torch import Tensor, nn

from fastops import functional as F
from fastops.nn.fusable import fusable, parameters_of, recipe_for
from fastops.nn.tied import tied_rows


@fusable
class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, *parameters_of(self), float8=recipe_for(self))  # type: ignore[arg-type]


@fusable
class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if (rows := tied_rows(self, input)) is not None:
            return rows
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


@fusable
class LayerNorm(nn.LayerNorm):
    """Given a `residual`, returns the norm of the sum, and the sum."""

    def forward(  # type: ignore[override]
        self, input: Tensor, *, residual: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        arguments = (self.normalized_shape, self.weight, self.bias, self.eps)
        if residual is None:
            return F.layer_norm(input, *arguments, out_dtype=out_dtype)
        return F.add_layer_norm(input, residual, *arguments, out_dtype=out_dtype)


@fusable
class RMSNorm(nn.RMSNorm):
    """Given a `residual`, returns the norm of the sum, and the sum."""

    def forward(  # type: ignore[override]
        self, x: Tensor, *, residual: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        arguments = (self.normalized_shape, self.weight, self.eps)
        if residual is None:
            return F.rms_norm(x, *arguments, out_dtype=out_dtype)
        return F.add_rms_norm(x, residual, *arguments, out_dtype=out_dtype)


@fusable
class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor, *, activation: str | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
        arguments = (self.num_groups, self.weight, self.bias, self.eps)
        return F.group_norm(input, *arguments, activation=activation, out_dtype=out_dtype)


@fusable
class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


@fusable
class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class ReLU2(nn.Module):
    """`relu(input) ** 2`"""

    def forward(self, input: Tensor) -> Tensor:
        return F.relu2(input)


class ReLU6(nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        return F.relu6(input, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


@fusable
class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        return F.mish(input, self.inplace)


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class Sigmoid(nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return F.sigmoid(input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return F.tanh(input)


class Hardswish(nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        return F.hardswish(input, self.inplace)


class Hardsigmoid(nn.Hardsigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return F.hardsigmoid(input, self.inplace)


@fusable
class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout2d(nn.Dropout2d):
    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


class LogSoftmax(nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)


class NLLLoss(nn.NLLLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class MSELoss(nn.MSELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(nn.L1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(nn.SmoothL1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
