"""Masks and biases that heads or samples share, which Hopper's kernels read in tiles."""

from functools import partial

import pytest
import torch

from fastops import functional as F
from tests import emulator
from tests.cases.attention import attention_reference
from tests.ops.comparison import assert_matches_reference
from tests.ops.test_attention_sweep import seeded, survivors

BATCH, HEADS, QUERIES, KEYS = 2, 4, 135, 150


def qkv(size, device, dtype=torch.bfloat16, queries=QUERIES):
    shapes = [(BATCH, queries, HEADS, size), (BATCH, KEYS, 1, size), (BATCH, KEYS, 1, size)]
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def with_bias(function, view=lambda bias: bias, **options):
    return lambda q, k, v, bias: function(q, k, v, attn_mask=view(bias), **options)


def check(inputs, view=lambda bias: bias, **options):
    functions = [with_bias(function, view, **options) for function in (F.flash_attention, attention_reference)]
    assert_matches_reference(*functions, inputs)


def test_only_a_shared_bias_is_copied(kernels):
    if kernels.name != "emulator":
        pytest.skip("only the emulator counts launches")
    inputs, launches = qkv(16, "cpu"), []
    for shape in ((QUERIES, KEYS), (BATCH, HEADS, QUERIES, KEYS)):
        before = emulator.launches()
        F.flash_attention(*inputs, attn_mask=torch.zeros(shape))
        launches.append(emulator.launches() - before)
    assert launches == [3, 1]


@pytest.mark.parametrize(("size", "dtype"), [(40, torch.bfloat16), (128, torch.float32)], ids=str)
@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (BATCH, 1, 1, KEYS), (HEADS, 1, KEYS)], ids=str)
def test_a_learned_bias(kernels, shape, size, dtype):
    check([*qkv(size, kernels.device), torch.randn(shape, device=kernels.device, dtype=dtype, requires_grad=True)])


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "window": 37}, {"deterministic": True}, {"softcap": 3.0}, {"return_lse": True}],
    ids=str,
)
def test_a_learned_bias_beside_other_options(kernels, options):
    bias = torch.randn(KEYS, QUERIES, device=kernels.device, dtype=torch.float16, requires_grad=True)
    check([*qkv(16, kernels.device, torch.float16), bias], torch.t, **options)


def test_an_expanded_bias_gets_a_whole_gradient(kernels):
    bias = torch.randn(QUERIES, KEYS, device=kernels.device, requires_grad=True)
    check([*qkv(16, kernels.device), bias], lambda bias: bias.expand(BATCH, HEADS, -1, -1))


def test_tiles_that_see_no_key(kernels):
    """The first queries come before every key."""
    bias = torch.randn(KEYS, device=kernels.device, requires_grad=True)
    check([*qkv(16, kernels.device, queries=300), bias], causal=True)


@pytest.mark.parametrize("size", [64, 128])
def test_a_padding_mask_with_dropout(kernels, size):
    inputs, kept = qkv(size, kernels.device), torch.arange(KEYS, device=kernels.device) < 111
    mask = kept[:QUERIES, None] & kept
    survival = survivors(0, *inputs[:2], 0.25, {}).double() / 0.75
    ours, reference = partial(seeded, 0, dropout_p=0.25), partial(attention_reference, survival=survival)
    assert_matches_reference(partial(ours, attn_mask=mask), partial(reference, attn_mask=mask), inputs)


def test_queries_that_the_lowest_float_masks_wholly(kernels):
    bias = torch.zeros(QUERIES, KEYS, dtype=torch.bfloat16, device=kernels.device)
    bias[:3], bias[:, :3] = torch.finfo(bias.dtype).min, torch.finfo(bias.dtype).min
    check([*qkv(16, kernels.device), bias])
