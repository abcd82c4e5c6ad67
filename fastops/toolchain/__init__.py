"""Builds the kernels on first use, and keeps the libraries in a cache."""

from fastops.toolchain.cache import cache_root
from fastops.toolchain.errors import BuildError
from fastops.toolchain.loader import build, build_all, expect, load
from fastops.toolchain.recipe import Recipe
from fastops.toolchain.sources import families, include_dir

__all__ = ["BuildError", "Recipe", "build", "build_all", "cache_root", "expect", "families", "include_dir", "load"]
