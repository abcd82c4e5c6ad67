"""The backend among torch.compile's features, with its options, its report and rewrites of the user's own."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as T
from torch.utils.checkpoint import checkpoint

import fastops
from examples.porting import HandWrittenGPT
from fastops.backend import catalog
from tests.backend.running import EAGER, check, compiled, normal, reasons, rewrites, traced
from tests.patching.comparison import assert_gradients_as_accurate, assert_same, falls_back, patched_copy, results_of
from tests.patching.language_models import loss_on, plain_batch, tiny_model
from tests.patching.test_compile import tiny_resnet

both_ways = pytest.mark.parametrize("how", [compiled, traced])
on_cpu = pytest.mark.cpu


def gpt(device="cpu"):
    return HandWrittenGPT(48, 10, depth=2, width=64).to(device)


def tokens(batch, device="cpu"):
    return torch.randint(48, (2, batch, 10), device=device)


@pytest.mark.parametrize("kind", ["gpt", "llama", "resnet"])
def test_a_model_under_autocast_is_as_accurate_as_in_eager_mode(kind, backend):
    device = backend.device
    data, batch, images = tokens(4, device), plain_batch(device), torch.randn(8, 3, 16, 16, device=device)
    model, loss_of = {
        "gpt": lambda: (gpt(device), lambda model: model(*data)),
        "llama": lambda: (tiny_model("llama", device, use_cache=False), loss_on(batch)),
        "resnet": lambda: (
            tiny_resnet(device).float(),
            lambda m: m(images.to(next(m.parameters()))).float().exp().mean(),
        ),
    }[kind]()
    exact = results_of(copy.deepcopy(model).double(), loss_of)
    run = compiled(model)
    with torch.autocast(device, torch.bfloat16):
        peer, ours = results_of(model, loss_of), results_of(model, lambda _: loss_of(run))
    assert_gradients_as_accurate(ours, peer, exact)
    assert rewrites().keys() >= ({"batch_norm"} if kind == "resnet" else {"loss", "qkv", "norm", "mlp"})


@on_cpu
@both_ways
def test_one_graph_serves_every_batch_and_length(how):
    model = tiny_model("llama", use_cache=False)
    model.set_attn_implementation("sdpa")
    run = how(lambda ids, mask: model(ids, mask, labels=ids).loss, dynamic=True, fullgraph=True)
    for shape in ((3, 7), (2, 19), (5, 4)):
        ids, mask = torch.randint(1, 60, shape), (torch.rand(shape) > 0.2).index_fill(1, torch.tensor(0), True)
        expected = results_of(model, lambda model: model(ids, mask, labels=ids).loss)  # noqa: B023
        assert_same(results_of(model, lambda _: run(ids, mask)), expected)  # noqa: B023
    assert fastops.backend.report().graphs <= 2 and rewrites().keys() >= {"loss", "rope", "qkv", "norm", "mlp"}


@on_cpu
@both_ways
def test_a_setting_that_changes_is_not_frozen(how):
    layers = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.Dropout(0.0))
    x, run = torch.randn(4, 8), how(layers, dynamic=True)
    for layers[0].eps, layers[2].p in ((1e-5, 0.0), (0.5, 0.0), (2.0, 0.0), (2.0, 1.0)):
        torch.testing.assert_close(run(x), layers(x))


@on_cpu
@both_ways
def test_graph_breaks(how):
    def run(x, w):
        y = T.conv2d(x, w).relu()
        torch._dynamo.graph_break()
        return T.conv2d(y, w).mul_(2).view(2, -1)

    assert check(run, normal(2, 4, 3, 3), normal(4, 4, 1, 1), how=how, fullgraph=False) == {"conv": 2}


@on_cpu
@both_ways
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_inside_and_outside(is_reentrant, how):
    def block(x, w1, w2):
        return T.linear(T.gelu(T.linear(T.layer_norm(x, (8,)), w1)), w2) + x

    inputs = normal(3, 8), normal(8, 8), normal(8, 8)
    assert check(lambda *args: checkpoint(block, *args, use_reentrant=is_reentrant), *inputs, how=how) == {
        "norm": 1,
        "mlp": 1,
    }

    def around(function, **settings):
        inner = how(function, **settings)
        return lambda *args: checkpoint(inner, *args, use_reentrant=is_reentrant)

    assert check(block, *inputs, how=around).keys() == {"norm", "mlp"}


@on_cpu
@both_ways
def test_a_checkpointed_dropout_draws_the_same_mask_again(how):
    def block(q, v):
        return T.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    v = normal(1, 1, 16, 8)
    y = how(lambda q, v: checkpoint(block, q, v, use_reentrant=False))(normal(1, 1, 16, 8), v)
    y.sum().backward()
    torch.testing.assert_close((v.grad * v).sum(), y.sum())
    assert rewrites() == {"attention": 1}


@on_cpu
@both_ways
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode, how):
    for model, inputs in ((gpt(), tokens(2)), (tiny_resnet("cpu").eval(), [normal(2, 3, 16, 16)])):
        with mode():
            torch.testing.assert_close(how(model, fullgraph=True)(*inputs), model(*inputs))
        assert rewrites().keys() & {"qkv", "batch_norm"}


@on_cpu
def test_generation():
    model, prompt = tiny_model("llama", num_hidden_layers=1).eval(), torch.tensor([[5, 6, 7], [8, 9, 10]])
    model.set_attn_implementation("sdpa")
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    model.forward = compiled(model.forward)
    assert (
        torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), expected) and "attention" in rewrites()
    )


@on_cpu
@both_ways
def test_running_statistics_follow_eager_mode(how):
    stock, images = tiny_resnet("cpu"), normal(4, 3, 16, 16)
    model = copy.deepcopy(stock)
    for each in (stock, how(model, fullgraph=True)):
        each(images).sum().backward(), each(2 * images)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@on_cpu
@both_ways
def test_after_patch(how):
    stock, data = gpt(), tokens(2)
    model = patched_copy(stock)
    run = how(model, fullgraph=True)
    assert_same(results_of(model, lambda _: run(*data)), results_of(stock, lambda model: model(*data)))
    assert rewrites().keys() >= {"attention", "qkv", "loss"}


def test_a_captured_step(gpu):
    data, losses = tokens(4, "cuda"), []
    for run_of in (lambda model: model, compiled, lambda model: compiled(model, None)):
        torch.manual_seed(0)
        model = gpt("cuda")
        optimizer, run = fastops.optim.SGD(model.parameters(), lr=0.1), run_of(model)

        def step(x, y, run=run, optimizer=optimizer):
            with torch.autocast("cuda", torch.bfloat16):
                loss = run(x, y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        replay = step if run is model else fastops.capture(step, *data, state=[model, optimizer])
        losses.append([float(replay(*data)) for _ in range(4)])
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and losses[2] == pytest.approx(losses[0], rel=0.02)


@on_cpu
def test_skipping_a_rewrite():
    model, data = gpt(), tokens(2)
    with falls_back():
        compiled(model, {**EAGER, "skip": ["attention", "norm"]})(*data)
    assert rewrites().keys() == {"loss", "mlp", "linear", "embedding"}
    assert "sdpa: attention is skipped" in reasons() and "layer_norm: norm is skipped" in reasons()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"inductor": "no"}, "expected True or False"),
        ({"skip": ["norms"]}, "norms.*expected.*'norm'"),
        ({"max_autotuned": True}, "max_autotuned"),
        ({"inductor": False, "max_autotune": True}, "max_autotune"),
    ],
)
def test_a_wrong_option_is_named(options, complaint):
    with pytest.raises(Exception, match=complaint):
        compiled(torch.nn.Linear(2, 2), options)(torch.ones(2))


@on_cpu
def test_the_report_says_what_was_left_and_why():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            y = self.layers[0](x)
            y[0] = 0
            return self.layers[2](self.layers[1](y).cos()).sin()

    with falls_back("linear stays PyTorch's, because its result or one of its inputs is changed in place"):
        compiled(Model())(torch.ones(2, 4))
    assert str(fastops.backend.report(clear=True)).splitlines() == [
        "The fastops backend made 2 rewrites in 1 graph",
        "Rewritten:",
        "    2 linear (layers.1, ...)",
        "Left:",
        "    1 linear (layers.0): its result or one of its inputs is changed in place",
        "Other calls on PyTorch: 1 cos, 1 sin",
    ]
    assert fastops.backend.report() == fastops.backend.Report()


@on_cpu
def test_a_rewrite_of_the_user_s_own(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})

    @fastops.backend.register("activation")
    def swiglu(graph, node):
        product = graph.user(node, "mul")
        if product is None or node.args[1] != "silu" or product.args[0] is not node:
            return None
        return {product: graph.call(fastops.functional.swiglu, node.args[0], product.args[1])}

    @fastops.backend.register("tanh")
    def wrong_shape(graph, node):
        return graph.call("mean", node.args[0], [0], False)

    assert check(lambda a, b: (T.silu(a) * b).tanh(), normal(2, 4), normal(2, 4)) == {"swiglu": 1}
    assert "wrong_shape: the replacement would differ in its shape" in reasons()
    assert check(lambda a, b: T.silu(a) * b, normal(2, 4), normal(1, 4)) == {} and "swiglu: fastops.swiglu" in reasons()
    with pytest.raises(ValueError, match=r"op is 'silu'; expected one of .*activation"):
        fastops.backend.register("silu")


@pytest.mark.slow
def test_importing_fastops_does_not_import_the_compiler():
    program = "import sys, fastops; print({'sympy', 'torch._dynamo'} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("order", ["fastops, accelerate.utils", "accelerate.utils, fastops"])
def test_accelerate_takes_the_name_whichever_is_imported_first(order):
    pytest.importorskip("accelerate")
    plugin = "pickle.loads(pickle.dumps(accelerate.utils.TorchDynamoPlugin('fastops')))"
    program = f"import pickle, {order}; print({plugin}.to_kwargs()['backend'])"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
        == "fastops\n"
    )
