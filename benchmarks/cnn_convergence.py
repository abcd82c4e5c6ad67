"""Trains an example's CNN and its plain-PyTorch twin from the same weights on the same batches, and compares them."""

import argparse
import sys
import time
from pathlib import Path

import torch

import fastops
from benchmarks.cnn_twin import plain_twin
from benchmarks.report import save_report
from examples import cifar_resnet, mnist_cnn

# The example, its model, its optimizer and its epochs.
RECIPES = {
    "mnist": (mnist_cnn, fastops.models.SmallCNN, "AdamW", mnist_cnn.EPOCHS),
    "cifar10": (cifar_resnet, fastops.models.CifarResNet, "SGD", cifar_resnet.GPU_RUN["epochs"]),
}


def compare(name: str, folder: Path, device: str, epochs: int | None = None) -> dict[str, tuple[float, float]]:
    """Each side's test accuracy, and its seconds."""
    example, make, optimizer_name, usual_epochs = RECIPES[name]
    training, test = example.load(folder, device)
    torch.manual_seed(0)
    model = make().to(device)
    sides = {
        "fastops": (model, fastops.optim, fastops.functional),
        "PyTorch": (plain_twin(model), torch.optim, torch.nn.functional),
    }
    results = {}
    for who, (network, optim, functional) in sides.items():
        torch.manual_seed(1)
        optimizer = getattr(optim, optimizer_name)(network.parameters(), fused=True, **example.OPTIMIZER)
        start = time.perf_counter()
        example.train(network, optimizer, functional.cross_entropy, training, epochs or usual_epochs)
        results[who] = example.accuracy(network, test), time.perf_counter() - start
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cnn_convergence", description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("data", type=Path, help="the data set's folder")
    parser.add_argument("--epochs", type=int, help="default: the example's")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for NAME.json")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    try:
        results = compare(
            arguments.name, arguments.data, "cuda" if torch.cuda.is_available() else "cpu", arguments.epochs
        )
    except fastops.data.DataError as error:
        sys.exit(f"cnn_convergence: {error}")
    for who, (accuracy, seconds) in results.items():
        print(f"{who}: {accuracy:.2%} in {seconds:.1f} s")
    sides = {who: {"accuracy": accuracy, "seconds": seconds} for who, (accuracy, seconds) in results.items()}
    save_report(arguments.out / f"{arguments.name}.json", {"epochs": arguments.epochs, **sides})


if __name__ == "__main__":
    main()
