"""Turns an elementwise Python function into one CUDA kernel, at run time."""

from fastops.fusion.function import FusedFunction, fuse

__all__ = ["FusedFunction", "fuse"]
