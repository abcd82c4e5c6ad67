"""What attention's masks and operands become."""

import math

import pytest
import torch
import torch.nn.functional as T

import fastops
from fastops.backend.rewrites import attention as rewrite
from fastops.backend.rewrites.attention import attention
from fastops.backend.rewrites.qkv import packed_attention
from fastops.backend.rewrites.stacked import stacked
from tests.backend.running import calls_of, check, compiled, normal, reasons, rewrites
from tests.patching.comparison import assert_same, results_of
from tests.patching.language_models import padded_batch, plain_batch, tiny_model

pytestmark = pytest.mark.cpu


def distance(queries, keys):
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def ones(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool)


def added(keep, fill=-math.inf):
    return torch.zeros(keep.shape, dtype=torch.float64).masked_fill(~keep, fill)


# Each with the keys that it shows before and after a query, whether it needs a key mask, and whether it stays dense.
MASKS = {
    "tril": (lambda q, k, padding: ones(q, k).tril(k - q), (None, 0, False, False)),
    "not triu": (lambda q, k, padding: ~ones(q, k).triu(k - q + 1), (None, 0, False, False)),
    "floats": (lambda q, k, padding: torch.ones(q, k).tril(k - q) != 0, (None, 0, False, False)),
    "full": (lambda q, k, padding: torch.full((q, k), -math.inf).triu(k - q + 1).double(), (None, 0, False, False)),
    "window": (lambda q, k, padding: (distance(q, k) >= 0) & (distance(q, k) < 3), (2, 0, False, False)),
    "not far": (lambda q, k, padding: ~((distance(q, k) < -1) | (distance(q, k) > 2)), (2, 1, False, False)),
    "both sides": (lambda q, k, padding: distance(q, k).abs() <= 2, (2, 2, False, False)),
    "nothing": (lambda q, k, padding: torch.zeros(q, k, dtype=torch.float64), (None, None, False, False)),
    "padding": (lambda q, k, padding: padding[:, None, None].expand(-1, 1, q, k), (None, None, True, False)),
    "both": (lambda q, k, padding: added(padding[:, None, None] & (distance(q, k) >= 0)), (None, 0, True, False)),
    "finite": (lambda q, k, padding: added(padding[:, None, None] & ones(q, k), -1e30), (None, None, False, True)),
    "mild": (lambda q, k, padding: added(distance(q, k) >= 0, -10.0), (None, None, False, True)),
    "strict": (lambda q, k, padding: distance(q, k) > 0, (None, None, False, True)),
    "strided": (lambda q, k, padding: (distance(q, k) % 2 == 0) & (distance(q, k) >= 0), (None, 0, False, True)),
    "slopes": (lambda q, k, padding: added(distance(q, k) >= 0) - distance(q, k), (None, 0, False, True)),
}


def options_of(settings):
    before, after, key_mask, dense = settings[:4]
    return before, after, key_mask is not None, dense is not None


@pytest.mark.parametrize(("queries", "dynamic"), [(7, False), (4, False), (7, True)])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_becomes_options(name, queries, dynamic):
    def run(q, k, v, padding):
        return T.scaled_dot_product_attention(q, k, v, MASKS[name][0](q.shape[2], k.shape[2], padding))

    padding = torch.tensor([[True] * 5 + [False] * 2, [False, True, False] + [True] * 4])
    inputs = normal(2, 3, queries, 8), normal(2, 3, 7, 8), normal(2, 3, 7, 8), padding
    ((*_, settings),) = calls_of(attention, run, *inputs, dynamic=dynamic)
    assert options_of(settings) == MASKS[name][1]


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)  # The `kernels` package has one.
def test_transformers_masks_and_tables_are_seen_through(implementation, is_checkpointed):
    def backend(module, inputs):
        run = fastops.backend.compile_graph(module, inputs, options={"inductor": False, "skip": "pre_norm"})
        calls.extend(node for each in module.modules() for node in each.graph.nodes)
        return run

    model, calls = tiny_model("qwen2", use_cache=False), []
    model.set_attn_implementation(implementation)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = padded_batch("cpu") if implementation == "sdpa" else plain_batch("cpu")
    expected = results_of(model, lambda model: model(**batch).loss)
    torch.compiler.reset()
    assert_same(results_of(model, torch.compile(lambda model: model(**batch).loss, backend=backend)), expected)
    found = [options_of(node.args[2]) for node in calls if node.target is packed_attention]
    assert found == [(4, 0, implementation == "sdpa", False), (None, 0, implementation == "sdpa", False)]
    assert [len(node.args[2]) for node in calls if node.target is stacked] == [5, 5], "RoPE is not in the epilogue"


@pytest.mark.parametrize(
    "repeat", [lambda x: x.repeat_interleave(3, 2), lambda x: x[:, :, :, None].expand(2, 5, 2, 3, 8).flatten(2, 3)]
)
def test_repeated_keys_are_undone(repeat):
    def run(q, k, v):
        return T.scaled_dot_product_attention(q, repeat(k).transpose(1, 2), repeat(v).transpose(1, 2))

    ((_, k, v, _),) = calls_of(attention, run, normal(2, 6, 5, 8), normal(2, 5, 2, 8), normal(2, 5, 2, 8))
    assert k.meta["example_value"].shape == v.meta["example_value"].shape == (2, 5, 2, 8)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (6, 8), (6, 4)],
        [(3, 5, 8), (3, 6, 8), (1, 6, 8)],
        [(2, 3, 5, 8), (2, 1, 6, 8), (2, 1, 6, 8)],
        [(2, 1, 5, 8), (1, 3, 6, 8), (3, 6, 8)],
        [(2, 2, 3, 5, 8), (2, 1, 3, 6, 8), (2, 2, 3, 6, 8)],
        [(0, 3, 5, 8), (0, 3, 6, 8), (0, 3, 6, 8)],
    ],
)
@pytest.mark.parametrize("how", ["causal", "bias", "written out"])
def test_any_rank_and_any_broadcast(how, shapes):
    def run(q, k, v, bias):
        if how == "written out":
            return (q @ k.sin().mT + bias).softmax(-1) @ v.sin()
        return T.scaled_dot_product_attention(q, k, v, None if how == "causal" else bias, is_causal=how == "causal")

    assert check(run, *[normal(*shape) for shape in shapes], normal(5, 6)) == {"attention": 1}


