import pytest
import torch

from fastops import nn
from fastops.ops.blocks import transformer_block
from tests.patching.comparison import falls_back


def test_block_equals_torch_s_pre_norm_layer(device):
    theirs = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, torch.nn.GELU("tanh"), batch_first=True, norm_first=True)
    ours = nn.TransformerBlock(32, 4, mlp_width=48)
    names = {
        "attention.qkv.": "self_attn.in_proj_",
        "attention.out.": "self_attn.out_proj.",
        "mlp.up.": "linear1.",
        "mlp.down.": "linear2.",
        "attention_norm.": "norm1.",
        "mlp_norm.": "norm2.",
    }
    state = theirs.state_dict()
    ours.load_state_dict(
        {mine + kind: state[other + kind] for mine, other in names.items() for kind in ("weight", "bias")}
    )
    ours.to(device, torch.float64), theirs.to(device, torch.float64)
    x = torch.randn(2, 9, 32, device=device, dtype=torch.float64)
    kept = torch.arange(9, device=device) < torch.tensor([[9], [4]], device=device)
    torch.testing.assert_close(ours(x, key_mask=kept), theirs(x, src_key_padding_mask=~kept))


def nodes_of(y):
    return {y.name(), *[name for node, _ in y.next_functions if node for name in nodes_of(node)]}


def assert_one_node_equals_the_layers(block, x, precision=torch.float64, **given):
    upstream = torch.randn_like(x)
    inputs = [each for each in (x, *block.parameters(), *given.values()) if each.requires_grad]

    def run():
        torch.manual_seed(1)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=precision == "autocast"):
            stream, update = block(x, defer_add=True, **given)
            y = block(stream, update=update, **given)
        return "FastopsTransformerBlockBackward" in nodes_of(y.grad_fn), [y, *torch.autograd.grad(y, inputs, upstream)]

    with falls_back():
        is_one_node, whole = run()
    with block.mlp.register_forward_hook(lambda *_: None), falls_back("it has a hook"):
        is_still_one_node, in_parts = run()
    assert is_one_node and not is_still_one_node
    rounding = torch.finfo(torch.bfloat16 if precision == "autocast" else precision).eps
    for mine, theirs in zip(whole, in_parts, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=8 * rounding * theirs.abs().max().item())


