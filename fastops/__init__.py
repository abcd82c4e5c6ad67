"""Hand-written CUDA kernels for training in PyTorch."""

from fastops import functional, models, nn, optim
from fastops.toolchain import BuildError

__all__ = ["BuildError", "functional", "models", "nn", "optim"]
