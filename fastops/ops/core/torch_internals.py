"""Every private name of torch that fastops uses. tests/ops/test_torch_internals.py says which has gone missing.

Other files read only the tables of `nn.Module`, such as `_parameters`, which every pickled model depends on too.
"""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, truediv
from typing import Any, TypeVar

import torch
from torch import _prims_common
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _pytree

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

# What export and FakeTensorMode put in a tensor's place.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)

pytree = _pytree
aten: Any = torch.ops.aten
no_torch_function: Any = _C._disabled_torch_function_impl
tensor_without_storage: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
is_non_overlapping_and_dense: Callable[[torch.Tensor], bool] = (
    vars(_prims_common).get("is_non_overlapping_and_dense_or_false")
    or vars(_prims_common)["is_non_overlapping_and_dense"]  # its name in torch 2.10
)
when_cuda_starts: Callable[[Callable[[], None]], None] = torch.cuda._lazy_call
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
any_requires_grad: Callable[..., bool] = _C._any_requires_grad
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowAutograd
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled  # Asking by device takes five times as long.
without_torch_function: Callable[[], Any] = _C.DisableTorchFunctionSubclass
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
is_under_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled  # A process can have only one profiler.
adaptive_avg_pool2d_backward: Callable[..., torch.Tensor] = torch.ops.aten._adaptive_avg_pool2d_backward
scaled_mm: Callable[..., torch.Tensor] = torch._scaled_mm
is_jit_tracing: Callable[[], bool] = _C._is_tracing
# In a backward pass: whether it retains the graph, and whether it accumulates into every leaf, as `backward()` does.
retains_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
reaches_every_leaf: Callable[[], bool] = torch.autograd._is_checkpoint_valid
_top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks


def not_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def boxed_call(op: Any) -> Callable[..., Any]:
    """The op, without the search of each argument for `__torch_function__`."""
    return partial(_C._dispatch_call_boxed, op._handle)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The public `apply` only adds what torch.func needs, at the cost of a pass over the arguments."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_autocast_rule(op: str, device: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op, f"Autocast{device.upper()}")


@not_traced  # Dynamo guards on this setting itself.
def allows_tf32() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision`, in a fifth of the time."""
    return _C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


@not_traced
def allows_tf32_in_convolution() -> bool:
    """`torch.backends.cudnn.conv.fp32_precision`. Without cuDNN, torch convolves by matrix products."""
    return _C._get_fp32_precision_getter("cuda", "conv" if _C._get_cudnn_enabled() else "matmul") == "tf32"


def raw_stream(device: int) -> int:
    return _C._cuda_getCurrentRawStream(device)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def schemas_of(target: Any) -> list[Any]:
    """Those of a library op, of which a graph may name one overload or all."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, overload)._schema for overload in target.overloads()]
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


@contextmanager
def tracing_context() -> Iterator[None]:
    """As Dynamo runs fake tensors: with symbolic sizes, and unseen by the hooks of a checkpoint around the graph."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    with enable_python_dispatcher(), _disable_saved_tensors_hooks_during_tracing():
        yield


def checkpoint_policy(region: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` that a checkpointed region was traced with, as a keyword."""
    return {"context_fn": region.meta[key]} if (key := "_checkpoint_context_fn") in region.meta else {}


def interpret_size(expression: Any, symbols: dict[Any, Any]) -> Any:
    """Computes a symbolic size by Python's operators, from FX proxies for its symbols."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    def to_int(rounding: Any) -> Any:
        return staticmethod(lambda x, _: x.tracer.create_proxy("call_function", rounding, (x,), {}))

    class Analysis(PythonReferenceAnalysis):
        """torch's own cannot round a proxy, as the sizes of `interpolate` need."""

        trunc_to_int, floor_to_int, ceil_to_int, round_to_int = map(to_int, (math.trunc, math.floor, math.ceil, round))
        int_truediv: Any = staticmethod(truediv)

    return sympy_interp(Analysis, symbols, expression)


def inductor() -> Any:
    """Importing it takes seconds."""
    importlib.import_module("torch._inductor.config")
    return sys.modules["torch._inductor"]


def compiled_module(wrapper: Any) -> torch.nn.Module | None:
    """The module that torch.compile was given, if this is what it returned."""
    return getattr(wrapper, "_orig_mod", None) if isinstance(wrapper, torch.nn.Module) else None


def base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """By either version."""
    return getattr(module, "_is_fsdp_managed_module", False)


def has_gradient_hooks(x: torch.Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def reshaped_result(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """For a tensor that nothing else refers to. Unlike a view, it may be changed in place after a Function gave it."""
    return torch.ops.aten._unsafe_view(x, shape)


def declare_to_inductor(op: Any) -> None:
    """Says that Inductor is to call the op as it is, if Inductor has been imported."""
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering and op not in lowering.lowerings:
        tag = lowering.get_layout_constraint_tag(op, with_default=True)
        lowering.make_fallback(op, layout_constraint=lowering.tag_to_layout_constraint(tag))


@not_traced
def has_global_hooks() -> bool:
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks)


def global_hooks_on_inputs() -> list[Any]:
    with_kwargs = [
        hook for key, hook in _module._global_forward_hooks.items() if key in _module._global_forward_hooks_with_kwargs
    ]
    return [*_module._global_forward_pre_hooks.values(), *with_kwargs]


def is_transformed() -> bool:
    """Under torch.func or forward-mode differentiation."""
    return forward_ad._current_level >= 0 or is_under_torch_func()


def has_saved_tensors_hooks() -> bool:
    return _top_saved_tensors_hooks(False) is not None


@not_traced  # Dynamo 2.11 takes any compilation for an export.
def is_exporting_to_onnx() -> bool:
    return torch.compiler.is_exporting() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def batch_norm_keeps_strides(x: torch.Tensor, weight: Any, bias: Any) -> bool:
    """Whether torch would run its own CUDA kernel. cuDNN needs both parameters; the statistics hardly matter."""
    if not (isinstance(weight, torch.Tensor) and isinstance(bias, torch.Tensor)):
        return True
    backend = _C._select_batch_norm_backend(x, weight, bias, weight, weight, True, 1e-5)
    return backend == _C._BatchNormBackend.Native


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack() if _C._len_torch_function_stack() else []


def checkpointed_region() -> tuple[Any, bool] | None:
    """Inside non-reentrant checkpointing: what stands for the region, and whether this is its recomputation."""
    hooks = _top_saved_tensors_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    return (cells["target_frame_ref"].cell_contents(), True) if "target_frame_ref" in cells else None
