"""Rules for timm's norms that hold their own dropout and activation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastops import nn
from fastops.nn.fusable import may_fuse
from fastops.ops.image.group_norm import in_order_of_torch
from fastops.patching.layers import activation_name, activation_part, requiring
from fastops.patching.rule import Rule

BATCH_NORM_ACT = "timm.layers.norm_act.BatchNormAct2d"


def _norm_act(module: Any, norm: Callable[..., Tensor], x: Tensor) -> Tensor:
    drop, act = module._modules["drop"], module._modules["act"]
    name = activation_name(act) if type(drop) is torch.nn.Identity else None
    if name and may_fuse(module, [(drop, torch.nn.Identity), activation_part(act)]):
        return norm(module, x, activation=name)
    return act(drop(norm(module, x)))


def batch_norm_act(self: Any, x: Tensor) -> Tensor:
    return _norm_act(self, nn.BatchNorm2d.forward, x)


def _group_norm_act(self: Any, x: Tensor) -> Tensor:
    return _norm_act(self, nn.GroupNorm.forward, in_order_of_torch(x))


def _missing_layer(module: Any) -> str | None:
    return None if "drop" in module._modules and "act" in module._modules else "its drop or its act is not a module"


RULES = {
    BATCH_NORM_ACT: Rule(
        ("norm",),
        batch_norm_act,
        is_pure=True,
        obstacle=_missing_layer,
        inputs=lambda _, x: None if x.dim() == 4 else "its input is not a batch of images",
    ),
    "timm.layers.norm_act.GroupNormAct": Rule(
        ("norm",),
        _group_norm_act,
        is_pure=True,
        obstacle=lambda norm: _missing_layer(norm) or requiring(_fast_norm=False)(norm),
    ),
}
