"""nn.MultiheadAttention, patched and as our own module, against stock."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastops
from tests.patching.calls import (
    TORCH_ATTENTION,
    additive,
    assert_alike,
    assert_alike_under_autocast,
    causal,
    outcome,
    padding,
    randomised,
)
from tests.patching.comparison import falls_back, ops_called, patched_copy

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")

BATCH, HEADS, WIDTH, QUERIES = 3, 2, 16, 5


def make(device, dtype=torch.float64, **options):
    return randomised(nn.MultiheadAttention(WIDTH, HEADS, **options), device, dtype)


def inputs(attention, sharing):
    """`sharing` has a letter for the query, the key and the value, and the same for the same tensor."""
    like, tensors = next(attention.parameters()), {}
    for letter, width in zip(sharing, (WIDTH, attention.kdim, attention.vdim), strict=True):
        length = QUERIES if letter == sharing[0] or sharing[1] == sharing[0] else 7
        shape = (BATCH, length, width) if attention.batch_first else (length, BATCH, width)
        tensors.setdefault(letter, torch.randn(shape).to(like))
    return [tensors[letter] for letter in sharing]


def masks(kind, keys, device, dtype=torch.float64):
    padded, future = padding(BATCH, keys, device), causal(QUERIES, keys, device)
    scores = torch.randn(BATCH * HEADS, QUERIES, keys, dtype=dtype, device=device)
    return {
        "none": {},
        "padding": {"key_padding_mask": padded},
        "float padding": {"key_padding_mask": additive(padded, dtype) + scores[:BATCH, 0]},
        "boolean": {"attn_mask": future},
        "boolean for each head": {"attn_mask": future & (scores > 0)},
        "float": {"attn_mask": scores[0]},
        "float for each head": {"attn_mask": scores},
        "both boolean": {"attn_mask": future, "key_padding_mask": padded},
        "both float": {"attn_mask": scores, "key_padding_mask": additive(padded, dtype)},
        "float, and padding": {"attn_mask": scores[0], "key_padding_mask": padded},
        "boolean, and float padding": {"attn_mask": future, "key_padding_mask": scores[:BATCH, 0]},
        "causal": {"attn_mask": future, "is_causal": True},
        "a hint that padding voids": {"attn_mask": scores[0], "key_padding_mask": padded, "is_causal": True},
    }[kind]


MASKS = ["none", "padding", "float padding", "boolean", "boolean for each head", "float", "float for each head"]
MASKS += ["both boolean", "both float", "float, and padding", "boolean, and float padding", "causal"]
MASKS += ["a hint that padding voids"]
either_way = pytest.mark.parametrize("need_weights", [False, True], ids=["flash", "weights"])


@either_way
@pytest.mark.parametrize(("sharing", "batch_first"), [("xxx", True), ("xxx", False), ("xmm", True), ("qkv", False)])
@pytest.mark.parametrize("mask", MASKS)
def test_every_kind_of_mask(device, mask, sharing, batch_first, need_weights):
    stock = make(device, batch_first=batch_first)
    given = masks(mask, QUERIES if sharing == "xxx" else 7, device)
    ours, theirs = assert_alike(patched_copy(stock), stock, *inputs(stock, sharing), need_weights=need_weights, **given)
    assert ours["output 0"].stride() == theirs["output 0"].stride()


@pytest.mark.parametrize("call", [{}, {"need_weights": False}, {"average_attn_weights": False}], ids=str)
@pytest.mark.parametrize(
    ("options", "sharing"),
    [({"kdim": 6, "vdim": 10}, "qkv"), ({"kdim": 6, "vdim": 6}, "xmm"), ({"bias": False}, "xmm"), ({}, "xxv")],
    ids=str,
)
def test_options_through_both_doors(device, options, sharing, call):
    stock = make(device, **options)
    module = fastops.nn.MultiheadAttention(WIDTH, HEADS, **options).to(device, torch.float64)
    module.load_state_dict(stock.state_dict())
    given = inputs(stock, sharing)
    for model in (module, pickle.loads(pickle.dumps(patched_copy(stock, strict=True)))):
        assert_alike(model, stock, *given, **call)
        called = ops_called(functools.partial(model, *given, **call))
        assert not called & TORCH_ATTENTION and any(name.startswith("fastops::") for name in called)


@either_way
@pytest.mark.parametrize("batch_first", [False, True])
def test_without_a_batch(device, batch_first, need_weights):
    stock, x = make(device, batch_first=batch_first), torch.randn(QUERIES, WIDTH, dtype=torch.float64, device=device)
    given = {"attn_mask": torch.randn(HEADS, QUERIES, QUERIES).to(x), "key_padding_mask": padding(2, 5, device)[1]}
    assert_alike(patched_copy(stock), stock, x, x, x, need_weights=need_weights, **given)


@either_way
@pytest.mark.parametrize("mask", ["none", "padding", "both boolean", "float", "causal"])
def test_inference_runs_our_ops_and_keeps_the_fast_path_s_layout(device, mask, need_weights):
    stock = make(device, batch_first=True).eval()
    model, given, call = patched_copy(stock), inputs(stock, "xxx"), masks(mask, QUERIES, device)
    with torch.no_grad():
        ours, theirs = assert_alike(model, stock, *given, need_weights=need_weights, **call)
        assert not ops_called(lambda: model(*given, need_weights=need_weights, **call)) & TORCH_ATTENTION
    assert ours["output 0"].stride() == theirs["output 0"].stride()


def test_a_row_of_nothing_but_padding_gives_the_bias(device):
    stock, padded = make(device, batch_first=True), padding(BATCH, QUERIES, device)
    padded[1] = True
    ours, _ = assert_alike(patched_copy(stock), stock, *inputs(stock, "xxx"), padded, False)
    assert torch.equal(ours["output 0"][1], stock.out_proj.bias.expand(QUERIES, -1))


@either_way
@pytest.mark.parametrize(("sharing", "mask"), [("xxx", "padding"), ("xmm", "both float")])
def test_autocast(device, sharing, mask, need_weights):
    stock = make(device, torch.float32)
    given = masks(mask, QUERIES if sharing == "xxx" else 7, device, torch.float32)
    assert_alike_under_autocast(stock, *inputs(stock, sharing), need_weights=need_weights, **given)


@either_way
@pytest.mark.parametrize("sharing", ["xxx", "xmm"])
def test_dropout_falls_on_the_weights_in_training(device, sharing, need_weights):
    stock = make(device, dropout=1.0)
    model, given = patched_copy(stock), inputs(stock, sharing)
    assert torch.equal(model(*given, need_weights=need_weights)[0], stock.out_proj.bias.expand(QUERIES, BATCH, -1))
    assert_alike(model.eval(), stock.eval(), *given, need_weights=need_weights)


def test_the_weights_that_come_back_are_those_that_dropout_left(device):
    model = patched_copy(make(device, dropout=0.5))
    given = inputs(model, "xmm")
    dropped, whole = (model.train(mode)(*given, average_attn_weights=False)[1] for mode in (True, False))
    assert 0.3 < (dropped == 0).double().mean() < 0.7
    torch.testing.assert_close(dropped, 2 * whole * (dropped != 0))


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_extra_keys_stay_pytorch_s(device, option):
    stock = make(device, **{option: True})
    assert option in fastops.patch(copy.deepcopy(stock)).left[""]
    module = fastops.nn.MultiheadAttention(WIDTH, HEADS, **{option: True}).to(device, torch.float64)
    module.load_state_dict(stock.state_dict())
    assert_alike(module, stock, *inputs(stock, "xxx"), says=[option])


def test_a_head_too_large_for_the_kernels_is_left():
    assert "head size" in fastops.patch(nn.MultiheadAttention(1024, 1)).left[""]


@pytest.mark.parametrize(
    "call",
    [
        {"is_causal": True},
        {"attn_mask": torch.zeros(1, QUERIES)},
        {"attn_mask": torch.zeros(HEADS, QUERIES, QUERIES)},
        {"attn_mask": torch.zeros(QUERIES, QUERIES, dtype=torch.long)},
        {"key_padding_mask": torch.zeros(1, QUERIES, dtype=torch.bool)},
        {"key": torch.zeros(QUERIES, 1, WIDTH), "value": torch.zeros(QUERIES, 1, WIDTH)},
        {"query": torch.zeros(QUERIES, BATCH, 4)},
    ],
    ids=lambda call: next(iter(call)),
)
def test_a_wrong_call_gets_torch_s_error(call):
    stock = make("cpu", torch.float32)
    call = dict(zip(("query", "key", "value"), inputs(stock, "xxx"), strict=True)) | call
    errors = []
    for model in (stock, patched_copy(stock)):
        with pytest.raises((RuntimeError, AssertionError)) as caught:
            model(**call)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_out_proj_is_read_once_and_never_called(device):
    stock, seen = make(device), []
    parametrizations.spectral_norm(stock.out_proj)  # Each reading of its weight moves it.
    stock.out_proj.register_forward_hook(lambda *_: seen.append(1))
    assert_alike(patched_copy(stock), stock, *inputs(stock, "xxx"))
    assert not seen


def test_a_replaced_sdpa_is_used(monkeypatch):
    stock, sdpa = make("cpu"), nn.functional.scaled_dot_product_attention
    model, given = patched_copy(stock), inputs(stock, "xxx")
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda *args: 2 * sdpa(*args))
    assert_alike(model, stock, *given, need_weights=False, says=["has been replaced"])


def test_the_output_may_be_changed_in_place(device):
    stock = make(device, batch_first=True)
    given = inputs(stock, "xxx")
    models = [patched_copy(stock), stock]
    for model in models:
        model.register_forward_hook(lambda module, args, output: (output[0].relu_(), output[1]))
    assert_alike(*models, *given, need_weights=False)


@pytest.mark.slow
@either_way
def test_compiles_whole(device, need_weights):
    stock = make(device)
    model, given = patched_copy(stock), masks("both boolean", 7, device) | {"need_weights": need_weights}
    torch.compiler.reset()
    model.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    with falls_back():
        ours = outcome(model, *(tensors := inputs(stock, "xmm")), **given)
    torch.testing.assert_close(ours, outcome(stock, *tensors, **given))
