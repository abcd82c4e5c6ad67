"""Tensors of more than 2^31 elements, where a 32-bit offset would wrap. The last rows tell."""

import pytest
import torch

from fastops import functional as F
from fastops import optim

ROWS, COLS = (1 << 21) + 128, 1024


def small(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 8


def attend(x):
    return F.flash_attention(*[x.view(-1, 128, 16, 64)] * 3, causal=True).view(x.shape)


def rotate(x):
    table = torch.linspace(0, 1, 16 * 32, device="cuda").view(16, 32)
    return F.rope(x.view(-1, 16, 16, 64), table, table).view(x.shape)


def labels(x):
    return torch.full(x.shape[:1], 7, device="cuda")


def render(x):
    return F.volume_render(x, x[..., None], x)[3]


def sparse_identity(x):
    offsets = torch.arange(len(x) + 1, device="cuda")
    return F.sparse_mm((offsets, offsets[:-1], x.new_ones(len(x))), x)


def row_wise_ops():
    weight = small(COLS, COLS)
    return {
        "gelu": F.gelu,
        "add": lambda x: F.add(x, weight[0]),
        "layer_norm": lambda x: F.layer_norm(x, (COLS,), weight[0]),
        "softmax": lambda x: F.softmax(x, -1),
        "long softmax": lambda x: F.log_softmax(x.view(-1, 128 * COLS), -1).view(x.shape),
        "swiglu": F.swiglu,
        "mul": lambda x: F.mul(x, weight[0]),
        "mean": lambda x: F.mean(x, 1),
        "amax": lambda x: F.amax(x.view(-1, 4, COLS // 4), 1),
        "transpose": lambda x: F.softmax(x.view(-1, 32, 32), 1).view(x.shape),
        "mse_loss": lambda x: F.mse_loss(x, weight[0].expand_as(x), reduction="none"),
        "nll_loss": lambda x: F.nll_loss(x, labels(x), reduction="none"),
        "batch_norm": lambda x: F.batch_norm(x, weight[0], weight[1].abs() + 1, activation="relu"),
        "planar batch_norm": lambda x: F.batch_norm(x.view(-1, 16, 64), weight[0, :16], weight[1, :16].abs() + 1),
        "max_pool2d": lambda x: F.max_pool2d(x.view(-1, 1, 32, 32), 3, 1, 1),
        "avg_pool2d": lambda x: F.avg_pool2d(x.view(-1, 8, 8, 16).movedim(3, 1), 3, 1, 1),
        "rope": rotate,
        "linear": lambda x: F.linear(x, weight),
        "narrow_mlp": lambda x: F.narrow_mlp(x.view(-1, 64), *[weight[:64, :64], None] * 2).view(x.shape),
        "volume_render": render,
        "sparse_mm": sparse_identity,
        "flash_attention": attend,
        "cross_entropy": lambda x: F.cross_entropy(x, labels(x), reduction="none"),
        "embedding": lambda x: F.embedding(torch.arange(len(x), device="cuda"), x),
    }


def test_over_two_billion_elements(gpu):
    """One test, so that parallel workers never hold several such tensors at once."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    x = torch.empty(ROWS, COLS, dtype=torch.bfloat16, device="cuda").normal_().requires_grad_()
    tail = x.detach()[-128:].clone().requires_grad_()
    for name, op in row_wise_ops().items():
        results = []
        for rows in (x, tail):
            y = op(rows)
            results.append([y.detach()[-128:].clone(), torch.autograd.grad(y, rows, y.detach())[0][-128:].clone()])
            del y
        torch.testing.assert_close(*results, rtol=0.02, atol=0.02, msg=name)
        assert results[0][1].any(), name

    kept = F.dropout(x.detach(), 0.5)[-128:]
    assert 0.45 < kept.eq(0).float().mean() < 0.55 and (kept.eq(0) | kept.eq(2 * tail)).all()
    del kept

    x.grad = torch.zeros_like(x)
    x.grad[-1, -1] = 4
    assert optim.clip_grad_norm_(x, 2.0) == 4 and x.grad[-1, -1] == 2
    before = x[-1, -1].item()
    optim.Adam([x], lr=1.0).step()
    assert x[-1, -1].item() == pytest.approx(before - 1, abs=0.05)
