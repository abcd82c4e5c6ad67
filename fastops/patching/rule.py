"""What patch does to one class of module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fastops.nn.fusable import has_hooks

FAMILIES = (
    *("linear", "embedding", "norm", "activation", "dropout", "conv", "pool", "loss"),
    *("attention", "rope", "mlp", "block", "custom"),
)

# In a patched instance, and in a derived class: the class that was there before.
STOCK = "_fastops_stock"

Forward = Callable[..., Any]
Obstacle = Callable[[Any], str | None]


@dataclass(frozen=True)
class Rule:
    families: tuple[str, ...]  # Its own, then those it builds on. Skipping any of them skips the rule.
    forward: Forward | None = None
    subclass: type[nn.Module] | None = None  # one that has this forward; by default it is derived
    keeps_class: bool = False
    concerns: Callable[[Any], bool] = lambda module: True  # False where there is nothing to replace or to report
    obstacle: Obstacle = lambda module: None  # the reason why an instance must be left
    enter: Callable[[Any, nn.Module], None] = lambda module, model: None  # any further change, and its undoing
    leave: Callable[[Any], None] = lambda module: None


def qualified_name(cls: type) -> str:
    """Names a class of an optional package without importing that."""
    return f"{cls.__module__}.{cls.__qualname__}"


def stock_class(module: nn.Module) -> Any:
    """For a rule's forward, which may hand a call back to the class that it stands in for."""
    return getattr(type(module), STOCK, type(module))


def only_runs(module: Any, forward: Forward) -> bool:
    """Whether a fused op may read the module's weights instead of calling it.

    It is asked on each call, since adapters and hooks come and go after patch.
    """
    return type(module).forward is forward and not has_hooks(module)


def unusual_weights(module: nn.Module, *, allow_dtensors: bool = True) -> str | None:
    """FSDP2's parameters are DTensors only between calls, so a module that it manages may have them."""
    for name, parameter in module.named_parameters(recurse=False):
        if hasattr(parameter, "device_mesh"):
            if not allow_dtensors:
                return f"its {name} is a DTensor that FSDP does not manage"
        elif type(parameter) not in (nn.Parameter, Tensor):
            return f"its {name} is a {type(parameter).__name__}, as in a quantised layer"
        if not parameter.is_floating_point() or parameter.element_size() < 2:
            return f"its {name} is {parameter.dtype}"
    return None
