"""From a family's name to its kernels, registered with torch."""

import contextlib
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from fastops.toolchain import cache
from fastops.toolchain.compiler import compile_libraries
from fastops.toolchain.errors import BuildError
from fastops.toolchain.recipe import Recipe

_expected: set[str] = set()
_loaded: set[str] = set()
_loading = threading.Lock()
# One queue at a time, so that threads share the bound on jobs.
_building = threading.Lock()


def expect(*families: str) -> None:
    """Names families that will be needed. The next `load` that has to build builds them too, which fills the cores."""
    _expected.update(families)


def build(family: str, architectures: Iterable[str] | None = None) -> Path:
    """Returns a family's library, compiling it unless it is cached. The default is for the visible GPUs."""
    return build_all([Recipe.for_architectures(family, architectures)])[0]


def build_all(recipes: Sequence[Recipe], also: Iterable[Recipe] = ()) -> list[Path]:
    """Returns the recipes' libraries, compiling the missing ones together, and with them those of `also`.

    A failure among `also` is not raised: it comes up again if that library is asked for.
    """
    libraries = [recipe.entry / cache.LIBRARY for recipe in recipes]
    if not all(map(cache.is_whole, libraries)):
        failures = _build_missing({*recipes, *also})
        for recipe in recipes:
            if recipe in failures:
                raise failures[recipe]
    return libraries


def _build_missing(recipes: Iterable[Recipe]) -> dict[Recipe, BuildError]:
    entries = {recipe.entry: recipe for recipe in recipes}
    with _building, contextlib.ExitStack() as claims:
        # Every process locks in the same order, so none can deadlock, and the first of several ranks builds for all.
        claimed = {entries[entry]: claims.enter_context(cache.claim(entry)) for entry in sorted(entries)}
        drafts = {recipe: draft for recipe, draft in claimed.items() if draft}
        return compile_libraries(drafts) if drafts else {}


def load(family: str) -> None:
    """Registers a family's CUDA kernels, building them first if need be."""
    if family in _loaded:
        return
    recipe = Recipe.for_architectures(family, None)
    (library,) = build_all([recipe], also=[Recipe(other, recipe.capabilities) for other in list(_expected)])
    with _loading:
        if family not in _loaded:
            try:
                torch.ops.load_library(str(library))
            except OSError as error:
                cause = error.__cause__ or error
                raise BuildError(f"{cause}\nDelete {library.parent} to have it built again.") from error
            _loaded.add(family)
