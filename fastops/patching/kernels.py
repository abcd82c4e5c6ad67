"""Which families of kernels a patched module runs, so that a cold cache can build them together."""

from torch import nn

from fastops import toolchain
from fastops.patching.rule import Rule

_BY_RULE = {
    "linear": ("gemm",),
    "embedding": ("embedding",),
    "norm": ("norm",),
    "activation": ("elementwise",),
    "dropout": ("dropout",),
    "conv": ("conv",),
    "pool": ("pool", "reduce"),
    "loss": ("linear_loss", "loss", "gemm"),
    "attention": ("attention",),
    "rope": ("rope",),
    "mlp": ("gemm",),
    "experts": ("moe",),
}
# These classes share a family of rules with others, but not its kernels.
_BY_CLASS = {
    nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.GroupNorm: ("batch_norm",),
    nn.Softmax | nn.LogSoftmax: ("softmax",),
    nn.CrossEntropyLoss | nn.NLLLoss: ("loss",),
    nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.BCEWithLogitsLoss: ("pointwise_loss",),
}


def expect_kernels(module: nn.Module, rule: Rule) -> None:
    if not rule.is_reported:
        return
    by_class = next((families for classes, families in _BY_CLASS.items() if isinstance(module, classes)), None)
    toolchain.expect("copy", *(rule.kernels or by_class or _BY_RULE.get(rule.families[0], ())))
