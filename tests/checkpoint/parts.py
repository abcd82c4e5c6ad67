"""A small run, with all that a checkpoint finds hard."""

import random

import numpy as np
import torch
from torch.optim import lr_scheduler

import fastops


def make_parts(device="cpu", seed=0, tied=True):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(fastops.nn.Linear(4, 4), fastops.nn.BatchNorm1d(4), fastops.nn.Linear(4, 4))
    if tied:
        model[2].weight = model[0].weight
    model.to(device, torch.bfloat16)
    optimizer = fastops.optim.AdamW(model.parameters(), lr=0.01, master_weights=True)
    return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.MultiStepLR(optimizer, [2, 5])}


def train(steps, model, optimizer, scheduler):
    for _ in range(steps):
        x = torch.randn(8, 4, device=model[0].weight.device, dtype=torch.bfloat16) * random.random() + np.random.rand()
        fastops.functional.mse_loss(model(fastops.functional.dropout(x)), x).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def state_of(parts):
    """Comparable, bit for bit, across devices."""

    def plain(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.detach().cpu().reshape(-1).view(torch.uint8).tolist()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value

    return {name: plain(part.state_dict()) for name, part in parts.items()}
