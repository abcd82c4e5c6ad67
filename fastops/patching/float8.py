"""What `patch(model, float8=...)` adds to the choice of layers: which are patched, and which share a product."""

from typing import Any

from torch import nn

from fastops.nn import Linear, float8
from fastops.patching.report import Report


def _base_of(layer: Any) -> nn.Module:
    return layer._modules.get("base_layer", layer)


def plan_float8(model: nn.Module, report: Report, recipe: str) -> dict[str, str | None]:
    """As `float8.plan`, and notes the outcome in the report."""
    modules = dict(model.named_modules())
    replaced = {modules[name] for name in report.replaced}
    projections = [[module._modules.get(f"{side}_proj") for side in "qkv"] for module in replaced]
    stacks = [[_base_of(layer) for layer in layers] for layers in projections if None not in layers]
    stacks = [stack for stack in stacks if len({getattr(layer, "in_features", None) for layer in stack}) == 1]
    reasons = float8.plan("patch", model, lambda layer: layer in replaced or type(layer) is Linear, stacks)
    report.float8 = {name: recipe for name, reason in reasons.items() if reason is None}
    report.not_float8 = {name: reason for name, reason in reasons.items() if reason}
    return reasons
