"""Hand-written CUDA kernels for training in PyTorch."""

from fastops import data, functional, models, nn, optim, patching
from fastops.capture import capture
from fastops.patching import patch, unpatch
from fastops.toolchain import BuildError

__all__ = ["BuildError", "capture", "data", "functional", "models", "nn", "optim", "patch", "patching", "unpatch"]
