import pytest
import torch

from examples import cifar_resnet, gpt_lm, mnist_cnn, resuming
from fastops import checkpoint
from fastops.monitor import RunError
from tests.data.samples import cifar_files, mnist_files, striped, write
from tests.examples.running import run_example

pytestmark = pytest.mark.filterwarnings("ignore:.*where an official batch has")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs an example on the data of that seed, and gives the step of its checkpoint."""
    monkeypatch.setattr(gpt_lm.GPT, "generate", lambda model, tokens, *_, **__: tokens)
    monkeypatch.setitem(cifar_resnet.CPU_RUN, "width", 4)

    def run(example, seed, steps, *flags):
        torch.manual_seed(seed)
        if example is gpt_lm:
            (tmp_path / "data").write_text(["abcd", "abdc", "efgh"][seed] * 60)
            flags += ("--steps", steps, "--encoding", "utf-8")
        else:
            files = mnist_files(*striped(10, 1, 28)) if example is mnist_cnn else cifar_files(*striped(10, 3, 32))
            write(tmp_path / "data", files)
            flags += ("--epochs", steps)
        run_example(monkeypatch, example, "--data", tmp_path / "data", "--run-dir", tmp_path, "--device", "cpu", *flags)
        return checkpoint.load(tmp_path / "checkpoint.npz")

    return run


@pytest.mark.parametrize("example", [gpt_lm, mnist_cnn, cifar_resnet], ids=lambda example: example.__name__)
def test_a_run_resumes_only_on_its_own_data(train, tmp_path, example):
    train(example, 0, 1)
    before = {name: (tmp_path / name).read_bytes() for name in ("checkpoint.npz", "log.jsonl")}
    for other in (1, 2):
        with pytest.raises(RunError, match="began on other data"):
            train(example, other, 2, "--resume")
    assert before == {name: (tmp_path / name).read_bytes() for name in before}
    assert train(example, 0, 2, "--resume") == 2


def test_a_checkpoint_without_a_digest_resumes(train, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(resuming, "hold_to_data", lambda *_: None)
        train(gpt_lm, 0, 1)
    assert train(gpt_lm, 0, 2, "--resume") == 2
