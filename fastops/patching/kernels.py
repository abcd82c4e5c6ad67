"""Which families of kernels a patched module runs, so that a cold cache can build them together."""

from torch import nn

from fastops import toolchain
from fastops.patching.huggingface.linears import lora_linear
from fastops.patching.rule import Rule
from fastops.patching.squeeze_excite import excite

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
_BY_FORWARD: dict[object, tuple[str, ...]] = {excite: ("gemm", "elementwise", "reduce"), lora_linear: ("gemm", "lora")}


def expect_kernels(module: nn.Module, rule: Rule) -> None:
    if not rule.is_reported:
        return
    if rule.forward in _BY_FORWARD:
        return toolchain.expect("copy", *_BY_FORWARD[rule.forward])
    by_class = next((families for classes, families in _BY_CLASS.items() if isinstance(module, classes)), None)
    toolchain.expect("copy", *(by_class or _BY_RULE.get(rule.families[0], ())))
