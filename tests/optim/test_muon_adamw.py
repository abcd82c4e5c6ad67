"""One optimizer for a whole model."""

import copy

import pytest
import torch
from torch import nn

import fastops
from fastops import optim
from fastops.models import GPT, GPTConfig
from tests.optim.test_muon import ExactMuon, TorchMuon, assert_within_twice_torch_s_error, train
from tests.optim.test_optimizers import SCHEDULERS, make_schedule
from tests.optim.training import flattened, make_parameters, run
from tests.patching.language_models import tiny_model


def muon_s(model, **options):
    groups = optim.MuonAdamW(model, **options).param_groups
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    chosen = {id(p) for group in groups if group["use_muon"] for p in group["params"]}
    return [name.removesuffix(".weight") for name, p in model.named_parameters() if id(p) in chosen]


def small_model(device, dtype=torch.float32):
    return nn.Sequential(nn.Linear(12, 16), nn.LayerNorm(16), nn.Linear(16, 3)).to(device, dtype)


@pytest.mark.parametrize("tied", [False, True])
def test_a_gpt_s_embeddings_and_head_are_adamw_s(tied):
    model = GPT(GPTConfig(20, 8, 1, 16, 2, tie_embeddings=tied))
    blocks = [name.removesuffix(".weight") for name, p in model.blocks.named_parameters("blocks") if p.dim() == 2]
    assert muon_s(model) == blocks and len(blocks) == 4
    assert muon_s(model, exclude=[model.blocks[0].mlp, model.blocks[0].attention.out.weight]) == blocks[:1]


def test_what_is_hidden():
    shared = nn.Linear(4, 4)
    layers = {"conv": nn.Conv2d(4, 4, 3), "depthwise": nn.Conv2d(4, 4, 3, groups=4), "up": nn.ConvTranspose1d(4, 4, 2)}
    layers |= {"norm": nn.LayerNorm((4, 4)), "attention": nn.MultiheadAttention(4, 2), "gate": nn.Linear(4, 1)}
    layers |= {"shared": shared, "table": nn.Embedding(4, 4), "head": nn.Linear(4, 4), "after": nn.BatchNorm1d(4)}
    model = nn.ModuleDict(layers)
    model.table.weight, model.positions = shared.weight, nn.Parameter(torch.ones(4, 4))
    assert muon_s(model) == ["conv", "up", "attention.in_proj_weight", "attention.out_proj"]
    assert muon_s(nn.Linear(4, 4)) == []


def test_transformers_names_its_head():
    pytest.importorskip("transformers")
    model = tiny_model("llama", "cpu")
    model.extra = nn.Linear(4, 4)
    projections = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    assert muon_s(model) == [*projections, "extra"]


def test_it_equals_the_two_optimizers(backend):
    model = small_model(backend.device)
    twin, shared = copy.deepcopy(model), {"lr": 0.02, "weight_decay": 0.3, "eps": 1e-6}
    optimizer = optim.MuonAdamW(model, momentum=0.8, betas=(0.7, 0.9), **shared)
    hidden, *rest = twin.parameters()
    muon = optim.Muon([hidden], momentum=0.8, adjust_lr_fn="match_rms_adamw", **shared)
    adamw = optim.AdamW(rest, betas=(0.7, 0.9), **shared)
    for step in range(3):
        for mine, other in zip(run(optimizer, [step]), twin.parameters(), strict=True):
            other.grad = mine.grad
        muon.step(), adamw.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_clipping_takes_one_norm_over_both(backend):
    optimizer = optim.MuonAdamW(small_model(backend.device), max_grad_norm=1.0, momentum=0.9)
    parameters = run(optimizer, [0])
    gradients = flattened(p.grad for p in parameters)
    means = flattened(state.get("momentum_buffer", state.get("exp_avg")) for state in optimizer.state.values())
    torch.testing.assert_close(means, 0.1 * gradients / gradients.norm())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(16, 3, 7, 7), (24, 8, 1, 1), (8, 8, 3, 2), (6, 4, 5), (5, 2, 2, 3, 2)], ids=str)
