"""Trains a small CNN on MNIST, and prints its test accuracy."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

import fastops
from fastops.checkpoint import CheckpointError
from fastops.data import DataError, ImageBatches, read_mnist
from fastops.monitor import RunError, TrainingRun

if __package__:
    from . import resuming
else:
    import resuming

EPOCHS, BATCH = 1, 128
NORMALIZATION = {"mean": 0.1307, "std": 0.3081}
OPTIMIZER = {"lr": 2e-3, "weight_decay": 0.05}


def load(folder: Path, device: str, download: bool = False) -> tuple[ImageBatches, ImageBatches]:
    training, test = (read_mnist(folder, split, download=download) for split in ("train", "test"))
    return (
        ImageBatches(*training, BATCH, shuffle=True, device=device, **NORMALIZATION),
        ImageBatches(*test, 1000, device=device, **NORMALIZATION),
    )


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    cross_entropy: Callable[..., torch.Tensor],
    batches: ImageBatches,
    epochs: int,
    run_dir: Path | None = None,
    resume: bool = False,
) -> None:
    steps = epochs * len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
    run = TrainingRun(run_dir, resume=resume, unit="images", model=model, optimizer=optimizer, schedule=schedule)
    resuming.hold_to_data(optimizer, batches.images, batches.labels)
    with run:
        for images, labels in tqdm(run.batches(batches, epochs), "training", steps, unit="step", initial=run.step):
            loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            run.finish_step(loss=loss, items=len(images))


@torch.no_grad()
def accuracy(model: torch.nn.Module, batches: ImageBatches) -> float:
    model.eval()
    return torch.cat([model(images).argmax(1) == labels for images, labels in batches]).float().mean().item()


def main() -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", required=True, help="the four IDX files, gzipped or not")
    parser.add_argument("--download", action="store_true", help="fetch missing files into DIR (12 MB)")
    parser.add_argument("--epochs", type=int, metavar="N", default=EPOCHS, help=f"default: {EPOCHS}")
    parser.add_argument("--device", choices=devices, default=devices[0], help=f"default: {devices[0]}")
    TrainingRun.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        sys.exit("mnist_cnn: --epochs must be at least 1")

    torch.manual_seed(0)
    training, test = load(arguments.data, arguments.device, arguments.download)
    model = fastops.models.SmallCNN().to(arguments.device)
    print(f"{len(training.images):,} training images, on {arguments.device}")
    optimizer, start = fastops.optim.AdamW(model.parameters(), **OPTIMIZER), time.perf_counter()
    cross_entropy = fastops.functional.cross_entropy
    train(model, optimizer, cross_entropy, training, arguments.epochs, arguments.run_dir, arguments.resume)
    print(f"test accuracy: {accuracy(model, test):.2%}, after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    try:
        main()
    except (CheckpointError, DataError, RunError, fastops.BuildError) as error:
        sys.exit(f"mnist_cnn: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
