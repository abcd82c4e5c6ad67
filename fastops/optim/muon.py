"""Muon, alone as in torch, and together with AdamW for a whole model."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastops import toolchain
from fastops.ops.core.checks import check_choice, complaint, is_distributed, is_integer, shape_error
from fastops.ops.matrix.symmetric import ALIGNMENT
from fastops.ops.muon import COEFFICIENTS, SCALE, muon_momentum, muon_normalize, newton_schulz, scratch_bytes
from fastops.optim import shards
from fastops.optim.base import Batch, Group, MultiTensorOptimizer, Rule
from fastops.optim.hidden import split_parameters
from fastops.optim.optimizers import adam_rule

WORKSPACE_BYTES = 2 << 30

_RULE = Rule("muon", (), ("momentum_buffer", None, None), counts_steps=False, decoupled=True)
_LR_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, cols: math.sqrt(max(1, rows / cols)),
    "original": lambda rows, cols: math.sqrt(max(1, rows / cols)),
    "match_rms_adamw": lambda rows, cols: 0.2 * math.sqrt(max(rows, cols)),
    "spectral_unclamped": lambda rows, cols: math.sqrt(rows / cols),
}


def _as_matrix(shape: Iterable[int]) -> tuple[int, int]:
    rows, *others = shape
    return rows, math.prod(others)


def _padded(shape: Iterable[int]) -> list[int]:
    return [size + -size % ALIGNMENT for size in _as_matrix(shape)]


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() > 2 and not is_distributed(x) and not x.is_contiguous() and x.stride(1) == 1


def _layout(x: Any) -> Any:
    return (x.device_mesh, x.placements) if is_distributed(x) else _is_channels_last(x)


def _alike(batch: Batch) -> Iterator[Batch]:
    """Parts whose matrices have one shape, and fit the workspace together. They are the same on every rank."""
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for index, p in enumerate(batch.parameters):
        if p.numel() > 0:
            kinds.setdefault((p.shape, p.dtype, _layout(p)), []).append(index)
    for indices in kinds.values():
        first = batch.parameters[indices[0]]
        # The exchange of shards holds copies of its own.
        each = scratch_bytes(_padded(first.shape)) + 4 * first.numel() * batch.is_distributed
        most = max(batch.group["workspace_bytes"] // each, 1) * shards.count(first)
        parts = math.ceil(len(indices) / most)
        for part in range(parts):
            yield batch.select(indices[part::parts])


class _MuonOptimizer(MultiTensorOptimizer):
    """Takes the Muon step for each group whose rule is Muon's."""

    def __init__(self, *args: Any, workspace_bytes: int = WORKSPACE_BYTES, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        toolchain.expect("symmetric", "gemm")
        self._add_options(workspace_bytes=workspace_bytes)

    def _check_muon_group(self, group: Group, takes_filters: bool) -> None:
        op, steps, limit = self._op, group["ns_steps"], group.get("workspace_bytes", WORKSPACE_BYTES)
        check_choice(op, "adjust_lr_fn", group["adjust_lr_fn"], _LR_FACTORS)
        if not (is_integer(steps) and 0 <= steps < 100):
            raise ValueError(complaint(op, "ns_steps", steps, "an integer from 0 to 99"))
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(complaint(op, "ns_coefficients", group["ns_coefficients"], "three numbers"))
        if not (is_integer(limit) and limit > 0):
            raise ValueError(complaint(op, "workspace_bytes", limit, "a positive integer"))
        for parameter in group["params"]:
            if parameter.dim() < 2 or (parameter.dim() > 2 and not takes_filters):
                raise shape_error(op, "a parameter for Muon", parameter, "a matrix" + " or a filter" * takes_filters)

    def _update(self, batch: Batch) -> None:
        if batch.rule is not _RULE:
            return super()._update(batch)
        scaling = self._scaling(batch)
        for part in _alike(batch):
            factor = _LR_FACTORS[batch.group["adjust_lr_fn"]](*_as_matrix(part.parameters[0].shape))
            rule, state = replace(_RULE, constants=(factor / SCALE, 0, 0)), [*part.state[:2], [], [], []]
            # The directions are unscaled and clipped already. Only the decision to skip is left.
            self._launch(
                replace(part, rule=rule, state=state, gradients=self._directions(part, scaling)),
                (None, scaling[1], None, 0.0),
            )

    def _directions(self, batch: Batch, scaling: tuple[Any, ...]) -> list[Tensor]:
        """Orthogonalised and times SCALE, each with the shape of this rank's part of its parameter."""
        group, first = batch.group, batch.parameters[0]
        lists = [[shards.local(x) for x in tensors] for tensors in (batch.gradients, batch.state[2])]
        # The iteration does not mind the order of the columns, so they stay as they lie.
        if is_channels_last := _is_channels_last(first):
            lists = [[x.movedim(1, -1) for x in tensors] for tensors in lists]
        shape = lists[0][0].shape
        x, squares = muon_momentum(*lists, float(group["momentum"]), bool(group["nesterov"]), *scaling)
        squares = shards.summed_over_shards(squares, first)
        x = muon_normalize(x.flatten(2), squares, float(group["eps"]), SCALE, *_padded(shards.largest_shape(first)))
        coefficients = [float(value) for value in group["ns_coefficients"]]
        x = shards.on_whole_matrices(lambda whole: newton_schulz(whole, coefficients, group["ns_steps"]), x, first)
        rows, cols = _as_matrix(shape)
        x = x[:, :rows, :cols].unflatten(2, shape[1:])
        return list((x.movedim(-1, 2) if is_channels_last else x).unbind())


class Muon(_MuonOptimizer, torch.optim.Muon):  # type: ignore[misc]
    """`torch.optim.Muon`, with the further keywords of every optimizer here, and `workspace_bytes`."""

    def _rule(self, group: Group) -> Rule:
        self._check_muon_group(group, takes_filters=False)
        return _RULE


class MuonAdamW(_MuonOptimizer):
    """Muon for a model's hidden matrices and convolution filters, and AdamW for the rest.

    `params` is the model, of which the modules and parameters in `exclude` go to AdamW too; or groups that say
    `"use_muon": True` where it applies. The default `adjust_lr_fn` lets both share a learning rate and a decay.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        exclude: Iterable[nn.Module | Tensor] = (),
        state_bits: int | None = None,
        **options: Any,
    ) -> None:
        op, excluded = self._op, [exclude] if isinstance(exclude, nn.Module | Tensor) else list(exclude)
        for name, value in {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}.items():
            if not value >= 0:
                raise ValueError(complaint(op, name, value, "a number that is not negative"))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(complaint(op, "betas", betas, "two numbers from 0 to below 1"))
        groups: list[Any]
        if isinstance(params, nn.Module):
            split = zip(split_parameters(op, params, excluded), (True, False), strict=True)
            groups = [{"params": members, "use_muon": use_muon} for members, use_muon in split if members]
            if isinstance(lr, Tensor):  # A scheduler updates each group's in place, and would do so twice to one.
                groups = [{**group, "lr": lr.clone()} for group in groups]
        else:
            groups = list(params)
            if excluded or not any(isinstance(group, dict) and "use_muon" in group for group in groups):
                accepted = 'the model itself, or groups with "use_muon" and no exclude'
                raise TypeError(complaint(op, "params", f"a {type(params).__name__}", accepted))
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "eps": eps, "use_muon": False}
        defaults |= {"momentum": momentum, "nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
        defaults |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "betas": betas}
        super().__init__(groups, defaults, **options)
        self._add_options(state_bits=state_bits)

    def _rule(self, group: Group) -> Rule:
        if not group["use_muon"]:
            return replace(adam_rule(group), decoupled=True)
        self._check_muon_group(group, takes_filters=True)
        return _RULE
