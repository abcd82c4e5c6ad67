"""When a TrainingRun saves, and what it refuses before any work is lost."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastops import checkpoint
from fastops.checkpoint import CheckpointError
from fastops.monitor import RunError, TrainingRun


class Part:
    """Has no state until it is given one."""

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


def saved_step(folder):
    path = folder / "checkpoint.npz"
    return checkpoint.load(path, restore_random=False) if path.exists() else None


def test_an_unsavable_part_is_refused_before_the_block(tmp_path):
    part = Part()
    part.state = {"schedule": print}
    with pytest.raises(CheckpointError, match="part/state/schedule"), TrainingRun(tmp_path, part=part):
        pytest.fail("the block began")
    with TrainingRun(None, part=part) as run:
        run.finish_step()


def test_a_state_that_the_first_step_makes_is_checked_then(tmp_path):
    part = Part()
    with TrainingRun(tmp_path, part=part) as run:
        part.state = print
        with pytest.raises(CheckpointError, match="part/state"):
            run.finish_step()
        part.state = 3
    assert saved_step(tmp_path) == 1


def test_a_lazy_module_is_saved_once_it_has_run(tmp_path):
    model = torch.nn.LazyLinear(2)
    with TrainingRun(tmp_path, model=model, optimizer=torch.optim.SGD(model.parameters())) as run:
        model(torch.ones(3))
        run.finish_step()
    assert checkpoint.load(tmp_path / "checkpoint.npz", model=torch.nn.Linear(3, 2)) == 1


@pytest.mark.parametrize("name", ["step", "ranks", "restore_random", "save_seconds"])
def test_a_part_cannot_take_one_of_the_runs_own_names(tmp_path, name):
    with pytest.raises(TypeError, match=name):
        TrainingRun(tmp_path, **{name: Part()})


def test_without_save_seconds_only_the_end_saves(tmp_path):
    with TrainingRun(tmp_path, save_seconds=None, profile_every=np.int64(5)) as run:
        run.finish_step()
        assert saved_step(tmp_path) is None
    assert saved_step(tmp_path) == 1


def test_an_earlier_run_at_home_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with TrainingRun("~/run") as run:
        run.finish_step()
    with pytest.raises(RunError, match="holds an earlier run"):
        TrainingRun("~/run")
    assert TrainingRun("~/run", resume=True).step == saved_step(tmp_path / "run") == 1


def weights_after_three_epochs(folder, *, resume=False, interrupt_in=None, crash_in=None):
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(4, 1), DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = TrainingRun(folder, resume=resume, save_seconds=0, model=model, optimizer=optimizer, scheduler=scheduler)
    with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError), run:
        for x in run.batches(loader, epochs=3):
            optimizer.zero_grad()
            model(torch.dropout(x, 0.5, True)).square().mean().backward()
            optimizer.step()
            if run.step + 1 == interrupt_in:
                signal.raise_signal(signal.SIGINT)
            if run.step + 1 == crash_in:
                raise ZeroDivisionError
            run.finish_step()
            if run.step % len(loader) == 0:
                run.record(validation=model(torch.randn(4)).sum())
                scheduler.step()
    return model.weight.detach()


@pytest.mark.parametrize("stop", [{"interrupt_in": 2}, {"crash_in": 3}], ids=["interrupted", "crashed"])
def test_what_follows_a_step_in_the_loops_body_is_saved_with_it(tmp_path, stop):
    weights_after_three_epochs(tmp_path / "stopped", **stop)
    assert saved_step(tmp_path / "stopped") == 2
    resumed = weights_after_three_epochs(tmp_path / "stopped", resume=True)
    assert torch.equal(resumed, weights_after_three_epochs(tmp_path / "whole"))


def test_a_loop_that_is_left_still_saves_and_stops(tmp_path):
    with pytest.raises(KeyboardInterrupt), TrainingRun(tmp_path) as run:
        for _ in run.batches(range(9), epochs=1):
            signal.raise_signal(signal.SIGINT)
            run.finish_step()
            break
        run.finish_step()
        pytest.fail("Ctrl-C was forgotten")
    assert saved_step(tmp_path) == 2


def test_a_thread_that_draws_the_batches_never_saves(tmp_path):
    with TrainingRun(tmp_path, save_seconds=0) as run, ThreadPoolExecutor(1) as thread:
        thread.submit(next, run.batches(range(9), epochs=1)).result()
        run.finish_step()
        assert saved_step(tmp_path) == 1


def test_a_type_error_from_a_parts_own_state_dict_names_the_file(tmp_path):
    part = Part()
    part.state_dict = lambda needed: None
    with pytest.raises(CheckpointError, match=r"cannot save .*a\.npz: .*needed"):
        checkpoint.save(tmp_path / "a.npz", step=1, part=part)
