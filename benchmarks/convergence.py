"""Trains a GPT and its plain-PyTorch twin from the same weights on the same batches, and compares them."""

import argparse
from pathlib import Path

import torch

import fastops
from benchmarks.twin import PlainGPT
from examples.gpt_lm import Corpus, evaluate, learning_rate, mixed_precision, random_batch, read_text
from fastops.models import GPT, GPTConfig

BATCH, LENGTH = 64, 256


def validation_loss_after(steps: int, model: torch.nn.Module, corpus: Corpus) -> float:
    is_ours = isinstance(model, GPT)
    optimizer = (fastops.optim if is_ours else torch.optim).AdamW(
        model.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True
    )
    torch.manual_seed(1)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps)
        with mixed_precision(corpus.training.device):
            loss = model(*random_batch(corpus.training, BATCH, LENGTH))
        loss.backward()
        (fastops.optim if is_ours else torch.nn.utils).clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return evaluate(model, corpus.validation, LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("data", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    corpus = Corpus(read_text(arguments.data), torch.device("cuda"))
    for options in ({"style": "gpt2"}, {"style": "llama", "kv_heads": 2}):
        torch.manual_seed(0)
        model = GPT(GPTConfig(len(corpus.alphabet), LENGTH, layers=4, width=256, heads=4, **options)).cuda()
        ours, plain = (validation_loss_after(arguments.steps, each, corpus) for each in (model, PlainGPT(model)))
        print(f"{options['style']}: fastops {ours:.4f}, PyTorch {plain:.4f}, difference {ours - plain:+.4f}")


if __name__ == "__main__":
    main()