def test_a_filter_is_the_matrix_of_its_output_channels(backend, shape, channels_last):
    filters = make_parameters(backend.device, shapes=[shape] * 2)
    if channels_last:
        filters[1].data = filters[1].data.movedim(1, -1).contiguous().movedim(-1, 1)
    train(lambda p, **kw: optim.MuonAdamW([{"params": p, "use_muon": True}], adjust_lr_fn=None, **kw), filters)
    shapes = [filters[0].flatten(1).shape] * 2
    theirs = train(TorchMuon, make_parameters(backend.device, shapes=shapes))
    exact = train(ExactMuon, make_parameters(backend.device, torch.float64, shapes))
    assert_within_twice_torch_s_error([x.flatten(1) for x in filters], theirs, exact)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_tensor_learning_rate_follows_a_schedule_as_a_float_does(device, kind):
    def trained(lr):
        optimizer = optim.MuonAdamW(copy.deepcopy(model), lr)
        advance = make_schedule(optimizer, kind)
        for step in range(6):
            parameters = run(optimizer, [step])
            advance()
        assert all(group["lr"] != 0.05 for group in optimizer.param_groups)
        return parameters

    model = small_model(device)
    torch.testing.assert_close(trained(torch.tensor(0.05, device=device)), trained(0.05))


def test_a_checkpoint_resumes_exactly_with_every_option(device, tmp_path):
    models = [small_model(device, torch.bfloat16) for _ in range(2)]
    whole, resumed = (optim.MuonAdamW(m, 0.02, stochastic_rounding=True, state_bits=8) for m in models)
    run(whole, range(2))
    fastops.checkpoint.save(tmp_path / "run.npz", step=2, model=models[0], optimizer=whole)
    fastops.checkpoint.load(tmp_path / "run.npz", model=models[1], optimizer=resumed)
    assert torch.equal(flattened(run(whole, range(2, 4))), flattened(run(resumed, range(2, 4))))
    assert resumed.state[models[1][0].weight].keys() == {"momentum_buffer", "step"}
    assert resumed.state[models[1][0].bias].keys() == {"exp_avg_8bit", "exp_avg_sq_8bit", "step"}


@pytest.mark.slow
def test_trainer_takes_it_and_resumes(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    start, data = tiny_model("llama", device), [{"input_ids": x, "labels": x} for x in torch.randint(5, 15, (8, 12))]

    def trained(checkpoint):
        model = copy.deepcopy(start)
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=device == "cpu", report_to=[], disable_tqdm=True, dataloader_pin_memory=False, **options
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        optimizers = optim.MuonAdamW(model, 0.01, state_bits=8), None
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(checkpoint)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert losses[-1] < losses[0]
        return model.state_dict()

    torch.testing.assert_close(trained(None), trained(str(tmp_path / "checkpoint-2")))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda m: optim.MuonAdamW(m.parameters()), TypeError, "params is a generator; expected the model itself"),
        (lambda m: optim.MuonAdamW(m, exclude=[nn.Linear(2, 2)]), ValueError, "an item of exclude is a Linear"),
        (lambda m: optim.MuonAdamW(m, exclude=["0"]), ValueError, "an item of exclude is a str"),
        (lambda m: optim.MuonAdamW(m, lr=-1), ValueError, "lr is -1"),
        (lambda m: optim.MuonAdamW(m, betas=(0.9, 1)), ValueError, "betas is"),
        (lambda m: optim.MuonAdamW(m, adjust_lr_fn="rms"), ValueError, "adjust_lr_fn is 'rms'"),
        (lambda m: optim.MuonAdamW([{"params": m.parameters(), "use_muon": True}]), ValueError, "the shape of a"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=f"fastops.optim.MuonAdamW: {message}"):
        make(small_model("cpu"))
