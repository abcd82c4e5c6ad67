"""The tests on real data look for `mnist` and `cifar10` in the folder that FASTOPS_DATA names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cnn_convergence import compare
from examples import cifar_resnet, mnist_cnn
from fastops.data import read_mnist
from tests.data.samples import cifar_files, mnist_files, striped, write
from tests.examples.running import run_example

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.filterwarnings("ignore:.*where an official batch has"), pytest.mark.slow]


def real_data(name):
    if "FASTOPS_DATA" not in os.environ or not (folder := Path(os.environ["FASTOPS_DATA"], name)).is_dir():
        pytest.skip(f"FASTOPS_DATA names no folder that holds {name}")
    return folder


def printed_accuracy(capsys):
    return float(re.search(r"test accuracy: (\S+)%", capsys.readouterr().out)[1])


def test_mnist_learns_stripes(device, tmp_path, monkeypatch, capsys):
    write(tmp_path, mnist_files(*striped(40, 1, 28)))
    monkeypatch.setattr(mnist_cnn, "BATCH", 10)
    run_example(monkeypatch, mnist_cnn, "--data", tmp_path, "--epochs", 6, "--device", device)
    assert printed_accuracy(capsys) > 90


def test_cifar_learns_colours(device, tmp_path, monkeypatch, capsys):
    images, labels = striped(20, 3, 32)
    images[range(20), labels % 3] = 255  # A crop would move the stripes.
    write(tmp_path, cifar_files(images, labels % 3))
    monkeypatch.setitem(cifar_resnet.CPU_RUN, "width", 4)
    monkeypatch.setattr(cifar_resnet, "PEAK_LEARNING_RATE", 0.05)
    run_example(monkeypatch, cifar_resnet, "--data", tmp_path, "--epochs", 30, "--device", device)
    assert printed_accuracy(capsys) > 90


@pytest.mark.parametrize("example", [mnist_cnn, cifar_resnet])
def test_no_epochs_gets_one_line(tmp_path, monkeypatch, example):
    with pytest.raises(SystemExit, match="--epochs must be at least 1"):
        run_example(monkeypatch, example, "--data", tmp_path, "--epochs", 0)


@pytest.mark.parametrize("name", ["mnist_cnn", "cifar_resnet"])
def test_a_missing_data_set_gets_one_line(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--data", "no where"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch(f"{name}: no where: no such folder; .*\n", result.stderr)


def test_reads_the_real_mnist():
    images, labels = read_mnist(real_data("mnist"))
    assert images.shape == (60000, 1, 28, 28) and labels.bincount()[1] == 6742
    assert images.sum() / images.numel() / 255 == pytest.approx(mnist_cnn.NORMALIZATION["mean"], abs=1e-4)


@pytest.mark.parametrize(("name", "least"), [("mnist", 0.98), ("cifar10", 0.90)])
def test_learns_real_data_as_well_as_its_twin(gpu, name, least):
    (ours, _), (plain, _) = compare(name, real_data(name), "cuda").values()
    assert ours > least and abs(ours - plain) < 0.01
