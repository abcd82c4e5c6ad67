"""From a family's name to its kernels, registered with torch."""

import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from fastops.toolchain import cache
from fastops.toolchain.compiler import compile_library
from fastops.toolchain.errors import BuildError
from fastops.toolchain.recipe import Recipe

_loaded: set[str] = set()
_loading = threading.Lock()


def build(family: str, architectures: Iterable[str] | None = None) -> Path:
    """Returns a family's library, compiling it unless it is cached. The default is for the visible GPUs."""
    recipe = Recipe.for_architectures(family, architectures)

    def make(scratch: Path, log: Path) -> Path:
        targets = ", ".join("sm_" + target for target in recipe.targets)
        print(f"fastops: building the {family} kernels for {targets} (once) ...", file=sys.stderr, flush=True)
        start = time.monotonic()
        library = compile_library(recipe, scratch, log)
        print(f"fastops: built {family} in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        return library

    return cache.get_or_make(recipe.entry, make)


def load(family: str) -> None:
    """Registers a family's CUDA kernels, building them first if need be."""
    if family in _loaded:
        return
    library = build(family)
    with _loading:
        if family not in _loaded:
            try:
                torch.ops.load_library(str(library))
            except OSError as error:
                cause = error.__cause__ or error
                raise BuildError(f"{cause}\nDelete {library.parent} to have it built again.") from error
            _loaded.add(family)
