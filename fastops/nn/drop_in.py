"""torch.nn's modules, with our kernels in `forward`."""

import torch
from torch import Tensor, nn

from fastops import functional as F


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


class LayerNorm(nn.LayerNorm):
    """Given a `residual`, returns the norm of the sum, and the sum."""

    def forward(  # type: ignore[override]
        self, input: Tensor, *, residual: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        arguments = (self.normalized_shape, self.weight, self.bias, self.eps)
        if residual is None:
            return F.layer_norm(input, *arguments, out_dtype=out_dtype)
        return F.add_layer_norm(input, residual, *arguments, out_dtype=out_dtype)


class RMSNorm(nn.RMSNorm):
    """Given a `residual`, returns the norm of the sum, and the sum."""

    def forward(  # type: ignore[override]
        self, x: Tensor, *, residual: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        arguments = (self.normalized_shape, self.weight, self.eps)
        if residual is None:
            return F.rms_norm(x, *arguments, out_dtype=out_dtype)
        return F.add_rms_norm(x, residual, *arguments, out_dtype=out_dtype)


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


class LogSoftmax(nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim)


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
