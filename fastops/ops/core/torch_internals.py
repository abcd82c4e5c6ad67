"""Private names of torch that differ between its versions, or on which patch relies."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _prims_common
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

_F = TypeVar("_F", bound=Callable[..., Any])

# What export and FakeTensorMode put in a tensor's place.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)

is_non_overlapping_and_dense: Callable[[torch.Tensor], bool] = (
    vars(_prims_common).get("is_non_overlapping_and_dense_or_false")
    or vars(_prims_common)["is_non_overlapping_and_dense"]  # its name in torch 2.10
)
when_cuda_starts: Callable[[Callable[[], None]], None] = torch.cuda._lazy_call
_top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def not_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@not_traced
def has_global_hooks() -> bool:
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks)


def global_hooks_on_inputs() -> list[Any]:
    with_kwargs = [
        hook for key, hook in _module._global_forward_hooks.items() if key in _module._global_forward_hooks_with_kwargs
    ]
    return [*_module._global_forward_pre_hooks.values(), *with_kwargs]


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_exporting_to_onnx() -> bool:
    return torch.compiler.is_exporting() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def batch_norm_keeps_strides(x: torch.Tensor, weight: Any, bias: Any) -> bool:
    """Whether torch would run its own CUDA kernel. cuDNN needs both parameters; the statistics hardly matter."""
    if not (isinstance(weight, torch.Tensor) and isinstance(bias, torch.Tensor)):
        return True
    backend = torch._C._select_batch_norm_backend(x, weight, bias, weight, weight, True, 1e-5)  # type: ignore[attr-defined]
    return backend == torch._C._BatchNormBackend.Native  # type: ignore[attr-defined]


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else []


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
