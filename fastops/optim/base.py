"""What the optimizers share: gathering tensors into launches, master weights, clipping, and loading state."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastops import toolchain
from fastops.ops.core.checks import check_choice, complaint, is_distributed
from fastops.ops.core.dtypes import HALF_DTYPES
from fastops.ops.multi_tensor import mark_modified, optimizer_step
from fastops.optim.clip import checked_gradient, gradient_norm
from fastops.optim.shards import local
from fastops.optim.state import (
    MASTER,
    ORDER,
    QUANTIZED,
    STEP,
    check_quantized,
    convert_moments,
    order_of,
    quantized_zeros,
)

Group = dict[str, Any]

# Ours, which a checkpoint of torch's lacks, and so does a pickle from before there was such an option.
_OPTIONS = ("master_weights", "max_grad_norm", "stochastic_rounding", "workspace_bytes")


@dataclass
class Rule:
    """A group's update, as the kernel takes it. csrc/optim/optim.h gives the orders."""

    name: str
    constants: tuple[float | Tensor, ...]
    state_keys: tuple[str | None, str | None, str | None]
    counts_steps: bool = True
    is_quantized: bool = False
    decoupled: bool = False  # whatever the group says


@dataclass
class Batch:
    """The parameters of one group that one call updates."""

    group: Group
    rule: Rule
    has_masters: bool
    rounds_stochastically: bool
    is_distributed: bool
    parameters: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    # Masters, step counts, and the rule's three. A list that is not needed is empty, and so may the ids be.
    state: list[list[Tensor]] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return self.rounds_stochastically or self.rule.is_quantized

    def select(self, indices: list[int]) -> "Batch":
        columns: list[list[Any]] = [self.parameters, self.gradients, self.ids, *self.state]
        parameters, gradients, ids, *state = (column and [column[i] for i in indices] for column in columns)
        return replace(self, parameters=parameters, gradients=gradients, state=state, ids=ids)


def _has_master(group: Group, parameter: Tensor) -> bool:
    return group["master_weights"] and parameter.dtype in HALF_DTYPES


def _state_dtype(group: Group, parameter: Tensor) -> torch.dtype:
    return torch.float32 if _has_master(group, parameter) else parameter.dtype


