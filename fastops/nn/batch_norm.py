"""torch.nn's batch norms, on our kernels."""

from torch import Tensor, nn

from fastops.nn.fusable import fusable
from fastops.ops.image.batch_norm import batch_norm_with_moments, with_strides_of_torch


def run_norm(
    norm: nn.modules.batchnorm._BatchNorm,
    x: Tensor,
    residual: Tensor | None,
    activation: str | None,
    moments: Tensor | None = None,
) -> Tensor:
    """Updates the module's state as torch does. The kernel counts the batch, so `momentum=None` needs no host sync."""
    is_frozen = norm.training and not norm.track_running_stats
    mean, variance, batches = (
        (None,) * 3 if is_frozen else (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    )
    batches = batches if norm.training else None
    momentum = 0.0 if norm.momentum is None and batches is None else norm.momentum
    training = norm.training or (mean is None and variance is None)
    return batch_norm_with_moments(
        x, mean, variance, norm.weight, norm.bias, training, momentum, norm.eps, residual, activation, moments, batches
    )


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor, *, residual: Tensor | None = None, activation: str | None = None) -> Tensor:
        """With the options, `activation(norm(input) + residual)` in the same pass."""
        self._check_input_dim(input)

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            return run_norm(self, x, residual, activation)

        if input.is_contiguous():
            return run(input, residual)
        return with_strides_of_torch(run, input, residual, self.weight, self.bias)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


@fusable
class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass
