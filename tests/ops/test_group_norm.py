"""What the case table does not ask of group norm."""

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("value", [0.1, 1234.567])
def test_a_constant_gives_the_bias(backend, value, layout):
    sides = (513, 1025) if backend.name == "cuda" else (33, 65)
    x = torch.full((1, 32, *sides), value, device=backend.device).contiguous(memory_format=layout)
    weight, bias = torch.randn(2, 32, device=backend.device)
    assert torch.equal(F.group_norm(x, 32, weight, bias, out_dtype=x.dtype), bias[:, None, None].expand_as(x))


def test_a_weight_of_zero_still_passes_the_group_s_gradient(backend):
    x = torch.randn(2, 4, 5, dtype=torch.float64, device=backend.device, requires_grad=True)
    weight, grad = x.new_tensor([0, 2, 0, 0]), torch.randn_like(x)
    ours, theirs = (torch.autograd.grad(f.group_norm(x, 2, weight), x, grad)[0] for f in (F, T))
    torch.testing.assert_close(ours, theirs)
    assert ours[:, 0].ne(0).all()


def test_strides_are_torch_s_unless_an_option_is_given(device):
    x = torch.randn(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert F.group_norm(x, 2).stride() == T.group_norm(x, 2).stride()
    assert (
        F.group_norm(x, 2, activation="silu").stride() == F.group_norm(x, 2, out_dtype=x.dtype).stride() == x.stride()
    )
