"""A whole training step as one CUDA graph."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastops.ops.core.checks import complaint
from fastops.ops.core.torch_internals import pytree
from fastops.optim.base import MultiTensorOptimizer
from fastops.optim.state import MASTER

Stateful = nn.Module | Optimizer | GradScaler | Tensor

_OP = "capture"
# The first step builds kernels and the optimizer's state. The second is like every later one.
_WARM_UP_STEPS = 2
# The state of these starts at zero, so a new one can be made to look unused.
_REWINDABLE = (MultiTensorOptimizer, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


class _State:
    """What a step changes. It is put back in place, since the graph holds its addresses."""

    def __init__(self, owners: Iterable[Stateful]) -> None:
        self.optimizers: list[Optimizer] = []
        self.scalers: list[GradScaler] = []
        tensors: list[Tensor] = []
        for owner in owners:
            if isinstance(owner, nn.Module):
                tensors += [*owner.parameters(), *owner.buffers()]
            elif isinstance(owner, Optimizer):
                _check_rewindable(owner)
                self.optimizers.append(owner)
                tensors += [leaf for leaf in pytree.tree_leaves(owner.param_groups) if isinstance(leaf, Tensor)]
            elif isinstance(owner, GradScaler):
                self.scalers.append(owner)
            elif isinstance(owner, Tensor):
                tensors.append(owner)
            else:
                accepted = "a module, an optimizer, a GradScaler or a tensor"
                raise TypeError(complaint(_OP, "an item of state", f"of type {type(owner).__name__}", accepted))
        self.tensors = list(dict.fromkeys(tensors))

    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for optimizer in self.optimizers for group in optimizer.param_groups]

    def gradients(self) -> dict[Tensor, Tensor | None]:
        return {tensor: tensor.grad for tensor in self.tensors if tensor.is_leaf}

    def save(self) -> None:
        """The copies wait on the CPU, so that a step which only just fits still does."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, MultiTensorOptimizer):  # State that warm-up converted would look new.
                optimizer._convert_moments()
        held = [*self.tensors, *self.gradients().values(), *[value for _, _, value in self._optimizer_state()]]
        self._values = {x: x.detach().to("cpu", copy=True) for x in held if isinstance(x, Tensor)}
        self._options = [(group, dict(group)) for optimizer in self.optimizers for group in optimizer.param_groups]
        self._scales = [scaler.state_dict() for scaler in self.scalers]

    @torch.no_grad()
    def rewind(self) -> None:
        """What warm-up has created stays allocated, with the value that it would have before its first use."""
        for tensor, value in self._values.items():
            tensor.copy_(value)
        for gradient in self.gradients().values():
            if gradient is not None and gradient not in self._values:
                gradient.zero_()
        for parameter, key, value in self._optimizer_state():
            if isinstance(value, Tensor) and value not in self._values:
                value.copy_(parameter) if key == MASTER else value.zero_()
        for scaler, scale in zip(self.scalers, self._scales, strict=True):
            scaler.load_state_dict(scale)
        for group, options in self._options:
            group.update(options)
        self._values.clear()

    def _optimizer_state(self) -> list[tuple[Tensor, str, Any]]:
        return [
            (parameter, key, value)
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            for key, value in state.items()
        ]

    def fixed_by_graph(self, device: torch.device) -> dict[str, Any]:
        """What a replay cannot follow, under the name that an error gives it."""
        fixed: dict[str, Any] = {"the memory of a parameter or buffer": [x.data_ptr() for x in self.tensors]}
        for number, optimizer in enumerate(self.optimizers):
            fixed[f"the state of optimizer {number}"] = _Same(optimizer.state)
            fixed[f"the number of groups in optimizer {number}"] = len(optimizer.param_groups)
            for index, group in enumerate(optimizer.param_groups):
                for key, value in group.items():
                    fixed[f"{key!r} in group {index} of optimizer {number}"] = _as_compared(key, value, device)
        return fixed