class MultiTensorOptimizer(torch.optim.Optimizer):
    """Goes before a class of `torch.optim`, whose constructor it keeps and whose step it replaces."""

    grad_norm: Tensor | None = None

    def __init__(
        self,
        *args: Any,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        toolchain.expect("optim")
        self._add_options(
            master_weights=master_weights, max_grad_norm=max_grad_norm, stochastic_rounding=stochastic_rounding
        )

    def _add_options(self, **options: Any) -> None:
        self.defaults.update(options)
        for group in self.param_groups:
            group.update({**options, **group})
            self._checked_rule(group)

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over its scale and its overflow flag, rather than reading them on the host.

        Lightning asks too, and takes yes to mean that it must refuse to clip. Told no, it unscales and clips.
        """
        return not sys._getframe(1).f_globals.get("__name__", "").startswith(("lightning", "pytorch_lightning"))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructors set it for `fused=True`."""

    @property
    def _op(self) -> str:
        return "optim." + type(self).__name__

    def _checked_rule(self, group: Group) -> Rule:
        if group.get("differentiable"):
            raise NotImplementedError(complaint(self._op, "differentiable", True, "False"))
        if (limit := group["max_grad_norm"]) is not None and not limit > 0:
            raise ValueError(complaint(self._op, "max_grad_norm", limit, "None or a positive number"))
        check_choice(self._op, "state_bits", group.get("state_bits"), (None, 8) if "betas" in group else (None,))
        return self._rule(group)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            # Everything is gathered and checked first, so that a bad group leaves the others untouched.
            batches = [batch for group in self.param_groups for batch in self._gather(group)]
            for batch in batches:
                batch.state = self._state_lists(batch)
            self._number(batch for batch in batches if batch.is_random)
            clipped = [g for batch in batches if batch.group["max_grad_norm"] is not None for g in batch.gradients]
            self.grad_norm = gradient_norm(clipped, 2.0, getattr(self, "grad_scale", None)) if clipped else None
            for batch in batches:
                self._update(batch)
        return loss

    def _number(self, batches: Iterable[Batch]) -> None:
        """A parameter's random bits follow from its number in the `state_dict`, which ranks and resumed runs share."""
        ids: dict[int, int] = {}
        for batch in batches:
            ids = ids or {id(p): i for i, p in enumerate(p for group in self.param_groups for p in group["params"])}
            batch.ids = [ids[id(parameter)] for parameter in batch.parameters]

    def _gather(self, group: Group) -> list[Batch]:
        op, rule = self._op, self._checked_rule(group)
        alike: dict[tuple[Any, ...], tuple[list[Tensor], list[Tensor]]] = {}
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                kind = (parameter.device, parameter.dtype, gradient.dtype, gradient.layout, type(gradient))
                parameters, gradients = alike.get(kind) or alike.setdefault(kind, ([], []))
                parameters.append(parameter)
                gradients.append(gradient)

        batches: dict[tuple[torch.device, bool, bool, bool], Batch] = {}
        for (device, dtype, gradient_dtype, _, gradient_type), (parameters, gradients) in alike.items():
            checked_gradient(op, parameters[0])  # It answers for the rest, which spares the host.
            if gradient_type is not Tensor:
                gradients = [checked_gradient(op, parameter) for parameter in parameters]
            if gradient_dtype != dtype:
                raise TypeError(complaint(op, "the dtype of gradient", gradient_dtype, f"its parameter's, {dtype}"))
            has_masters = _has_master(group, parameters[0])
            is_stochastic = bool(group.get("stochastic_rounding")) and dtype in HALF_DTYPES and not has_masters
            if is_stochastic and dtype != torch.bfloat16:
                accepted = "bfloat16 for stochastic_rounding; float16 needs master_weights"
                raise TypeError(complaint(op, "the dtype of a parameter", dtype, accepted))
            call = (device, has_masters, is_stochastic, is_distributed(gradients[0]))
            batch = batches.setdefault(call, Batch(group, rule, *call[1:]))
            batch.parameters += parameters
            batch.gradients += gradients
        return list(batches.values())

    def _state_lists(self, batch: Batch) -> list[list[Tensor]]:
        keys = (
            MASTER if batch.has_masters else None,
            STEP if batch.rule.counts_steps or batch.is_random else None,
            *batch.rule.state_keys,
        )
        parameters, is_cpu = batch.parameters, batch.parameters[0].is_cpu
        states = [self.state[parameter] for parameter in parameters] if any(keys) else []
        own_dtypes, wide = [parameter.dtype for parameter in parameters], [torch.float32] * len(parameters)
        if batch.rule.is_quantized:
            for parameter, state in zip(parameters, states, strict=True):
                if state.get(ORDER) != order_of(parameter):
                    self._check_not_capturing(parameter)
                    convert_moments(state, parameter, torch.uint8)
        lists: list[list[Tensor]] = []
        for key in keys:
            values = [state.get(key) for state in states] if key else []
            dtypes = wide if batch.has_masters or key == STEP else own_dtypes
            if key in QUANTIZED.values():
                dtypes = [torch.uint8] * len(parameters)
            for i, value in enumerate(values):
                if value is None or value.dtype is not dtypes[i] or (key == STEP and value.is_cpu != is_cpu):
                    values[i] = states[i][key] = self._made_state(parameters[i], key, dtypes[i])
            lists.append(values)
        return lists

    def _check_not_capturing(self, parameter: Tensor) -> None:
        if parameter.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"fastops.{self._op}: a captured step would reset the optimizer's state in every replay;"
                " take one step before the capture"
            )

    def _made_state(self, parameter: Tensor, key: Any, dtype: torch.dtype) -> Tensor:
        """For state that is missing, or whose dtype no longer fits because an option has changed.

        Code that offloads state and brings it back leaves counts on the CPU, where torch's optimizers keep them.
        """
        self._check_not_capturing(parameter)
        state = self.state[parameter]
        if dtype == torch.uint8 and key in state:
            raise TypeError(complaint(self._op, f"the dtype of {key}", state[key].dtype, "torch.uint8"))
        if dtype == torch.uint8 or QUANTIZED.get(key) in state:
            convert_moments(state, parameter, dtype)
        if state.get(key) is not None:
            return state[key].to(parameter.device, dtype)
        if key == MASTER:
            return parameter.to(dtype)
        if key == STEP:  # torch's SGD keeps no count, and only asks whether its buffer exists.
            return local(parameter).new_full((), state.get("momentum_buffer") is not None, dtype=dtype)
        return quantized_zeros(parameter) if dtype == torch.uint8 else torch.zeros_like(parameter, dtype=dtype)

    def _convert_moments(self) -> None:
        """Gives them the precision that their group asks for now, rather than at the next step."""
        for group in self.param_groups:
            is_quantized = group.get("state_bits") == 8 and not group.get("use_muon")
            for parameter in group["params"]:
                if state := self.state.get(parameter):
                    convert_moments(state, parameter, torch.uint8 if is_quantized else _state_dtype(group, parameter))

    def _scaling(self, batch: Batch) -> tuple[Any, ...]:
        """What unscales, skips and clips, as the kernels take it."""
        device, limit = batch.parameters[0].device, batch.group["max_grad_norm"]
        scaling = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        return (
            *[None if value is None else value.to(device, torch.float32) for value in scaling],
            *((None, 0.0) if limit is None or self.grad_norm is None else (self.grad_norm.to(device), float(limit))),
        )

    def _update(self, batch: Batch) -> None:
        self._launch(batch, self._scaling(batch))

    def _launch(self, batch: Batch, scaling: tuple[Any, ...]) -> None:
        group, device, lr = batch.group, batch.parameters[0].device, batch.group["lr"]
        # A learning rate on the GPU stays there, so that a captured step follows its schedule.
        on_device = isinstance(lr, Tensor) and (not lr.is_cpu or device.type == "cpu")
        tensors = [batch.parameters, batch.gradients, *batch.state]
        if batch.is_distributed:
            tensors = [[local(tensor) for tensor in column] for column in tensors]
        optimizer_step(
            *tensors,
            batch.rule.name,
            [float(constant) for constant in batch.rule.constants],
            *((0.0, lr.to(device)) if on_device else (float(lr), None)),
            float(group["weight_decay"]),
            batch.rule.decoupled or group.get("decoupled_weight_decay", False),
            group.get("maximize", False),
            *scaling,
            batch.rounds_stochastically,
            batch.ids,
        )
        mark_modified(batch.parameters)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The hooks run innermost, so that the user's own see the state before and after all of the loading.
        old_groups, loaded = self.param_groups, list[dict[str, Any]]()

        def withhold(_: Any, final: dict[str, Any]) -> dict[str, Any]:
            loaded.append(final)
            return {**final, "state": _without_other_dtypes(self._op, final, old_groups)}

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self._repair(old_groups, loaded[0]), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _repair(self, old_groups: list[Group], loaded: dict[str, Any]) -> None:
        """Adds what torch's loader was not given. It also leaves counts and learning rates on the CPU."""
        for group, old, saved in zip(self.param_groups, old_groups, loaded["param_groups"], strict=True):
            for option in _OPTIONS:
                if option in old:
                    group.setdefault(option, old[option])
            if "state_bits" in old or "state_bits" in group:  # It is how we store the state, whatever the file did.
                group["state_bits"] = old.get("state_bits")
            if isinstance(old["lr"], Tensor):
                group["lr"] = torch.as_tensor(group["lr"], dtype=old["lr"].dtype, device=old["lr"].device)
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for key, value in loaded["state"].get(index, {}).items():
                    is_wide = key == STEP or (isinstance(value, Tensor) and _has_master(group, parameter))
                    if is_wide or _has_other_dtype(value, parameter):
                        dtype = torch.float32 if is_wide else parameter.dtype
                        if key in QUANTIZED.values() or (key in QUANTIZED and group.get("state_bits")):
                            dtype = value.dtype
                        self.state[parameter][key] = torch.as_tensor(value).to(parameter.device, dtype, copy=True)
        self._convert_moments()


def _has_other_dtype(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype != parameter.dtype


def _without_other_dtypes(op: str, saved: dict[str, Any], groups: list[Group]) -> dict[Any, Any]:
    """torch's loader would round such state to the parameter's dtype, and later versions warn of that."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    parameters = dict(zip(indices, [parameter for group in groups for parameter in group["params"]], strict=False))
    state = dict(saved["state"])
    for index in state.keys() & parameters.keys():
        check_quantized(op, state[index], parameters[index])
        withheld = [key for key, value in state[index].items() if _has_other_dtype(value, parameters[index])]
        state[index] = {**state[index], **{key: None for key in withheld if key != STEP}}
    return state
