"""Checkpoints as .npz files: atomic, versioned and free of pickle."""

from fastops.checkpoint.archive import CheckpointError
from fastops.checkpoint.parts import load, save

__all__ = ["CheckpointError", "load", "save"]
