"""Moves an existing model onto our kernels, in place. docs/patching.md is the guide."""

from fastops.patching.catalog import register
from fastops.patching.report import PatchError, Report
from fastops.patching.walk import patch, unpatch

__all__ = ["PatchError", "Report", "patch", "register", "unpatch"]
