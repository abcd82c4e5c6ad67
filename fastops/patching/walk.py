"""patch and unpatch: they decide for every module first, and only then change any."""

import sys
from collections.abc import Iterable

from torch import nn

from fastops.ops.core.checks import check_choice, complaint
from fastops.patching import swap
from fastops.patching.catalog import rule_for, why_no_rule
from fastops.patching.kernels import expect_kernels
from fastops.patching.report import PatchError, Report
from fastops.patching.rule import FAMILIES, Rule, unusual_weights


def _check_model(op: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(complaint(op, "model", f"of type {type(model).__name__}", "a torch.nn.Module"))


def _managed_by_fsdp(model: nn.Module) -> set[nn.Module]:
    unit_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return {module for unit in model.modules() if isinstance(unit, unit_class) for module in unit.modules()}  # type: ignore[attr-defined]


def _rule_of(stock: type[nn.Module]) -> Rule:
    """For a module that is patched. It may have been unpickled where its rule is not registered."""
    return rule_for(stock) or Rule(("custom",))


def _obstacle(module: nn.Module, rule: Rule, is_sharded: bool) -> str | None:
    if rule.forward is not None and swap.has_foreign_forward(module):
        return "something else has replaced its forward"
    return unusual_weights(module, allow_dtensors=is_sharded) or rule.obstacle(module)


def patch(model: nn.Module, *, skip: Iterable[str] = (), strict: bool = False) -> Report:
    """Moves the modules of this one model onto our kernels, in place, and reports what was replaced and what was left.

    Args:
        skip: families of rules to switch off, such as "attention" or "loss".
        strict: raises PatchError, and changes nothing, if a module that was not skipped would be left.
    """
    _check_model("patch", model)
    skip = [skip] if isinstance(skip, str) else list(skip)
    for family in skip:
        check_choice("patch", "a family in skip", family, FAMILIES)

    report, changes, unwanted, sharded = Report(), [], {}, _managed_by_fsdp(model)
    for name, module in model.named_modules():
        stock = swap.patched_from(module)
        rule, reason = _rule_of(stock) if stock else rule_for(type(module)), None
        report._classes[name] = (stock or type(module)).__name__
        if rule is None:
            reason = why_no_rule(module)
        elif stock and not swap.lost_in_pickling(module):
            report.replaced[name] = rule.families[0]
        elif not rule.concerns(module):
            continue
        elif skipped := [family for family in rule.families if family in skip]:
            report.left[name] = f"{skipped[0]} is skipped"
        elif not (reason := _obstacle(module, rule, module in sharded)):
            report.replaced[name] = rule.families[0]
            changes.append((module, rule))
        if reason:
            report.left[name] = unwanted[name] = reason

    if strict and unwanted:
        raise PatchError("\n".join(["fastops.patch: strict is set, and these would be left:", *report._rows(unwanted)]))
    for module, rule in changes:
        swap.install(module, rule, model)
        expect_kernels(module, rule)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. The weights stay as training has left them."""
    _check_model("unpatch", model)
    changes = []
    for name, module in model.named_modules():
        if stock := swap.patched_from(module):
            rule = _rule_of(stock)
            if not swap.is_removable(module, stock, rule):
                raise PatchError(
                    f"fastops.unpatch: {name} has become a {type(module).__name__} since patch;"
                    " undo that first, or load the state_dict into a new model"
                )
            changes.append((module, stock, rule))
    for change in changes:
        swap.remove(*change)
