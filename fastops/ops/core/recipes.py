"""How a linear layer says that it runs in FP8: its parameters come in a pair whose type names the recipe.

The pairs have the fields of `Parameters`, so whatever checks or differentiates parameters need not tell them apart.
"""

from typing import Any, NamedTuple

from fastops.ops.core.checks import complaint
from fastops.ops.core.dtypes import MaybeTensor


class Tensorwise(NamedTuple):
    weight: MaybeTensor
    bias: MaybeTensor = None


class Rowwise(NamedTuple):
    weight: MaybeTensor
    bias: MaybeTensor = None


RECIPES: dict[str, Any] = {"tensorwise": Tensorwise, "rowwise": Rowwise}
DEFAULT_RECIPE = "tensorwise"
_NAMES: dict[type, str] = {pair: name for name, pair in RECIPES.items()}


def checked_recipe(op: str, float8: Any, argument: str = "float8") -> str | None:
    """From what a user may write."""
    if float8 is None or isinstance(float8, bool):
        return DEFAULT_RECIPE if float8 else None
    if not isinstance(float8, str) or float8 not in RECIPES:
        raise ValueError(complaint(op, argument, repr(float8), "True, False, 'tensorwise' or 'rowwise'"))
    return float8


def recipe_of(layer: Any) -> str | None:
    """For a pair, for one with an adapter, or for None."""
    return _NAMES.get(type(layer)) if layer is None or len(layer) == 2 else layer.float8


def in_recipe(layer: Any, recipe: str | None) -> Any:
    """For a pair."""
    return RECIPES[recipe](layer[0], layer[1]) if recipe and layer else layer
