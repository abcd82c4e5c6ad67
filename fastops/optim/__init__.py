"""Multi-tensor optimizers, with the arguments and the state of `torch.optim`."""

from fastops.optim.adam import Adam, AdamW
from fastops.optim.clip import clip_grad_norm_

__all__ = ["Adam", "AdamW", "clip_grad_norm_"]
