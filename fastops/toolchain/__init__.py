"""Builds the kernels on first use, and keeps the libraries in a cache."""

from fastops.toolchain.cache import cache_root
from fastops.toolchain.errors import BuildError
from fastops.toolchain.loader import build, load
from fastops.toolchain.sources import families, include_dir

__all__ = ["BuildError", "build", "cache_root", "families", "include_dir", "load"]
