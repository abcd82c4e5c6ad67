"""Models built from fastops' ops alone."""

from fastops.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
