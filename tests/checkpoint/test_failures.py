import resource
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import fastops
from fastops.checkpoint import CheckpointError, archive, load, save
from tests.checkpoint.parts import make_parts, state_of, train


@pytest.fixture
def path(tmp_path):
    train(2, **(parts := make_parts()))
    save(tmp_path / "run.npz", step=2, **parts)
    return tmp_path / "run.npz"


def assert_refused(path, message, **changes):
    train(1, **(parts := make_parts(seed=1)))
    parts |= changes
    before, random_state = state_of(parts), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=rf"cannot load \S+run.npz: .*{message}"):
        load(path, **parts)
    assert state_of(parts) == before and torch.equal(torch.get_rng_state(), random_state)


def test_a_killed_save_leaves_the_previous_one_and_the_next_clears_up(path):
    program = """
import os, sys, numpy, torch, fastops
write = numpy.lib.format.write_array
numpy.lib.format.write_array = lambda f, a, **k: (write(f, a, **k), a.size > 9999 and os.kill(os.getpid(), 9))
fastops.checkpoint.save(sys.argv[1], step=9, model=torch.nn.Linear(200, 200))
"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert load(path, **make_parts()) == 2 and len(list(path.parent.iterdir())) == 2
    save(path, step=3)
    assert list(path.parent.iterdir()) == [path]


def test_running_out_of_room_leaves_the_previous_one(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot save \S+run.npz: File too large"):
            save(path, step=9, model=torch.nn.Linear(200, 200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load(path, **make_parts()) == 2 and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_stored_is_named(path):
    parts = make_parts()
    parts["optimizer"].param_groups[0]["hook"] = print
    with pytest.raises(CheckpointError, match="optimizer/param_groups/0/hook is a builtin_function"):
        save(path, step=9, **parts)
    with pytest.raises(CheckpointError, match=r"model/weight is a Tensor .*meta"):
        save(path, step=9, model=torch.nn.Linear(2, 2, device="meta"))
    with pytest.raises(TypeError, match="model is a OrderedDict; expected an object with state_dict"):
        save(path, step=9, model=parts["model"].state_dict())
    assert load(path) == 2


def write_npz(path, **arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "it is truncated"),
        (lambda path: path.write_text("text"), "not an .npz file"),
        (lambda path: torch.save({}, path), "written by torch.save"),
        (lambda path: write_npz(path, x=np.ones(2)), "no fastops manifest"),
        (lambda path: write_npz(path, manifest=np.array([{}])), "Object arrays cannot be loaded"),
        (lambda path: archive.write(path, {"version": 2}, {}), "version 2, and this fastops reads up to 1"),
        (lambda path: save(path, step=1, model=make_parts()["model"]), "it has no optimizer, only model"),
    ],
)
def test_a_bad_file_names_its_cause_and_changes_nothing(path, spoil, message):
    spoil(path)
    assert_refused(path, message)


def test_a_flipped_bit_is_caught_or_harmless(path):
    data, parts = path.read_bytes(), make_parts()
    load(path, **parts)
    expected, caught = state_of(parts), 0
    with zipfile.ZipFile(path) as file:
        weight = file.getinfo("model/0.weight.npy").header_offset
    for place in [*range(0, len(data), 211), *range(weight, weight + 240, 3), *range(len(data) - 90, len(data), 2)]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        try:
            load(path, **parts)
        except CheckpointError:
            caught += 1
        assert state_of(parts) == expected
    assert caught > 100


def changed_model(index, layer):
    model = make_parts(seed=1)["model"]
    model[index] = layer.bfloat16()
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"model": changed_model(2, torch.nn.Linear(4, 5))}, r"2.weight is bfloat16 \[4, 4\] in the file"),
        (lambda: {"model": changed_model(1, torch.nn.ReLU())}, "has 1.weight, which the model lacks.*and 2 more"),
        (lambda: {"model": make_parts()["model"].append(torch.nn.PReLU())}, "the file lacks 3.weight"),
        (lambda: {"model": make_parts()["model"].float()}, r"in the file, and float32 \[4, 4\] here"),
        (lambda: {"optimizer": fastops.optim.SGD([torch.ones(1)])}, "class is AdamW in the file, and SGD here"),
        (lambda: {"optimizer": fastops.optim.AdamW([torch.ones(1)])}, r"have \[5\] parameters in the file"),
        (lambda: {"optimizer": fastops.optim.AdamW([torch.ones(4) for _ in range(5)])}, "parameter 0 of group 0"),
    ],
)
def test_a_mismatch_names_its_cause_and_changes_nothing(path, change, message):
    assert_refused(path, message, **change())


def test_different_weights_do_not_go_into_a_tied_one(path):
    save(path, step=1, **make_parts(tied=False))
    assert_refused(path, "0.weight and 2.weight are tied here, but differ in the file")


def test_a_part_that_refuses_its_state_undoes_the_others(path):
    class MultiStepLR:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if state:
                raise ValueError("not today")

    assert_refused(path, "its scheduler was refused: not today", scheduler=MultiStepLR())


@pytest.mark.parametrize("entry", ["manifest.npy", "model/0.weight.npy"])
@pytest.mark.parametrize("shape", [(10**6,), (2**50,), (2**80,), (2**32, 2**32), (0, 2**80), (-1,)], ids=str)
def test_a_shape_that_the_file_cannot_hold_is_damage(path, entry, shape):
    with zipfile.ZipFile(path) as file:
        entries = {name: file.read(name) for name in file.namelist() if name != entry}
    with zipfile.ZipFile(path, "w") as file:
        for name, data in entries.items():
            file.writestr(name, data)
        with file.open(entry, "w") as array:
            np.lib.format.write_array_header_2_0(array, {"descr": "<u2", "fortran_order": False, "shape": shape})
            array.write(bytes(32))
    assert_refused(path, "it is damaged")


def test_running_out_of_memory_is_not_called_damage(path, monkeypatch):
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: np.empty(2**60, np.uint8))
    assert_refused(path, "it does not fit in memory")
