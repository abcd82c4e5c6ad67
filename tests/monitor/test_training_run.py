import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import fastops
from examples import cifar_resnet, gpt_lm, mnist_cnn
from fastops.checkpoint import CheckpointError
from fastops.data import Prefetcher
from fastops.monitor import RunError, TrainingRun
from fastops.monitor.history import History
from tests.data.samples import cifar_files, mnist_files, striped, write
from tests.examples.running import run_example

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.filterwarnings("ignore:.*where an official batch has")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_same_run(stopped, whole, steps):
    with np.load(stopped / "checkpoint.npz") as ours, np.load(whole / "checkpoint.npz") as theirs:
        # The examples seed only torch's generators, and use no other.
        names = [name for name in theirs if name.startswith(("model/", "optimizer/"))]
        assert names and [name for name in names if ours[name].tobytes() != theirs[name].tobytes()] == []
    first, second = histories = History(stopped), History(whole)
    for history in histories:
        history.poll()
    assert list(first.values["loss"].steps) == list(range(1, steps + 1))
    for name in ("loss", "learning_rate"):
        assert first.values[name].values == second.values[name].values


def small_arguments(example, folder, monkeypatch):
    """For six steps, in two epochs where there are any."""
    if example is gpt_lm:
        for run in (gpt_lm.CPU_RUN, gpt_lm.GPU_RUN):
            for key, value in {"batch": 2, "context_length": 16, "layers": 1, "width": 32, "heads": 1}.items():
                monkeypatch.setitem(run, key, value)
        monkeypatch.setattr(gpt_lm.GPT, "generate", lambda model, tokens, *_, **__: tokens)
        (folder / "text").write_text("to be, or not to be\n" * 20)
        return ["--steps", 6, "--data", folder / "text", "--encoding", "utf-8"]
    write(folder, mnist_files(*striped(10, 1, 28)) if example is mnist_cnn else cifar_files(*striped(10, 3, 32)))
    monkeypatch.setattr(example, "BATCH", -(-len(example.load(folder, "cpu")[0].images) // 3))
    monkeypatch.setitem(cifar_resnet.CPU_RUN, "width", 4)
    return ["--epochs", 2, "--data", folder]


@pytest.mark.parametrize("example", [gpt_lm, mnist_cnn, cifar_resnet], ids=lambda example: example.__name__)
def test_a_stopped_and_resumed_example_equals_a_whole_one(example, device, deterministic, tmp_path, monkeypatch):
    arguments, finish_step = small_arguments(example, tmp_path, monkeypatch), TrainingRun.finish_step

    def run(name, *more, stop_in_step=None):
        def interrupted(run, **values):
            if run.step + 1 == stop_in_step:
                signal.raise_signal(signal.SIGINT)
            finish_step(run, **values)

        monkeypatch.setattr(TrainingRun, "finish_step", interrupted)
        run_example(monkeypatch, example, *arguments, "--device", device, "--run-dir", tmp_path / name, *more)

    run("whole")
    for more, step in (([], 1), (["--resume"], 3), (["--resume"], 4), (["--resume"], 5)):
        with pytest.raises(KeyboardInterrupt):
            run("stopped", *more, stop_in_step=step)
        assert fastops.checkpoint.load(tmp_path / "stopped" / "checkpoint.npz", restore_random=False) == step
    for _ in range(2):  # The second has nothing left to do.
        run("stopped", "--resume")
        assert_same_run(tmp_path / "stopped", tmp_path / "whole", 6)


def saved_step(folder):
    path = folder / "checkpoint.npz"
    return fastops.checkpoint.load(path, restore_random=False) if path.exists() else None


@pytest.mark.parametrize(
    ("signals", "exception", "step"),
    [([signal.SIGTERM], SystemExit, 2), ([signal.SIGINT, signal.SIGINT], KeyboardInterrupt, None)],
)
def test_signals(tmp_path, signals, exception, step):
    handlers = [signal.getsignal(number) for number in signals]
    with pytest.raises(exception), TrainingRun(tmp_path, model=torch.nn.Linear(2, 2)) as run:
        run.finish_step(loss=1)
        for number in signals:
            signal.raise_signal(number)
        run.finish_step(loss=1)
    assert saved_step(tmp_path) == step and handlers == [signal.getsignal(number) for number in signals]


def test_a_forked_worker_can_still_be_terminated(tmp_path):
    with TrainingRun(tmp_path):
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        worker.start()
        worker.join()
    assert worker.exitcode == 128 + signal.SIGTERM


LOADERS = {
    "sampler": lambda sampler: DataLoader(range(20), 10, sampler=sampler),
    "batch sampler": lambda sampler: DataLoader(range(20), batch_sampler=BatchSampler(sampler, 10, False)),
    "whole batches": lambda sampler: DataLoader(torch.arange(20), None, sampler=BatchSampler(sampler, 10, False)),
    "prefetched": lambda sampler: Prefetcher(DataLoader(range(20), 10, sampler=sampler), "cpu"),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_distributed_sampler_shuffles_anew_in_each_epoch(kind):
    loader = LOADERS[kind](DistributedSampler(range(20), num_replicas=2, rank=0))
    first, second = TrainingRun(None).batches(loader, epochs=2)
    assert not torch.equal(first, second)


def test_a_crash_keeps_the_last_periodic_save(tmp_path):
    model = torch.nn.Linear(2, 2)
    weight = model.weight.detach().clone()
    with pytest.raises(KeyError), TrainingRun(tmp_path, save_seconds=0, model=model) as run:
        run.finish_step(loss=1)
        model.weight.detach().zero_()
        raise KeyError
    assert TrainingRun(tmp_path, resume=True, model=model).step == 1 and torch.equal(model.weight, weight)
    with pytest.raises(RunError, match="holds an earlier run"):
        TrainingRun(tmp_path, model=model)
    with pytest.raises(CheckpointError, match="No such file"):
        TrainingRun(tmp_path / "typo", resume=True, model=model)
    with pytest.raises(RunError, match="needs the run's folder"):
        TrainingRun(None, resume=True, model=model)


@pytest.mark.slow
def test_two_ranks_stop_together_and_resume_their_own_batches(tmp_path):
    command = [sys.executable, "-m", "tests.monitor.two_ranks", tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_same_run(tmp_path / "stopped", tmp_path / "whole", 6)
    with pytest.raises(CheckpointError, match="had 2 processes, and now has 1"):
        TrainingRun(tmp_path / "whole", resume=True, model=torch.nn.Linear(4, 1))
