import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import fastops
from fastops.checkpoint import load, save
from tests.checkpoint.parts import make_parts, state_of, train


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_resumed_run_equals_a_whole_one(device, tmp_path):
    whole = make_parts(device)
    train(3, **whole)
    save(tmp_path / "new" / "run.npz", step=3, **whole, scaler=None)
    train(4, **whole)
    resumed = make_parts(device, seed=1)
    assert load(tmp_path / "new" / "run.npz", **resumed, scaler=None) == 3
    train(4, **resumed)
    assert state_of(resumed) == state_of(whole) and resumed["model"][0].weight is resumed["model"][2].weight


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_moves_between_devices(gpu, tmp_path, source, target):
    saved, loaded = make_parts(source), make_parts(target, seed=1)
    train(2, **saved)
    save(tmp_path / "run.npz", step=2, **saved)
    load(tmp_path / "run.npz", **loaded)
    assert state_of(loaded) == state_of(saved)
    assert {value.device.type for state in loaded["optimizer"].state.values() for value in state.values()} == {target}
    train(1, **loaded)


def test_opens_version_1():
    """Every release must pass this. Never write the file again: add one for a new version."""
    parts = make_parts()
    assert load(Path(__file__).parent / "version1" / "checkpoint.npz", **parts) == 3
    model, optimizer, scheduler = parts.values()
    assert model[2].weight[0].tolist() == [0.0164794921875, -0.28125, 0.138671875, 0.1376953125]
    state = optimizer.state[model[0].weight]
    assert (state["master_weight"][0, 0].item(), state["step"].item()) == (0.016467314213514328, 3)
    assert scheduler.milestones == Counter([2, 5]) and scheduler.get_last_lr() == [0.001]
    assert (random.random(), np.random.rand(), torch.rand(()).item()) == (
        0.2550690257394217,
        0.30233257263183977,
        0.564324140548706,
    )


def test_numpy_opens_it_and_finds_a_tied_weight_once(tmp_path):
    model = make_parts()["model"]
    save(tmp_path / "run.npz", step=0, model=model)
    with np.load(tmp_path / "run.npz", allow_pickle=False) as file:
        arrays = dict(file)
    assert "model/2.weight" not in arrays
    assert ((arrays["model/0.weight"].astype(np.uint32) << 16).view(np.float32) == model[0].weight.tolist()).all()
    untied = make_parts(seed=1, tied=False)["model"]
    load(tmp_path / "run.npz", model=untied)
    assert state_of({"model": untied}) == state_of({"model": model})


def test_state_keeps_its_types_and_layouts(tmp_path):
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex64, torch.int64, torch.bool)
    tensors = [torch.randn(shape).to(dtype) for dtype in dtypes for shape in ((), (0, 2), (3,))]
    tensors.append(torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    state = {
        1: (2**70, -math.inf, None),
        "1": tensors,
        "tuple": {"float": "é\n"},
        "a/b": tensors[2] + 1,
        "a": {"b": -tensors[2]},
    }
    save(tmp_path / "run", step=0, state=Holder(state))
    load(tmp_path / "run", state=(holder := Holder()))
    assert state_of({"state": holder}) == state_of({"state": Holder(state)})
    assert holder.state["1"][-1].stride() == tensors[-1].stride()


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], 10),
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [3]
        ),
        lambda optimizer: torch.amp.GradScaler("cpu", init_scale=optimizer.defaults["lr"]),
    ],
)
def test_torch_s_own_parts(tmp_path, make):
    parts = [{"part": make(torch.optim.SGD([torch.zeros(1)], lr=lr))} for lr in (0.1, 0.2)]
    assert state_of(parts[0]) != state_of(parts[1])
    save(tmp_path / "run.npz", step=0, **parts[0])
    load(tmp_path / "run.npz", **parts[1])
    assert state_of(parts[0]) == state_of(parts[1])


def test_a_compiled_model_and_torch_s_optimizer_take_it(tmp_path):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    (ours := fastops.optim.AdamW(model.parameters())).step()
    theirs = torch.optim.AdamW(other.parameters())
    save(tmp_path / "run.npz", step=1, model=torch.compile(model), optimizer=ours)
    random_state = torch.manual_seed(5).get_state()
    load(tmp_path / "run.npz", model=other, optimizer=theirs, restore_random=False)
    assert torch.equal(other.weight, model.weight) and theirs.state[other.weight]["step"] == 1
    assert torch.equal(torch.get_rng_state(), random_state)
