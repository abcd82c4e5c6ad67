"""Turns a Python function into one CUDA kernel, prints the kernel, and checks it against PyTorch."""

import argparse
import time

import torch
from torch import Tensor

import fastops


def snake(x: Tensor, frequency: Tensor, strength: float) -> Tensor:
    """A periodic activation, with a frequency to learn for each channel."""
    return x + strength * torch.sin(frequency * x) ** 2 / frequency


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backward", action="store_true", help="print the gradient's kernels too")
    arguments = parser.parse_args()

    fused = fastops.fuse(snake)
    frequency = torch.linspace(1, 2, 256, device=arguments.device, requires_grad=True)
    x = torch.randn(1000, 256, device=arguments.device, requires_grad=True)
    print(fused.source(x, frequency, 0.5))
    if arguments.backward:
        print(fused.backward_source(x, frequency, 0.5))

    # Only the first call compiles: sizes and numbers are arguments of the kernel.
    for rows, strength in ((1000, 0.5), (333, 0.9)):
        start = time.perf_counter()
        y = fused(x[:rows], frequency, strength)
        difference = (y - snake(x[:rows], frequency, strength)).abs().max().item()
        elapsed = time.perf_counter() - start
        print(f"{rows} rows on {arguments.device}: within {difference:.0e} of PyTorch, in {elapsed * 1e3:.1f} ms")

    ours, theirs = (torch.autograd.grad(f(x, frequency, 0.5).mean(), (x, frequency)) for f in (fused, snake))
    torch.testing.assert_close(ours, theirs)
    print("The gradients agree too.")


if __name__ == "__main__":
    main()