def perturbed_block(style, device, dtype=torch.float64, **options):
    rotary = nn.RotaryEmbedding(8, 40) if style == "llama" else None
    block = nn.TransformerBlock(64, 4, style=style, kv_heads=2, causal=True, window=20, rotary=rotary, **options)
    for parameter in block.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return block.to(device, dtype), torch.randn(3, 37, 64, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("precision", ["autocast", torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_one_node_equals_a_node_for_each_layer(backend, any_block_size, style, precision):
    block, x = perturbed_block(style, backend.device, torch.float32 if precision == "autocast" else precision)
    assert_one_node_equals_the_layers(block, x, precision)


MASKS = {
    "padding": lambda: {"key_mask": torch.arange(37) < torch.tensor([[37], [30], [25]])},
    "learned bias": lambda: {"attn_mask": torch.randn(4, 37, 37, dtype=torch.float64)},
    "varlen": lambda: {
        "cu_seqlens": torch.tensor([0, 7, 37, 74, 111]),
        "positions": torch.arange(37).repeat(3, 1) % 30,
    },
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_block_stays_one_node_with_masks_dropout_and_biases(backend, any_block_size, style, mask):
    block, x = perturbed_block(style, backend.device, dropout=0.2, bias=style == "llama")
    given = {
        name: each.to(backend.device).requires_grad_(each.is_floating_point()) for name, each in MASKS[mask]().items()
    }
    assert_one_node_equals_the_layers(block, x, **given)


@pytest.mark.parametrize("trained", ["bias", "norm", "qkv", "out.weight", "gate", "down", "mlp_norm"])
def test_a_block_stays_one_node_with_frozen_weights(backend, any_block_size, trained):
    block, x = perturbed_block("llama", backend.device, bias=True)
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_one_node_equals_the_layers(block, x.detach())


def test_frozen_weights_keep_nothing_for_their_gradients(monkeypatch):
    def kept_by_forward():
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.update({x.data_ptr(): x.nbytes}), lambda x: x):
            outputs = block(x, defer_add=True)
        return sum(kept.values()), outputs

    monkeypatch.setattr(transformer_block, "SMALL_INPUT", 0)
    block, x = perturbed_block("gpt2", "cpu")
    trained, _ = kept_by_forward()
    block.requires_grad_(False)
    assert trained - kept_by_forward()[0] == 5 * x.nbytes  # The inputs of the MLP's two layers.


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_block_is_one_op_to_the_compiler(device, style):
    def keep(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    (block, x), targets = perturbed_block(style, device), []
    block.attention.out.requires_grad_(False)
    inputs, kept = [x, *[p for p in block.parameters() if p.requires_grad]], MASKS["padding"]()["key_mask"].to(device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=keep)
    torch.testing.assert_close(
        *[torch.autograd.grad(f(x, key_mask=kept).square().sum(), inputs) for f in (compiled, block)]
    )
    assert {name.split(".")[1] for name in targets if name.startswith("fastops.")} == {"transformer_block", "add"}


def test_packed_sequences_equal_solo_runs(device):
    block = nn.TransformerBlock(32, 2, style="llama", causal=True, window=4, rotary=nn.RotaryEmbedding(16, 8))
    block.to(device, torch.float64)
    parts = [torch.randn(1, length, 32, device=device, dtype=torch.float64) for length in (7, 3)]
    packing = {"positions": [*range(7), *range(3)], "cu_seqlens": [0, 7, 10]}
    packed = block(torch.cat(parts, 1), **{name: torch.tensor(value, device=device) for name, value in packing.items()})
    torch.testing.assert_close(packed, torch.cat([block(part) for part in parts], 1))


@torch.no_grad()
def test_rows_of_a_cache_may_differ_in_length(backend):
    attention = nn.SelfAttention(32, 2, causal=True, rotary=nn.RotaryEmbedding(16, 12)).to(
        backend.device, torch.float64
    )
    x, cache = torch.randn(2, 9, 32, device=backend.device, dtype=torch.float64), nn.KVCache(12)
    attention(x[:, :8], cache=cache)
    cache.lengths[1] = 3
    decoded = attention(torch.stack([x[0, 8:], x[1, 3:4]]), cache=cache)
    torch.testing.assert_close(decoded[:, 0], attention(x)[[0, 1], [8, 3]])
    assert cache.lengths.tolist() == [9, 4]


@pytest.mark.parametrize(
    ("fresh", "error", "message"),
    [
        (torch.ones(1, 9, 2, 4), ValueError, "a length up to 8"),
        (torch.ones(2, 1, 2, 4), ValueError, r"expected \(1, 1, 2, 4\)"),
        (torch.ones(1, 1, 2, 4).half(), TypeError, "dtype of k"),
        (torch.ones(1, 1, 2, 4, requires_grad=True), RuntimeError, "no_grad"),
    ],
)
def test_a_refused_append_leaves_the_cache_alone(fresh, error, message):
    cache = nn.KVCache(8)
    cache.append(*torch.zeros(2, 1, 3, 2, 4))
    with pytest.raises(error, match=message):
        cache.append(fresh, fresh)
    assert cache.lengths.tolist() == [3]


@pytest.mark.parametrize("options", [{"base": 0}, {"base": -2.0}, {"base": float("nan")}, {"max_length": -1}], ids=str)
def test_rotary_tables_that_cannot_be_made_are_refused(options):
    with pytest.raises(ValueError, match=f"RotaryEmbedding: {next(iter(options))} is"):
        nn.RotaryEmbedding(**{"size": 8, "max_length": 4} | options)
