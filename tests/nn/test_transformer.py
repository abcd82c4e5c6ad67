import pytest
import torch

from fastops import nn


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


@pytest.mark.parametrize("precision", ["autocast", torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_one_node_equals_a_node_for_each_layer(backend, style, precision):
    dtype = torch.float32 if precision == "autocast" else precision
    rotary = nn.RotaryEmbedding(8, 40) if style == "llama" else None
    block = nn.TransformerBlock(64, 4, style=style, kv_heads=2, causal=True, window=20, rotary=rotary)
    for parameter in block.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    block.to(backend.device, dtype)
    x, upstream = torch.randn(2, 3, 37, 64, device=backend.device, dtype=dtype)
    inputs = [x.requires_grad_(), *block.parameters()]

    def run():
        with torch.autocast(backend.device, torch.bfloat16, enabled=precision == "autocast"):
            stream, update = block(x, defer_add=True)
            y = block(stream, update=update)
        return "FastopsTransformerBlockBackward" in nodes_of(y.grad_fn), [y, *torch.autograd.grad(y, inputs, upstream)]

    is_one_node, whole = run()
    block.mlp.register_forward_hook(lambda *_: None)
    is_still_one_node, in_parts = run()
    assert is_one_node and not is_still_one_node
    rounding = torch.finfo(torch.bfloat16 if precision == "autocast" else dtype).eps
    for mine, theirs in zip(whole, in_parts, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=8 * rounding * theirs.abs().max().item())


def test_a_frozen_layer_gets_no_gradient(device):
    block = nn.TransformerBlock(16, 2).to(device)
    block.attention.out.requires_grad_(False)
    block(torch.randn(2, 3, 16, device=device)).square().sum().backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in block.parameters())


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
