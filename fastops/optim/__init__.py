"""Multi-tensor optimizers, with the arguments and the state of `torch.optim`."""

from fastops.optim.clip import clip_grad_norm_
from fastops.optim.muon import Muon, MuonAdamW
from fastops.optim.optimizers import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Muon", "MuonAdamW", "RMSprop", "clip_grad_norm_"]
