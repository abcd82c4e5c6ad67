"""patch and unpatch: they decide for every module first, and only then change any."""

import sys
from collections.abc import Iterable

from torch import nn

from fastops.nn import float8 as float8_layers
from fastops.nn.fusable import unusual_weights
from fastops.ops.core.checks import check_choice, complaint
from fastops.ops.core.recipes import checked_recipe
from fastops.patching import cards, hub_kernels, swap
from fastops.patching.catalog import rule_for, why_no_rule
from fastops.patching.float8 import plan_float8
from fastops.patching.gate import FALLS_BACK, Gate, gate_for
from fastops.patching.kernels import expect_kernels
from fastops.patching.own_work import own_work
from fastops.patching.report import PatchError, Report
from fastops.patching.rule import FAMILIES
from fastops.patching.wrappers import places_inside


def check_model(op: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(complaint(op, "model", f"of type {type(model).__name__}", "a torch.nn.Module"))


def checked_families(op: str, skip: Iterable[str]) -> list[str]:
    families = [skip] if isinstance(skip, str) else list(skip)
    for family in families:
        check_choice(op, "a family in skip", family, FAMILIES)
    return families


def _managed_by_fsdp(model: nn.Module) -> set[nn.Module]:
    """Their parameters are DTensors only between calls."""
    unit_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return {module for unit in model.modules() if isinstance(unit, unit_class) for module in unit.modules()}  # type: ignore[attr-defined]


def _obstacle(module: nn.Module, gate: Gate, is_sharded: bool) -> str | None:
    if swap.has_foreign_forward(module) and not places_inside(module, gate.rule.wrappers):
        return "something else has replaced its forward"
    return (
        gate.stock.why_not_run_by(module)
        or unusual_weights(module, allow_dtensors=is_sharded)
        or gate.rule.obstacle(module)
        or gate.rule.first_obstacle(module)
    )


def patch(
    model: nn.Module, *, skip: Iterable[str] = (), strict: bool = False, float8: bool | str | None = None
) -> Report:
    """Moves the modules of this one model onto our kernels, in place, and reports what was replaced and what was left.

    Args:
        skip: families of rules to switch off, such as "attention" or "loss".
        strict: raises PatchError, and changes nothing, if a module that was not skipped would be left.
        float8: True, "tensorwise" or "rowwise" trains the large linear layers in FP8. False switches that off, and
            None keeps it as it is.
    """
    check_model("patch", model)
    skip, recipe = checked_families("patch", skip), checked_recipe("patch", float8)

    report, changes, unwanted, sharded = Report(), [], {}, _managed_by_fsdp(model)
    for name, module in model.named_modules():
        report._classes[name] = type(module).__name__
        earlier, reason = swap.patch_of(module), None
        rule = earlier.gate.rule if earlier else rule_for(type(module))
        if rule is None or (rule.is_read and not earlier and not rule.concerns(module)):
            rule = None
            reason = why_no_rule(module)
        elif earlier:
            report.replaced[name] = rule.families[0]
        elif not rule.concerns(module):
            continue
        elif skipped := [family for family in rule.families if family in skip]:
            report.left[name] = f"{skipped[0]} is skipped"
        elif not (reason := _obstacle(module, gate := gate_for(type(module), rule), module in sharded)):
            report.replaced[name] = rule.families[0]
            changes.append((module, gate))
        if rule and not rule.is_reported:
            report.replaced.pop(name, None), report.left.pop(name, None)
        elif reason:
            report.left[name] = unwanted[name] = reason

    if strict and unwanted:
        raise PatchError("\n".join(["fastops.patch: strict is set, and these would be left:", *report._rows(unwanted)]))
    if float8 is not None:
        float8_layers.set_recipe(model, recipe, plan_float8(model, report, recipe) if recipe else {})
    said: set[str] = set()
    for module, gate in changes:
        swap.install(module, gate, said)
        gate.rule.enter(module, model)
        expect_kernels(module, gate.rule)
    for module in model.modules():
        hub_kernels.guard(module)
    _note_work_on_pytorch(model, report, sharded)
    cards.say_if_untried()
    return report


def _note_work_on_pytorch(model: nn.Module, report: Report, sharded: set[nn.Module]) -> None:
    for name, module in model.named_modules():
        if name in report.replaced and (earlier := swap.patch_of(module)):
            # Between calls, FSDP's layers look otherwise than they will.
            if module not in sharded and (reason := earlier.why_not(module) or earlier.gate.rule.parts(module)):
                report.on_pytorch[name] = f"for now it {FALLS_BACK}, because {reason}"
        elif name not in report.left and (work := own_work(module)):
            report.on_pytorch[name] = f"its forward runs {', '.join(work)}"


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. The weights stay as training has left them."""
    check_model("unpatch", model)
    float8_layers.set_recipe(model, None, {})
    for module in model.modules():
        swap.undo_first_release(module, model)
        hub_kernels.release(module)
        if earlier := swap.patch_of(module):
            swap.remove(module)
            earlier.gate.rule.leave(module, model)