def test_heads_that_are_merged_into_the_batch_between_the_products():
    def run(q, k, v, slopes, mask):
        scores = torch.baddbmm(slopes, q, k.mT, beta=0.5, alpha=0.3).view(2, 3, 5, 5) + mask
        return torch.bmm(scores.softmax(-1).view(6, 5, 5), v)

    assert check(run, *[normal(6, 5, 8) for _ in range(3)], normal(6, 1, 5), normal(2, 1, 5, 5)) == {"attention": 1}


@pytest.mark.parametrize("padding_fill", [-math.inf, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("causal_fill", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_bias_may_hide_all_that_a_finite_mask_shows(is_added, causal_fill, padding_fill):
    def run(q, k, v, padding):
        scores = q @ k.mT + padding
        future = torch.full((5, 5), causal_fill).triu(1)
        return (scores + future if is_added else scores.masked_fill(future != 0, causal_fill)).softmax(-1) @ v

    padding = torch.tensor([[padding_fill] * 2 + [0] * 3, [0] * 5])[:, None, None]
    q, k, v = [normal(2, 3, 5, 4, dtype=torch.float32, grad=grad) for grad in (False, False, True)]
    assert check(run, q, k, v, padding, tolerance=1e-5) == {"attention": 1}


def test_narrow_biases_are_scaled_and_summed_in_the_dtype_of_the_scores():
    def run(q, first, second):
        return ((q @ q.mT + first + second) * 0.3).softmax(-1) @ q

    biases = [normal(3, 3, dtype=torch.bfloat16, grad=False) + offset for offset in (100, 0)]
    assert check(run, normal(2, 2, 3, 4, dtype=torch.float32), *biases, tolerance=1e-4) == {"attention": 1}


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float64).min])
def test_a_bias_under_an_expanded_mask_stays_shared(monkeypatch, fill):
    """As in T5."""
    shapes, attention = [], rewrite.attention

    def run(q, bias):
        keep = (torch.arange(5)[:, None] >= torch.arange(5)).expand(3, 1, 5, 5)
        return T.scaled_dot_product_attention(q, q, q, torch.where(keep, bias, fill))

    def noting(q, k, v, settings):
        shapes.append(settings[3].shape)
        return attention(q, k, v, settings)

    monkeypatch.setattr(rewrite, "attention", noting)
    assert check(run, normal(3, 2, 5, 8), normal(2, 5, 5)) == {"attention": 1}
    assert set(shapes) == {(1, 2, 5, 5)}


def test_dropout_keeps_its_rate():
    def run(q):
        return T.dropout((q @ q.mT).softmax(-1), 0.25) @ torch.eye(64)

    weights = compiled(run)(torch.zeros(4, 2, 64, 8)) * 64
    assert "matmul" not in reasons() and weights.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((weights == 0).float().mean()) == pytest.approx(0.25, abs=0.02)


def test_weights_that_are_returned_are_computed():
    def run(q):
        weights = (q @ q.mT).softmax(-1)
        return weights @ q, weights

    assert check(run, normal(2, 2, 4, 8)) == {} and "its weights are used elsewhere too" in reasons()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("case", ["self", "cross", "narrow keys", "padding", "causal", "by head", "weights", "zeros"])
def test_multihead_attention(case, batch_first):
    options = {"narrow keys": {"kdim": 6, "vdim": 6}, "zeros": {"add_zero_attn": True}}.get(case, {})
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=batch_first, dtype=torch.float64, **options)
    torch.nn.init.normal_(layer.in_proj_bias)
    masks = {
        "padding": {
            "key_padding_mask": torch.eye(3, dtype=torch.bool),
            "attn_mask": torch.zeros(3, 3, dtype=torch.bool),
        },
        "causal": {"attn_mask": ~ones(3, 3).tril(), "is_causal": True, "need_weights": False},
        "by head": {"attn_mask": normal(6, 3, 3, grad=False)},
    }

    def run(x, other):
        source = other if case in ("cross", "narrow keys") else x
        return layer(x, source, source, **masks.get(case, {}))[: 2 if case == "weights" else 1]

    found = check(run, normal(3, 3, 8), normal(3, 3, layer.kdim))
    assert ("attention" in found) == (case not in ("weights", "zeros")) == (reasons() == "")


def test_keys_and_values_that_also_go_to_a_cache_are_still_packed():
    model, batch = tiny_model("llama"), padded_batch("cpu")
    ours, theirs = (run(**batch).past_key_values for run in (compiled(model), model))
    for mine, expected in zip(ours.layers, theirs.layers, strict=True):
        assert_same({"k": mine.keys, "v": mine.values}, {"k": expected.keys, "v": expected.values})
        assert mine.keys.is_contiguous() and mine.values.is_contiguous()
    assert rewrites()["qkv"] == 2