class _Same:
    """Compares by identity, and keeps the object alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _as_compared(key: str, option: Any, device: torch.device) -> Any:
    """A replay reads a tensor on its own device again. One on the CPU was read once, like a number."""
    if isinstance(option, Tensor):
        return _Same(option) if option.device == device else option.tolist()
    return len(option) if key == "params" else copy.copy(option)


def _check_rewindable(optimizer: Optimizer) -> None:
    # Unlike ours, torch's SGD knows its first step, which is not dampened, only by a missing buffer.
    is_dampened = type(optimizer) is torch.optim.SGD and any(group["dampening"] for group in optimizer.param_groups)
    if not optimizer.state and (is_dampened or not isinstance(optimizer, _REWINDABLE)):
        raise ValueError(
            f"fastops.{_OP}: the first step of this {type(optimizer).__name__} cannot be undone;"
            " take one step before the capture"
        )


def _warm_up(run: Callable[[], Any], state: _State, device: torch.device) -> None:
    def check_listed(optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in state.optimizers:
            raise ValueError(f"fastops.{_OP}: the step uses a {type(optimizer).__name__} that is missing from state")

    state.save()
    rates = state.learning_rates()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), register_optimizer_step_pre_hook(check_listed):
            for _ in range(_WARM_UP_STEPS):
                run()
        if state.learning_rates() != rates:
            raise RuntimeError(
                f"fastops.{_OP}: the step changes the learning rate, and a replay would repeat that one value;"
                " step a scheduler between replays instead"
            )
    finally:
        state.rewind()


def _describe(leaf: Any) -> str:
    return f"a {leaf.dtype} tensor of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)


def _fits(leaf: Any, static: Any) -> bool:
    if isinstance(leaf, Tensor) and isinstance(static, Tensor):
        return leaf.shape == static.shape and leaf.dtype == static.dtype
    return type(leaf) is type(static) and leaf == static


class CapturedStep:
    """Call it as you would call the step. It returns copies of the step's tensors, without gradients."""

    def __init__(self, step: Callable[..., Any], batch: tuple[Any, ...], state: _State) -> None:
        leaves, self._structure = pytree.tree_flatten(batch)
        tensors = [*state.tensors, *[leaf for leaf in leaves if isinstance(leaf, Tensor)]]
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        if len(gpus) > 1:
            raise ValueError(complaint(_OP, "the set of devices", sorted(map(str, gpus)), "one GPU"))
        device = next(iter(gpus), torch.device("cpu"))
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.device != device:
                raise ValueError(complaint(_OP, "the device of a tensor in the batch", leaf.device, str(device)))
            if not isinstance(leaf, Tensor | int | float | str | None):
                accepted = "tensors and constants, in tuples, lists and plain dicts"
                raise TypeError(complaint(_OP, "an item of the batch", f"of type {type(leaf).__name__}", accepted))
        if torch.is_autocast_enabled(device.type):
            raise RuntimeError(
                f"fastops.{_OP}: autocast is on; enter it inside the step, which then makes its own casts"
            )

        self._inputs = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        static_batch = pytree.tree_unflatten(self._inputs, self._structure)
        self._state, self._device, self._fixed = state, device, state.fixed_by_graph(device)
        self._run = lambda: pytree.tree_map_only(Tensor, Tensor.detach, step(*static_batch))
        self._graph: torch.cuda.CUDAGraph | None = None
        gradients = state.gradients()
        try:
            if gpus:
                self._record()
            else:
                _warm_up(self._run, state, device)
        except BaseException:
            for tensor, gradient in gradients.items():
                tensor.grad = gradient
            raise

    def _record(self) -> None:
        with torch.cuda.device(self._device):
            stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    _warm_up(self._run, self._state, self._device)
            finally:
                torch.cuda.current_stream().wait_stream(stream)
            # The graph may add to these, so a later zero_grad must not free them.
            self._gradients = self._state.gradients()
            try:
                # Other threads, such as a DataLoader's that pins memory, may go on using CUDA.
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    self._outputs = self._run()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise RuntimeError(
                    f"fastops.{_OP}: the step ran, but could not be recorded. It must not wait for the GPU, as .item()"
                    " and printing a tensor do, and an optimizer from torch.optim needs capturable=True"
                ) from error

    def __call__(self, *batch: Any) -> Any:
        leaves, structure = pytree.tree_flatten(batch)
        if structure != self._structure:
            given, captured = (pytree.tree_unflatten(["*"] * s.num_leaves, s) for s in (structure, self._structure))
            raise TypeError(complaint(_OP, "the form of the batch", given, f"{captured}, as at the capture"))
        for index, (leaf, static) in enumerate(zip(leaves, self._inputs, strict=True)):
            if not _fits(leaf, static):
                accepted = f"{_describe(static)}, as at the capture. Pad or drop such a batch, or capture it separately"
                raise ValueError(complaint(_OP, f"input {index}", _describe(leaf), accepted))
        self._check_nothing_changed()
        with torch.no_grad():
            for leaf, static in zip(leaves, self._inputs, strict=True):
                if isinstance(static, Tensor):
                    static.copy_(leaf)
        if self._graph is None:
            self._outputs = self._run()
        else:
            self._graph.replay()
        return pytree.tree_map_only(Tensor, Tensor.clone, self._outputs)

    def _check_nothing_changed(self) -> None:
        for name, value in self._state.fixed_by_graph(self._device).items():
            if name in self._fixed and value != self._fixed[name]:
                advice = "give the learning rate as a tensor on the GPU" if name.startswith("'lr'") else "capture again"
                raise RuntimeError(f"fastops.{_OP}: {name} has changed, which a replay cannot follow; {advice}")


def capture(step: Callable[..., Any], *batch: Any, state: Stateful | Iterable[Stateful]) -> CapturedStep:
    """Records `step(*batch)` as a CUDA graph, and returns a function that replays it on batches of the same shapes.

    `state` lists the modules, optimizers, GradScalers and tensors that the step changes. They, and torch's random
    generators, are left as they were. Off CUDA, the function makes the same checks and calls the step.
    """
    if not callable(step):
        raise TypeError(complaint(_OP, "step", f"of type {type(step).__name__}", "a function"))
    return CapturedStep(step, batch, _State([state] if isinstance(state, Stateful) else state))
