"""nn.MoE, alone and in the GPT."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastops
from fastops import nn
from fastops.models import GPT, GPTConfig
from tests.cases.experts import moe_reference
from tests.patching.comparison import assert_same, falls_back, results_of


def reference(layer, x):
    probabilities = torch.nn.functional.linear(x, layer.router.weight).softmax(-1)
    weights, ids = probabilities.topk(layer.top_k)
    y = moe_reference(
        x, layer.gate_up, layer.down, ids, weights / weights.sum(-1, True) if layer.normalize else weights
    )
    experts = len(layer.down)
    shares = ids.flatten().bincount(minlength=experts) / ids.numel()
    return y, layer.balancing_weight * experts * (shares * probabilities.flatten(0, -2).mean(0)).sum()


def mixture_gpt(**changes):
    return GPT(GPTConfig(20, 12, 2, 32, 2, **{"experts": 4, "mlp_width": 24, **changes}))


@pytest.mark.parametrize(("top_k", "normalize"), [(1, None), (2, None), (3, False)])
def test_the_layer_and_its_loss_match_plain_pytorch(backend, top_k, normalize):
    layer = nn.MoE(16, 24, 5, top_k, normalize=normalize, balancing_weight=0.7).to(backend.device)
    layer.x = torch.nn.Parameter(torch.randn(3, 11, 16, device=backend.device))

    def total(y, loss):
        return (y * torch.arange(y.numel(), device=y.device).view_as(y).cos()).sum() + 3 * loss

    ours = results_of(layer, lambda layer: total(*layer(layer.x, return_balancing_loss=True)))
    assert_same(ours, results_of(layer, lambda layer: total(*reference(layer, layer.x))))
    assert_same(layer(layer.x), reference(layer, layer.x)[0])


def test_the_balancing_loss_grows_from_its_weight_as_the_routing_narrows(device):
    layer, x = nn.MoE(4, 8, 4, 1, balancing_weight=0.5).to(device), torch.eye(4, device=device)
    layer.router.weight.data = 50 * x
    assert float(layer(x, return_balancing_loss=True)[1].detach()) == pytest.approx(0.5)
    assert float(layer(x[[0, 0, 0]], return_balancing_loss=True)[1].detach()) == pytest.approx(4 * 0.5)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match=r"nn\.MoE: top_k is 5; expected 1 to the number of experts, 4"):
        nn.MoE(8, 8, 4, 5)
    with pytest.raises(ValueError, match="activation is 'swish'"):
        nn.MoE(8, 8, 4, activation="swish")
    with pytest.raises(ValueError, match="experts is 0"):
        GPTConfig(experts=0)
    with pytest.raises(ValueError, match="False, without experts"):
        nn.TransformerBlock(8, 2)(torch.ones(1, 2, 8), return_balancing_loss=True)


def test_a_block_with_experts_can_be_checkpointed(device):
    block, x = nn.TransformerBlock(16, 2, experts=3).to(device), torch.randn(2, 5, 16, device=device)

    def run(call):
        y, loss = call(x, return_balancing_loss=True)
        return y.square().mean() + loss

    again = results_of(
        block, lambda _: run(lambda *args, **asks: checkpoint(block, *args, use_reentrant=False, **asks))
    )
    assert_same(again, results_of(block, run))


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_the_gpt_adds_the_mean_balancing_loss_only_in_training(device, style):
    model, (tokens, targets) = mixture_gpt(style=style, balancing_weight=2.0).to(device), torch.randint(20, (2, 3, 12))
    tokens, targets, inputs = tokens.to(device), targets.to(device), []
    with falls_back():
        trained = model(tokens, targets)
    for block in model.blocks:
        block.mlp.register_forward_pre_hook(lambda layer, args: inputs.append((layer, *args)))
    evaluated = model.eval()(tokens, targets)
    assert [layer.balancing_weight for layer, _ in inputs] == [1.0, 1.0]
    assert_same(trained, evaluated + sum(reference(*each)[1] for each in inputs))
    assert_same(evaluated, torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()))


def test_the_gpt_learns_and_decodes(device):
    model, tokens = mixture_gpt().to(device), torch.arange(13, device=device).repeat(4, 1)
    optimizer = fastops.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(40):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            model(tokens[:, :-1], tokens[:, 1:]).backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(model.eval().generate(tokens[:, :2], 10, temperature=0), tokens[:, :12])


@pytest.mark.slow
def test_the_gpt_compiles_whole(device):
    model = mixture_gpt().to(device)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (3, 5):
        data = torch.randint(20, (2, batch, 12), device=device)
        expected = results_of(model, lambda model, data=data: model(*data))
        assert_same(results_of(model, lambda _, data=data: compiled(*data)), expected)


def test_a_captured_step_of_the_gpt_is_the_eager_one(gpu):
    first, batches, histories = mixture_gpt().cuda(), torch.randint(20, (4, 2, 3, 12), device="cuda"), []
    for is_captured in (False, True):
        model = copy.deepcopy(first)
        optimizer = fastops.optim.AdamW(model.parameters(), lr=1e-2)

        def step(tokens, targets, model=model, optimizer=optimizer):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        run = fastops.capture(step, *batches[0], state=[model, optimizer]) if is_captured else step
        histories.append(torch.stack([run(*batch) for batch in batches]))
    assert_same(*histories)
