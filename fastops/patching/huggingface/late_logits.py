"""What a model returns for logits that its loss did not need: a tensor that is computed when it is first read."""

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.registry import autograd_node
from fastops.ops.core.torch_internals import aten, no_torch_function, pytree, tensor_without_storage, version_of
from fastops.patching.huggingface.logits import Logits

_WAYS_OUT = 'To have them, call the model with return_logits=True, or patch it with skip=["loss"]'
# Up to here, the product takes less time than a copy of the weight.
_FEW_TOKENS = 512


class LogitsWereSkipped(AttributeError):
    """An AttributeError, so that a library which asks `hasattr(output, "dtype")` just moves on."""


class SkippedLogits:
    """Stands where the logits would be if they cannot be computed later, and explains itself when used."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise LogitsWereSkipped(f"fastops.patch: this step computed its loss without the logits. {_WAYS_OUT}")

    __getattr__ = __getitem__ = __len__ = __array__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls()._refuse()

    def __repr__(self) -> str:
        return "<logits skipped by fastops.patch>"


class _Source:
    """The operands. It is gone as soon as no logits wait for it, and then costs nothing more."""

    def __init__(self, logits: Logits) -> None:
        hidden, weight, bias = [x if x is None else x.detach() for x in (logits.hidden, logits.weight, logits.bias)]
        self.logits, self.is_kept = logits.changed(hidden=hidden, weight=weight, bias=bias), False
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        operands = (self.logits.hidden, self.logits.weight, self.logits.bias)
        return [version_of(x) for x in operands if x is not None and not x.is_inference()]

    def keep(self) -> None:
        """The weight is about to be trained."""
        logits = self.logits
        if self.is_kept or self.versions != self._versions():
            return
        if logits.hidden.shape[:-1].numel() <= min(_FEW_TOKENS, logits.hidden.shape[-1]):
            self.compute(logits)
        else:
            self.logits = logits.changed(
                weight=logits.weight.clone(), bias=logits.bias if logits.bias is None else logits.bias.clone()
            )
        self.is_kept = True

    def compute(self, logits: Logits) -> Tensor:
        if not self.is_kept and (self.versions != self._versions() or not logits.weight.untyped_storage().size()):
            raise RuntimeError(f"fastops.patch: the output layer has changed before its logits were read. {_WAYS_OUT}")
        with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
            return logits.tensor()

    def fresh_value(self) -> Tensor:
        kept = self.logits.value
        return self.compute(self.logits.changed()) if kept is None else kept.clone()


class _Storage:
    """What a tensor and its aliases share."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        self.source, self.dtype, self._value = source, dtype, None

    def value(self) -> Any:
        if self.source is not None:
            self._value, self.source = self.source.fresh_value().to(self.dtype), None
        return self._value


class LateLogits(Tensor):
    """accelerate's cast and DDP's copy leave it as it is."""

    __torch_function__ = no_torch_function
    late: _Storage

    def __new__(cls, storage: _Storage, like: Any) -> "LateLogits":
        logits = tensor_without_storage(cls, like.shape, dtype=storage.dtype, device=like.device)
        logits.late = storage
        return logits

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode leaves that to us.
            return result
        if op in (aten.detach.default, aten.alias.default):
            return cls(first.late, first)
        is_copy = op in (aten.clone.default, aten._to_copy.default) and first.late.source is not None
        if is_copy and kwargs.get("device") in (None, first.device) and kwargs.get("dtype") in (None, torch.float32):
            return cls(_Storage(first.late.source, kwargs.get("dtype") or first.dtype), first)
        values, options = pytree.tree_map_only(cls, lambda logits: logits.late.value(), (args, kwargs))
        result = op(*values, **options)
        return first if result is values[0] else result

    def _plain(self) -> Tensor:
        return self.late.value().detach().requires_grad_(self.requires_grad and torch.is_grad_enabled())

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.late.value())


def _on_plain_tensor(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._plain(), name)(*args, **kwargs)


# These reach for the memory without an operator.
for _name in (
    "numpy",
    "tolist",
    "data_ptr",
    "untyped_storage",
    "__array__",
    "__dlpack__",
    "__reduce_ex__",
    "__deepcopy__",
):
    setattr(LateLogits, _name, _on_plain_tensor(_name))


def _forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: MaybeTensor, storage: _Storage) -> Tensor:
    logits = storage.source.logits
    ctx.notes = logits.dtype, logits.scale, logits.cap
    ctx.save_for_backward(hidden, weight, bias)
    ctx.set_materialize_grads(False)
    return LateLogits(storage, logits)


def _backward(ctx: Any, grad: MaybeTensor) -> tuple[MaybeTensor, ...]:
    if grad is None:
        return (None,) * 4
    needs, create_graph = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, or else an input that was computed from a tied weight would add its share to that weight's gradient.
        operands: Any = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        wanted = [x for x, needed in zip(operands, needs, strict=False) if needed]
        grads = iter(
            torch.autograd.grad(Logits(*operands, *ctx.notes).tensor(), wanted, grad, create_graph=create_graph)
        )
    return tuple([next(grads) if needed else None for needed in needs])


_late = autograd_node("late_logits", _forward, _backward)
_waiting: weakref.WeakSet[_Source] = weakref.WeakSet()


def _keep_all(*_: Any) -> None:
    for source in list(_waiting):
        source.keep()
    _waiting.clear()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_keep_all)


def late_logits(logits: Logits, loss: Any) -> Tensor:
    """They stay those of today's weight: logits that are still unread when it is trained get a copy."""
    source = _Source(logits)
    if logits.weight.requires_grad or (logits.bias is not None and logits.bias.requires_grad):
        _waiting.add(source)
        # The input's gradient comes once the loss has freed its workspace.
        watched = [x for x in (logits.hidden, loss) if isinstance(x, Tensor) and x.requires_grad]
        watched[0].register_hook(_keep_all) if watched else _watch_optimizers()
    return _late(logits.hidden, logits.weight, logits.bias, _Storage(source, logits.dtype))
