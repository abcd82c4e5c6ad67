import re

import pytest
import torch

from benchmarks.twin import PlainGPT
from fastops import optim
from fastops.models import GPT, GPTConfig
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate

STYLES = {"gpt2": {}, "llama": {"style": "llama", "kv_heads": 1}}
both_styles = pytest.mark.parametrize("style", STYLES)


def tiny(style, device, **options):
    model = GPT(GPTConfig(53, 24, layers=2, width=64, heads=2, **STYLES[style], **options)).to(device)
    return model, *torch.randint(53, (2, 3, 20), device=device)


def loss_and_gradients(model, tokens, targets, autocast=False):
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        loss = model(tokens, targets)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def train_step(model, optimizer, tokens, targets):
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        loss = model(tokens, targets)
    loss.backward()
    optim.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


@both_styles
@pytest.mark.parametrize("tied", [True, False])
def test_equals_its_plain_twin(backend, style, tied):
    model, tokens, targets = tiny(style, backend.device, tie_embeddings=tied)
    for parameter in model.double().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    twin = PlainGPT(model)
    torch.testing.assert_close(model(tokens), twin(tokens))
    torch.testing.assert_close(loss_and_gradients(model, tokens, targets), loss_and_gradients(twin, tokens, targets))


@both_styles
def test_is_as_accurate_as_its_twin_under_autocast(backend, style):
    model, *batch = tiny(style, backend.device)
    ours, peer = (loss_and_gradients(each, *batch, autocast=True) for each in (model, PlainGPT(model)))
    exact = loss_and_gradients(PlainGPT(model.double()), *batch)
    for mine, theirs, truth in zip(ours[1:], peer[1:], exact[1:], strict=True):
        assert_as_accurate(mine, theirs, truth, GRADIENT_FACTOR)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_gradients_survive_a_second_backward(backend, dtype):
    model, *batch = tiny("gpt2", backend.device)
    loss, weight = model.to(dtype)(*batch), model.head.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    calls = []
    model.token_embedding.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(model(*batch), weight)[0], atol=1e-3, rtol=1e-2)
    assert calls == [1]


def test_a_replaced_head_still_gives_the_loss(device):
    model, *batch = tiny("gpt2", device)
    expected = model(*batch)
    model.head = torch.nn.Sequential(model.head)
    torch.testing.assert_close(model(*batch), expected)


@both_styles
def test_loads_into_a_model_built_on_meta(device, style):
    model, tokens, _ = tiny(style, device)
    with torch.device("meta"):
        empty = GPT(model.config)
    torch.use_deterministic_algorithms(True)  # That fills new memory, so a stale right value cannot pass.
    try:
        empty.to_empty(device=device).load_state_dict(model.state_dict())
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(empty(tokens), model(tokens))


@both_styles
def test_overfits_one_batch(device, style):
    model, *batch = tiny(style, device)
    optimizer = optim.AdamW(model.parameters(), lr=5e-3)
    losses = [train_step(model, optimizer, *batch) for _ in range(120)]
    assert losses[0] > 3.5 and losses[-1] < 0.05


@both_styles
@pytest.mark.slow
def test_compiles_whole(device, style):
    torch.compiler.reset()
    model, tokens, targets = tiny(style, device)
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for length in (20, 13):
        batch = tokens[:, :length], targets[:, :length]
        torch.testing.assert_close(loss_and_gradients(compiled, *batch, True), loss_and_gradients(model, *batch, True))


@both_styles
def test_a_step_runs_only_our_kernels(gpu, style):
    model = GPT(GPTConfig(50257, 512, layers=6, width=768, heads=12, **STYLES[style])).cuda()
    optimizer, data = optim.AdamW(model.parameters()), torch.randint(50257, (16, 513), device="cuda")
    train_step(model, optimizer, data[:, :-1], data[:, 1:])
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        train_step(model, optimizer, data[:, :-1], data[:, 1:])
        torch.cuda.synchronize()
    launched = [(event, kernel) for event in profile.events() for kernel in event.kernels]
    foreign = [(event, kernel) for event, kernel in launched if not re.match(r"(void )?fastops::", kernel.name)]

    for event, kernel in foreign:
        is_first_gradient = event.name == "aten::fill_" and event.cpu_parent.name == "aten::ones_like"
        is_gradient_sum = event.name in ("aten::add", "aten::add_") and event.cpu_parent.name.startswith(
            "autograd::engine"
        )
        assert kernel.name.startswith(("Memset", "Memcpy")) or is_first_gradient or is_gradient_sum, (
            event.name,
            kernel.name,
        )
    assert len(launched) > 100
    assert sum(kernel.duration for _, kernel in foreign) < 0.02 * sum(kernel.duration for _, kernel in launched)


