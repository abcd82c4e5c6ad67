"""Trains a nine-layer ResNet on CIFAR-10 in mixed precision, and prints its test accuracy."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import fastops
from fastops.checkpoint import CheckpointError
from fastops.data import DataError, ImageBatches, read_cifar10
from fastops.monitor import RunError, TrainingRun

if __package__:
    from . import resuming
else:
    import resuming

# A CPU gets a narrower model, and fewer epochs.
GPU_RUN = {"epochs": 30, "width": 64}
CPU_RUN = {"epochs": 2, "width": 16}
BATCH, PEAK_LEARNING_RATE, WARM_UP = 512, 0.4, 0.2
NORMALIZATION = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2470, 0.2435, 0.2616)}
OPTIMIZER = {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}


def load(folder: Path, device: str, download: bool = False) -> tuple[ImageBatches, ImageBatches]:
    has_bfloat16 = device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0)
    options = {**NORMALIZATION, "device": device, "dtype": torch.bfloat16 if has_bfloat16 else torch.float32}
    augmentation = {"shuffle": True, "crop_padding": 4, "flip": True}
    training = ImageBatches(*read_cifar10(folder, "train", download=download), BATCH, **augmentation, **options)
    return training, ImageBatches(*read_cifar10(folder, "test", download=download), BATCH, **options)


def precision_of(images: Tensor) -> torch.autocast:
    return torch.autocast(images.device.type, torch.bfloat16, enabled=images.dtype == torch.bfloat16)


def learning_rate(progress: float) -> float:
    """One cycle: straight up to the peak, and straight down to zero."""
    return PEAK_LEARNING_RATE * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    cross_entropy: Callable[..., Tensor],
    batches: ImageBatches,
    epochs: int,
    run_dir: Path | None = None,
    resume: bool = False,
) -> None:
    steps = epochs * len(batches)
    run = TrainingRun(run_dir, resume=resume, unit="images", model=model, optimizer=optimizer)
    resuming.hold_to_data(optimizer, batches.images, batches.labels)
    with run:
        progress = tqdm(run.batches(batches, epochs), "training", steps, unit="step", initial=run.step)
        for images, labels in progress:
            optimizer.param_groups[0]["lr"] = learning_rate((run.step + 0.5) / steps)
            with precision_of(images):
                loss = cross_entropy(model(images), labels, label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.finish_step(loss=loss, items=len(images))
            if images.is_cpu or run.step % len(batches) == 0:  # Reading the loss waits for the GPU.
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def accuracy(model: torch.nn.Module, batches: ImageBatches) -> float:
    model.eval()
    correct = 0
    for images, labels in batches:
        with precision_of(images):
            correct += (model(images).argmax(1) == labels).sum()
    return int(correct) / len(batches.labels)


def main() -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", required=True, help="the binary batches, or their archive")
    parser.add_argument("--download", action="store_true", help="fetch the archive into DIR if need be (170 MB)")
    parser.add_argument("--epochs", type=int, metavar="N", help="default: 30 on a GPU, 2 on the CPU")
    parser.add_argument("--device", choices=devices, default=devices[0], help=f"default: {devices[0]}")
    TrainingRun.add_arguments(parser)
    arguments = parser.parse_args()
    run = CPU_RUN if arguments.device == "cpu" else GPU_RUN
    epochs = run["epochs"] if arguments.epochs is None else arguments.epochs
    if epochs < 1:
        sys.exit("cifar_resnet: --epochs must be at least 1")

    torch.manual_seed(0)
    training, test = load(arguments.data, arguments.device, arguments.download)
    model = fastops.models.CifarResNet(width=run["width"]).to(arguments.device)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{size / 1e6:.2f}M parameters, {len(training.images):,} training images, on {arguments.device}")
    optimizer, start = fastops.optim.SGD(model.parameters(), **OPTIMIZER), time.perf_counter()
    train(model, optimizer, fastops.functional.cross_entropy, training, epochs, arguments.run_dir, arguments.resume)
    print(f"test accuracy: {accuracy(model, test):.2%}, after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    try:
        main()
    except (CheckpointError, DataError, RunError, fastops.BuildError) as error:
        sys.exit(f"cifar_resnet: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
