"""Hand-written CUDA kernels for training in PyTorch."""

from fastops import data, functional, models, nn, optim
from fastops.toolchain import BuildError

__all__ = ["BuildError", "data", "functional", "models", "nn", "optim"]
