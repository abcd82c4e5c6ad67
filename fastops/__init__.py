"""Hand-written CUDA kernels for training in PyTorch."""

from fastops import checkpoint, data, functional, models, monitor, nn, optim
from fastops.monitor import profile
from fastops.toolchain import BuildError

__all__ = ["BuildError", "checkpoint", "data", "functional", "models", "monitor", "nn", "optim", "profile"]
