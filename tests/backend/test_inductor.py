"""With generated code around our layers."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import fastops
from fastops.backend import entry
from fastops.ops.core import cache_key
from tests.backend.running import check, compiled, normal, reasons, rewrites
from tests.backend.test_use import gpt, tokens
from tests.patching.comparison import assert_same, results_of
from tests.patching.language_models import padded_batch, tiny_model, transformers
from tests.patching.test_compile import tiny_resnet

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tf32(device):
    """Without it, products on CUDA stay PyTorch's."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = device == "cuda"
    yield
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def error_on(device):
    return 1e-4 if device == "cpu" else 3e-2


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_gpt(settings, device):
    model = gpt(device)
    run = compiled(model, None, fullgraph=True, **settings)
    for batch in (3, 3, 3, 5 if settings.get("dynamic") else 3):  # CUDA graphs replay from the third call.
        data = tokens(batch, device)
        expected = results_of(model, lambda model: model(*data))  # noqa: B023
        assert_same(results_of(model, lambda _: run(*data)), expected, error_on(device))  # noqa: B023
    assert rewrites().keys() == {"loss", "attention", "qkv", "norm", "mlp", "linear"} and reasons() == ""
    assert not counters["inductor"]["cudagraph_skips"] or device == "cpu"


def test_contiguous_images(device):
    stock, images = tiny_resnet(device).float(), torch.randn(8, 3, 16, 16, device=device)
    models = [torch.nn.Sequential(*list(copy.deepcopy(stock).children())[:-2]) for _ in range(2)]
    features = [compiled(models[0], None, fullgraph=True)(images), models[1](images)]
    assert features[0].is_contiguous() and "batch_norm" in rewrites()
    assert_same(*features, error_on(device))
    assert_same(*[{name: x.float() for name, x in model.state_dict().items()} for model in models], error_on(device))
    for each in features:
        each.square().sum().backward()
    ours, theirs = (torch.cat([parameter.grad.flatten() for parameter in model.parameters()]) for model in models)
    assert (ours - theirs).norm() <= 10 * error_on(device) * theirs.norm()


@pytest.mark.parametrize("uses_logits", [False, True])
def test_logits_that_are_returned_take_no_gradient_of_zeros(uses_logits, device):
    def loss_of(run):
        output = run(**batch)
        logits.append(output.logits)
        return output.loss + output.logits.sin().mean() if uses_logits else output.loss

    model, batch, logits = tiny_model("llama", device, num_hidden_layers=1), padded_batch(device), []
    run = compiled(model, None, fullgraph=True)
    assert_same(results_of(model, lambda _: loss_of(run)), results_of(model, loss_of), error_on(device))
    assert_same(*logits, error_on(device))
    assert logits[0].grad_fn.name().startswith("Fastops")


def test_the_trainer_finds_the_backend_by_name(device, tmp_path):
    if "fastops" not in torch.compiler.list_backends():
        pytest.skip("fastops is not installed, so it has no entry point")
    rows, losses = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 60, (8, 12))], []
    for backend in (None, "fastops"):
        torch.manual_seed(0)
        compiled(None)
        settings = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=device == "cpu", torch_compile_backend=backend, report_to=[], **settings
        )
        model = tiny_model("llama", num_hidden_layers=1)
        losses.append(transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=error_on(device)) and "mlp" in rewrites()


@pytest.mark.parametrize("door", ["backend", "patch"])
def test_a_cache_serves_only_this_version(door, device, tmp_path, monkeypatch):
    def hits():
        counters.clear()
        with torch.compiler.config.patch(cache_key_tag="the user's"):
            torch.compiler.reset()
            run = compiled(model, None) if door == "backend" else torch.compile(model)
            run(torch.ones(2, 8, device=device)).sum().backward()
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = torch.nn.Linear(8, 8, device=device)
    if door == "patch":
        fastops.patch(model)
    assert hits() == (0, 0) and hits() == (1, 2)
    for module in (cache_key, entry):
        monkeypatch.setattr(module, "source_digest", lambda: "another")
    assert hits() == (0, 0)


@pytest.mark.parametrize("backend_options", [True, {"inductor": False}], ids=str)
def test_compare_races_the_backend(backend_options, device):
    model = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True, device=device)
    x, weights = torch.randn(2, 4, 8, 64, device=device)
    compiled(None)
    result = fastops.compare(model, lambda model: (model(x) * weights).sum(), skip=["norm"], backend=backend_options)
    assert result.loss_difference < 10 * error_on(device) and result.gradient_difference < error_on(device)
    assert {"attention", "mlp"} <= {entry.what for entry in result.report.rewritten} and result.report.graphs == 1
    assert "norm is skipped" in str(result.report) and result.compiled.milliseconds > 0 and result.share_ours > 0
    assert "The default backend takes" in str(result) and model.self_attn.dropout == 0.1


def test_logits_that_accelerate_widens_after_autocast(device):
    def run(x, w, target):
        with torch.autocast(device, torch.bfloat16):
            logits = x @ w.T
            loss = torch.nn.functional.cross_entropy(logits, target)
        return logits.float(), loss / 2

    inputs = [normal(8, 16, dtype=torch.float32, device=device) for _ in range(2)]
    found = check(run, *inputs, torch.arange(8, device=device), how=partial(compiled, options=None), tolerance=2e-2)
    assert found == {"loss": 1}
