"""Off CUDA there is no graph, but the warm-up, its undoing and the checks are the same."""

import copy

import pytest
import torch
from torch import nn

import fastops
from fastops.models import GPT, GPTConfig
from tests.patching.comparison import assert_same, patched_copy

OPTIMIZERS = {
    "AdamW": lambda p: fastops.optim.AdamW(p, lr=0.01, eps=1e-3, amsgrad=True, max_grad_norm=1.0),
    "SGD": lambda p: fastops.optim.SGD(p, lr=0.01, momentum=0.9, dampening=0.5),
    "RMSprop": lambda p: fastops.optim.RMSprop(p, lr=0.01, eps=1e-3, momentum=0.5),
    "8-bit AdamW": lambda p: fastops.optim.AdamW(p, lr=0.01, eps=1e-3, state_bits=8),
    "MuonAdamW": lambda p: fastops.optim.MuonAdamW([{"params": p[:1], "use_muon": True}, {"params": p[1:]}], eps=1e-3),
    "torch's SGD": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9),
    "torch's AdamW": lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-3, fused=True, capturable=p[0].is_cuda),
}


def small_cnn(device):
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)]
    return patched_copy(nn.Sequential(*layers)).to(device)


def batch_for(device, size=4):
    return torch.randn(size, 3, 6, 6, device=device), torch.randint(5, (size,), device=device)


def step_for(model, optimizer, zero_first=False):
    def step(images, labels):
        if zero_first:
            optimizer.zero_grad()
        loss = fastops.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if not zero_first:
            optimizer.zero_grad()
        return loss

    return step


def captured_cnn(device, **options):
    model = small_cnn(device)
    optimizer = fastops.optim.AdamW(model.parameters(), **options)
    return fastops.capture(step_for(model, optimizer), *batch_for(device), state=[model, optimizer]), model, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("earlier_steps", "zero_first"), [(0, False), (0, True), (2, True)])
def test_replays_equal_eager_steps(name, earlier_steps, zero_first, device):
    models = [first := small_cnn(device), copy.deepcopy(first)]
    optimizers = [OPTIMIZERS[name](list(model.parameters())) for model in models]
    step, eager = (step_for(*pair, zero_first) for pair in zip(models, optimizers, strict=True))
    for batch in [batch_for(device) for _ in range(earlier_steps)]:
        step(*batch), eager(*batch)
    before = copy.deepcopy(first.state_dict())
    captured = fastops.capture(step, *batch_for(device), state=[first, optimizers[0]])
    assert_same(first.state_dict(), before, 0)
    batches = [batch_for(device) for _ in range(3)]
    assert_same(*[torch.stack([run(*batch) for batch in batches]) for run in (captured, eager)])
    assert_same(*[model.state_dict() for model in models])


def test_state_that_awaits_its_conversion_to_8_bits_is_kept(device):
    models = [first := small_cnn(device), copy.deepcopy(first)]
    optimizers = [OPTIMIZERS["AdamW"](model.parameters()) for model in models]
    step, eager = (step_for(*pair) for pair in zip(models, optimizers, strict=True))
    step(*(batch := batch_for(device))), eager(*batch)
    for optimizer in optimizers:
        optimizer.param_groups[0]["state_bits"] = 8
    fastops.capture(step, *batch, state=[first, optimizers[0]])(*(batch := batch_for(device))), eager(*batch)
    assert_same(*[model.state_dict() for model in models])


