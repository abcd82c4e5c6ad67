"""Runs a user's step stock and patched, or compiled, on the user's own card. docs/patching.md is the guide."""

from fastops.comparison.measure import compare
from fastops.comparison.result import Comparison

__all__ = ["Comparison", "compare"]
