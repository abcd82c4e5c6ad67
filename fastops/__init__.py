"""Hand-written CUDA kernels for training in PyTorch."""

from fastops import backend, checkpoint, comparison, data, functional, fusion, models, monitor, nn, optim, patching
from fastops.capture import capture
from fastops.comparison import compare
from fastops.fusion import fuse
from fastops.monitor import profile
from fastops.nn.fallback import FallbackWarning
from fastops.ops import aliases as _aliases  # noqa: F401  (defines ops)
from fastops.patching import patch, unpatch
from fastops.toolchain import BuildError, include_dir

__version__ = "0.2.0"

__all__ = [
    "BuildError",
    "FallbackWarning",
    "__version__",
    "backend",
    "capture",
    "checkpoint",
    "compare",
    "comparison",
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
