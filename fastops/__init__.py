"""Hand-written CUDA kernels for training in PyTorch."""

from fastops import checkpoint, data, functional, fusion, models, monitor, nn, optim, patching
from fastops.capture import capture
from fastops.fusion import fuse
from fastops.monitor import profile
from fastops.ops.core.inductor import declare_ops as _declare_ops
from fastops.patching import patch, unpatch
from fastops.toolchain import BuildError, include_dir

__all__ = [
    "BuildError",
    "capture",
    "checkpoint",
    "data",
    "functional",
    "fuse",
    "fusion",
    "include_dir",
    "models",
    "monitor",
    "nn",
    "optim",
    "patch",
    "patching",
    "profile",
    "unpatch",
]

_declare_ops()