def test_a_gpt_with_dropout_a_schedule_and_master_weights(device):
    start = GPT(GPTConfig(64, 16, layers=1, width=32, heads=2, dropout=0.2)).to(device, torch.bfloat16)
    batches = torch.randint(64, (4, 2, 3, 16), device=device)

    def train(is_captured):
        torch.manual_seed(1)
        model, lr = copy.deepcopy(start), torch.tensor(0.05, device=device)
        optimizer = fastops.optim.SGD(model.parameters(), lr=lr, momentum=0.9, master_weights=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(batch):
            (loss := model(batch["tokens"], batch["targets"])).backward()
            optimizer.step()
            optimizer.zero_grad()
            return {"loss": loss}

        first, *others = ({"tokens": tokens, "targets": targets} for tokens, targets in batches)
        step = fastops.capture(step, first, state=[model, optimizer]) if is_captured else step
        for batch in others:
            assert step(batch)["loss"].isfinite()
            schedule.step()
        moved = [optimizer.state[p]["master_weight"] - q for p, q in zip(model.parameters(), start.parameters())]  # noqa: B905
        return torch.cat([x.detach().flatten() for x in moved])

    captured, eager = train(True), train(False)
    assert (captured - eager).norm() <= 0.02 * eager.norm()  # Attention sums its gradients in no fixed order.


def test_a_scaler_a_tensor_and_gradients_that_accumulate(device):
    model, batch, calls = small_cnn(device), batch_for(device), torch.zeros((), device=device)
    optimizer = fastops.optim.SGD(model.parameters(), lr=0.0)
    scaler = torch.amp.GradScaler(device, init_scale=4.0, growth_interval=1)

    def step(images, labels):
        scaler.scale(fastops.functional.cross_entropy(model(images), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        calls.add_(1)

    (gradient,) = torch.autograd.grad(fastops.functional.cross_entropy(model(batch[0]), batch[1]), model[4].bias)
    captured = fastops.capture(step, *batch, state=[model, optimizer, scaler, calls])
    assert (scaler.get_scale(), calls.item()) == (4, 0)
    captured(*batch), captured(*batch)
    assert (scaler.get_scale(), calls.item()) == (16, 2)
    assert_same(model[4].bias.grad, (4 + 8) * gradient)


def test_a_replay_runs_no_python(gpu):
    calls, x = [], torch.ones(4, device="cuda")
    captured = fastops.capture(lambda x: (calls.append(1), fastops.functional.relu(x))[1], x, state=[])
    calls.clear()
    assert captured(3 * x).tolist() == [3] * 4 and not calls


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_patched_llama(is_packed, device):
    from tests.patching.language_models import packed_batch, padded_batch, tiny_model

    stock = tiny_model("llama", device, use_cache=False)
    model, batch = patched_copy(stock), (packed_batch if is_packed else padded_batch)(device)
    example = {key: value.flip(0) if torch.is_tensor(value) else value for key, value in batch.items()}

    def step(batch):
        model.zero_grad()
        model(**batch).loss.backward()

    fastops.capture(step, example, state=model)(batch)
    stock(**batch).loss.backward()
    assert_same(*[{name: p.grad for name, p in each.named_parameters()} for each in (model, stock)])


def test_a_batch_that_does_not_fit_is_refused_and_changes_nothing(device):
    captured, model, _ = captured_cnn(device)
    (images, labels), before = batch_for(device), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"input 0 is .* shape \(1, 3, 6, 6\); expected .* shape \(4, 3, 6, 6\)"):
        captured(*batch_for(device, 1))
    with pytest.raises(ValueError, match=r"input 1 is a torch\.int32 tensor"):
        captured(images, labels.int())
    with pytest.raises(TypeError, match="the form of the batch"):
        captured(images)
    assert_same(model.state_dict(), before, 0)
    assert captured(images.cpu(), labels.cpu()).isfinite()


def test_a_changed_constant_is_refused():
    captured = fastops.capture(torch.mul, torch.ones(2), 2, state=[])
    with pytest.raises(ValueError, match="input 1 is 3; expected 2"):
        captured(torch.ones(2), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, optimizer: optimizer.param_groups[0].update(lr=0.5), "'lr' in group 0 .* as a tensor"),
        (lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()), "the state of optimizer 0"),
        (lambda model, optimizer: optimizer.add_param_group({"params": torch.ones(1)}), "the number of groups"),
        (lambda model, optimizer: model.double(), "the memory of a parameter"),
    ],
)
def test_what_a_replay_cannot_follow_is_refused(change, message):
    captured, model, optimizer = captured_cnn("cpu")
    change(model, optimizer)
    with pytest.raises(RuntimeError, match=message):
        captured(*batch_for("cpu"))


def test_a_failed_capture_loses_nothing(device):
    model = small_cnn(device)
    before, optimizer = copy.deepcopy(model.state_dict()), fastops.optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match="AdamW that is missing from state"):
        fastops.capture(step_for(model, optimizer), *batch_for(device), state=model)
    assert_same(model.state_dict(), before, 0)
    assert not optimizer.state and all(parameter.grad is None for parameter in model.parameters())


def test_a_schedule_inside_the_step_is_refused_and_undone():
    model = small_cnn("cpu")
    optimizer = fastops.optim.SGD(model.parameters(), lr=torch.tensor(1.0))
    schedule, step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), step_for(model, optimizer)
    with pytest.raises(RuntimeError, match="step a scheduler between replays"):
        fastops.capture(lambda *x: (step(*x), schedule.step()), *batch_for("cpu"), state=[model, optimizer])
    assert optimizer.param_groups[0]["lr"] == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fastops.capture(None, state=[]), TypeError, "step is of type NoneType"),
        (lambda: fastops.capture(print, state=["model"]), TypeError, "an item of state is of type str"),
        (lambda: fastops.capture(print, object(), state=[]), TypeError, "an item of the batch is of type object"),
        (lambda: fastops.capture(print, state=torch.optim.Rprop([torch.ones(1)])), ValueError, "take one step"),
        (lambda: torch.autocast("cpu")(fastops.capture)(print, state=[]), RuntimeError, "enter it inside the step"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
