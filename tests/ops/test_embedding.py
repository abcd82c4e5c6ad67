"""The gradient of an embedding whose ids repeat, where long stretches are summed by a kernel of their own."""

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F

IDS = {
    "one row": lambda: torch.full((2200,), 3),
    "as skewed as text": lambda: (torch.rand(2301) * 6).exp().long(),
    "every length at every place": lambda: torch.arange(400).repeat_interleave(torch.arange(400) % 19)[:3000],
    "around a chunk": lambda: torch.arange(14).repeat_interleave(
        torch.tensor([121, 14, 121, 8, 120, 7, 250, 1] + [129] * 6)
    ),
}


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", IDS)
def test_each_token_counts_once(kernels, name, dtype, options):
    """Small integers add up exactly."""
    ids = IDS[name]()
    ids = ids[torch.randperm(len(ids))] if len(ids) < 2048 else ids
    table, grad = torch.zeros(410, 131, dtype=torch.float64), torch.randint(-2, 3, (len(ids), 131)).double()
    (exact,) = torch.autograd.grad(T.embedding(ids, table.requires_grad_(), **options), table, grad)
    table, grad = (each.detach().to(kernels.device, dtype) for each in (table, grad))
    (ours,) = torch.autograd.grad(F.embedding(ids.to(kernels.device), table.requires_grad_(), **options), table, grad)
    step = torch.finfo(dtype).eps * ("scale_grad_by_freq" in options)
    torch.testing.assert_close(ours.cpu(), exact.to(dtype), rtol=step, atol=step * 1e-6)