@both_styles
def test_greedy_sampling_follows_the_logits_past_the_context(device, style):
    model, tokens, _ = tiny(style, device)
    text = model.generate(tokens, 8, temperature=0)
    assert torch.equal(text[:, :20], tokens) and text.shape == (3, 28)
    assert torch.equal(text[:, -1], model(text[:, -25:-1])[:, -1].argmax(-1))
    assert torch.equal(text, model.generate(tokens, 8, top_k=1))


@both_styles
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@torch.no_grad()
def test_cached_logits_match_uncached_ones(backend, style, dtype):
    model = GPT(GPTConfig(53, 160, layers=2, width=64, heads=2, **STYLES[style])).to(backend.device, dtype)
    tokens, cache = torch.randint(53, (2, 40), device=backend.device), model.new_cache()
    cached = torch.cat([model(part, cache=cache) for part in tokens.split([19, 1, 1, 18, 1], 1)], 1)
    uncached = model(tokens)
    assert_as_accurate(cached, uncached, PlainGPT(model.double())(tokens))


@both_styles
@torch.no_grad()
def test_one_captured_step_decodes_every_token(gpu, style):
    model = GPT(GPTConfig(53, 300, layers=2, width=128, heads=2, **STYLES[style])).cuda().bfloat16()
    tokens, cache = torch.randint(53, (3, 280), device="cuda"), model.new_cache()
    model(tokens[:, :250], cache=cache)
    expected = [model(token, cache=cache) for token in tokens[:, 250:].split(1, 1)]
    static = tokens[:, :1].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(static, cache=cache)
    for layer in cache:
        layer.clear()
    model(tokens[:, :250], cache=cache)
    for token, eager in zip(tokens[:, 250:].split(1, 1), expected, strict=True):
        static.copy_(token)
        graph.replay()
        assert torch.equal(logits, eager)


@both_styles
def test_dropout_acts_only_in_training_and_follows_the_seed(device, style):
    model, *batch = tiny(style, device, dropout=0.3)
    plain = tiny(style, device)[0]
    plain.load_state_dict(model.state_dict())
    runs = [(torch.manual_seed(seed), loss_and_gradients(model, *batch))[1] for seed in (1, 1, 2)]
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert runs[0][0] != runs[2][0] != plain(*batch) == model.eval()(*batch)


def test_sampling_follows_temperature_and_top_k(device):
    model, tokens, _ = tiny("gpt2", device)
    prompt = tokens[:1, :3]
    logits, best = model(prompt)[0, -1].detach().topk(4)
    drawn = model.generate(prompt.expand(4000, -1), 1, temperature=0.5, top_k=4)[:, -1]
    assert torch.isin(drawn, best).all()
    torch.testing.assert_close((drawn[:, None] == best).float().mean(0), (logits / 0.5).softmax(0), atol=0.04, rtol=0)


def test_default_size_is_gpt2_124m():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in GPT(GPTConfig()).parameters()) == 124_439_808


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, tokens: GPTConfig(style="bert"), "style is 'bert'"),
        (lambda model, tokens: GPTConfig(layers=0), "layers is 0"),
        (lambda model, tokens: GPTConfig(heads=7), "heads is 7"),
        (lambda model, tokens: GPTConfig(dropout=2), "dropout is 2"),
        (lambda model, tokens: model.new_cache(25), "capacity is 25; expected at most 24"),
        (lambda model, tokens: model(tokens, cache=model.new_cache()[:1]), "length of cache is 1"),
        (lambda model, tokens: model(tokens.repeat(1, 2)), "length up to 24"),
        (lambda model, tokens: model.generate(tokens[:, :0], 1), "at least one token"),
        (lambda model, tokens: model.generate(tokens, 1, temperature=-1), "temperature is -1"),
        (lambda model, tokens: model.generate(tokens, 1, top_k=0), "top_k is 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(*tiny("gpt2", "cpu")[:2])
