"""What patch does to one class of module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

FAMILIES = (
    *("linear", "embedding", "norm", "activation", "dropout", "conv", "pool", "loss"),
    *("attention", "rope", "mlp", "experts", "block", "custom"),
)
# In later versions of transformers, a layer checkpoints itself in a decorator of its forward.
CHECKPOINTING = "transformers.modeling_layers.forward_with_checkpointing"

Forward = Callable[..., Any]
Obstacle = Callable[[Any], str | None]


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _call(stock: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return stock(module, *args, **kwargs)


@dataclass(frozen=True, eq=False)
class Rule:
    """A forward, and its conditions. gate.py applies those, on each call. Each gives a reason, or None.

    Attributes:
        families: its own, then those it builds on. Skipping any of them skips the rule.
        kind: the class of ours that the module then counts as, for a fused op. By default that is `forward`.
        decorators: those of the stock forward that stay around ours, as patterns for `proof.name_of`.
        keywords: those that it knows, beside the stock forward's; None if it passes any on, as that does.
        is_pure: it changes nothing before its ops have checked their arguments, so a refused call can go to PyTorch.
        is_read: it finds out itself what the stock forward computes, and needs no fingerprint.
        known_as: the name of its fingerprints, if they serve every class with that code.
        wrappers: other libraries' wrappers of a module's forward, inside which ours may go; as for `decorators`.
        kernels: the families that it runs, if they are not the usual ones of its own family of rules.
        concerns: False for a module with nothing to replace or to report.
        is_reported: False if its forward only vouches for what the stock one computes.
        obstacle: what is wrong with a module's options.
        first_obstacle: what makes patch leave a module, and is asked only then.
        parts: what is wrong with its layers for the moment.
        inputs: what is wrong with a call.
        hand_back: calls the stock forward, which is its first argument.
        enter, leave: any further change to the module or the model, and its undoing.
    """

    families: tuple[str, ...]
    forward: Forward
    kind: type[nn.Module] | None = None
    decorators: tuple[str, ...] = ()
    keywords: frozenset[str] | None = frozenset()
    is_pure: bool = False
    is_reported: bool = True
    is_read: bool = False
    known_as: str | None = None
    wrappers: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    concerns: Callable[[Any], bool] = lambda module: True
    obstacle: Obstacle = _nothing
    first_obstacle: Obstacle = _nothing
    parts: Obstacle = _nothing
    inputs: Callable[..., str | None] = _nothing
    hand_back: Forward = _call
    enter: Callable[[Any, nn.Module], None] = _nothing
    leave: Callable[[Any, nn.Module], None] = _nothing

    @property
    def is_custom(self) -> bool:
        return self.families == ("custom",)


def qualified_name(cls: type) -> str:
    """Names a class of an optional package without importing that."""
    return f"{cls.__module__}.{cls.__qualname__}"
