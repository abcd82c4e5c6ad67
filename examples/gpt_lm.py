"""Trains a character-level GPT, then prints its validation loss, its speed and a sample."""

import argparse
import math
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import fastops
from fastops.checkpoint import CheckpointError
from fastops.models import GPT, GPTConfig
from fastops.monitor import RunError, TrainingRun

if __package__:
    from . import ranks, resuming
else:
    import ranks
    import resuming

# A GPU gets a larger model, and more steps.
GPU_RUN = {"steps": 1000, "batch": 64, "context_length": 256, "layers": 6, "width": 384, "heads": 6}
CPU_RUN = {"steps": 300, "batch": 16, "context_length": 64, "layers": 2, "width": 96, "heads": 3}
PEAK_LEARNING_RATE = 1.5e-3
SHORTEST_TEXT = 200
OPTIMIZERS = ("adamw", "muon")
RECIPES, FLOAT8_SIZES = ("tensorwise", "rowwise"), {"width": 768, "heads": 12}  # Narrower layers gain nothing from FP8.


def read_text(path: Path, encoding: str | None = None) -> str:
    """Without an `encoding`, chardet says which it is. Any line ends will do."""
    data = Path(os.path.expanduser(path)).read_bytes()
    if encoding is None:
        import chardet  # The built-in text does without it.

        found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
        if (encoding := found["encoding"]) is None:
            raise ValueError("it is not a text file; if it is one, name its --encoding")
        print(f"{path} is read as {encoding}; --encoding names another.", file=sys.stderr)
    text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
    if not text.strip():
        raise ValueError("it is empty")
    if len(text) < SHORTEST_TEXT:
        raise ValueError(f"it has {len(text)} characters, and training needs at least {SHORTEST_TEXT}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def chosen_text(program: str, arguments: argparse.Namespace) -> str:
    """That of --data and --encoding. If there is none to be had, the program ends with one line."""
    try:
        return read_text(arguments.data, arguments.encoding) if arguments.data else "\n".join(topics.values())
    except ImportError:
        sys.exit(f"{program}: name the text's --encoding, or have it detected: pip install chardet")
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"{program}: cannot train on {arguments.data}: {getattr(error, 'strerror', error)}")


class Corpus:
    """A text as character ids. The last tenth is held out."""

    def __init__(self, text: str, device: torch.device) -> None:
        self.alphabet = sorted(set(text))
        ids = {character: index for index, character in enumerate(self.alphabet)}
        tokens = torch.tensor([ids[character] for character in text], device=device)
        self.training, self.validation = tokens.tensor_split([len(text) * 9 // 10])


def random_batch(tokens: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    starts = torch.randint(len(tokens) - length, (batch,), device=tokens.device)
    windows = tokens.unfold(0, length + 1, 1)[starts]
    return windows[:, :-1], windows[:, 1:]


def mixed_precision(device: torch.device) -> torch.autocast:
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def learning_rate(step: int, steps: int) -> float:
    """A linear warm-up over a tenth of the run, and a cosine decay to a tenth of the peak."""
    warm_up = min(1.0, (step + 1) / (0.1 * steps))
    return PEAK_LEARNING_RATE * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def make_optimizer(name: str, model: torch.nn.Module, **options: Any) -> torch.optim.Optimizer:
    """Muon takes the hidden matrices, and leaves the rest to AdamW. Its updates are scaled to AdamW's size."""
    options |= {"betas": (0.9, 0.99), "weight_decay": 0.1}
    if name == "muon":
        return fastops.optim.MuonAdamW(model, **options)
    return fastops.optim.AdamW(model.parameters(), **options)


def train(
    model: torch.nn.Module,
    tokens: Tensor,
    steps: int,
    batch: int,
    length: int,
    run_dir: Path | None,
    resume: bool,
    alphabet: str = "",
    optimizer_name: str = "adamw",
) -> float:
    """Returns tokens per second, not counting the first of several steps, which may build kernels."""
    optimizer = make_optimizer(optimizer_name, model)
    tokens_per_step = ranks.count() * batch * length
    run = TrainingRun(run_dir, resume=resume, unit="tokens", model=model, optimizer=optimizer)
    resuming.hold_to_data(optimizer, tokens, alphabet)
    with run:
        remaining, timed_steps, start = range(run.step, steps), 0, time.perf_counter()
        progress = tqdm(remaining, "training", steps, unit="step", initial=run.step, disable=not ranks.is_first())
        for step in progress:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, steps)
            with mixed_precision(tokens.device):
                loss = model(*random_batch(tokens, batch, length))
            loss.backward()
            norm = fastops.optim.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            run.finish_step(loss=loss, gradient_norm=norm, items=tokens_per_step)
            timed_steps += 1
            if step % 20 == 0 or step == steps - 1:  # Reading the loss waits for the GPU.
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if step == remaining[0] and len(remaining) > 1:
                timed_steps, start = 0, time.perf_counter()
        return timed_steps * tokens_per_step / (time.perf_counter() - start)


@torch.no_grad()
def evaluate(model: torch.nn.Module, tokens: Tensor, length: int) -> float:
    windows = tokens.unfold(0, length + 1, length)
    model.eval()  # which leaves the balancing loss out
    with mixed_precision(tokens.device):
        totals = [model(part[:, :-1], part[:, 1:]) * len(part) for part in windows.split(64)]
    return float(sum(totals)) / len(windows)


def choose_device(name: str | None) -> torch.device:
    if name is None:
        if not torch.cuda.is_available():
            print("No GPU was found, so a small model trains on the CPU, on plain PyTorch implementations.")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in available:
        sys.exit(f"gpt_lm: there is no device {name!r}; this machine has {', '.join(available)}")
    return torch.device(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, metavar="N", help="default: 1000 on a GPU, 300 on the CPU")
    parser.add_argument("--data", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--encoding", metavar="NAME", help="of FILE, such as utf-8; default: detected")
    parser.add_argument("--device", metavar="D", help="default: cuda if there is a GPU, otherwise cpu")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw")
    parser.add_argument("--experts", type=int, metavar="N", help="make each MLP a mixture, of which a token gets two")
    parser.add_argument("--float8", nargs="?", const=True, choices=RECIPES, help="train a wider model in FP8")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun: shard the model; the default is DDP")
    TrainingRun.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        sys.exit("gpt_lm: --steps must be at least 1")
    if arguments.experts is not None and arguments.experts < 2:
        sys.exit("gpt_lm: --experts must be at least 2")
    text = chosen_text("gpt_lm", arguments)

    torch.manual_seed(0)
    device = ranks.join(choose_device(arguments.device))
    corpus = Corpus(text, device)
    run = GPU_RUN if device.type == "cuda" else CPU_RUN
    run = run | FLOAT8_SIZES if arguments.float8 else run
    length = min(run["context_length"], len(corpus.validation) - 1)
    # Two gated experts of this width take about as long as the MLP that they replace.
    mixture = {"experts": arguments.experts, "mlp_width": run["width"] * 4 // 3} if arguments.experts else {}
    model = GPT(GPTConfig(len(corpus.alphabet), length, run["layers"], run["width"], run["heads"], **mixture)).to(
        device
    )
    if arguments.float8:
        try:
            report = fastops.patch(model, float8=arguments.float8)
        except RuntimeError as error:  # The card has no FP8.
            sys.exit(f"gpt_lm: {error}")
        print(f"{len(report.float8)} layers are in FP8, and {len(report.not_float8)} are not")
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{size / 1e6:.2f}M parameters, {len(text):,} characters, on {device}")

    with ranks.spread(model, shard=arguments.fsdp) as trainee:
        sizes = (arguments.steps or run["steps"], run["batch"], length)
        saving = (arguments.run_dir, arguments.resume, "".join(corpus.alphabet))
        speed = train(trainee, corpus.training, *sizes, *saving, arguments.optimizer)
    print(f"validation loss: {evaluate(model, corpus.validation, length):.3f}")
    print(f"tokens per second: {speed:,.0f}")
    with mixed_precision(device):
        sample = model.generate(corpus.validation[None, :1], 300, temperature=0.8, top_k=40)
    sys.stdout.reconfigure(errors="replace")  # The terminal may lack the text's script.
    print("sample:\n" + "".join(corpus.alphabet[token] for token in sample[0].tolist()))


if __name__ == "__main__":
    try:
        main()
    except fastops.BuildError as error:
        sys.exit(f"gpt_lm: {error}\nRun `fastops doctor`, or train without a GPU: --device cpu")
    except (CheckpointError, RunError) as error:
        sys.exit(f"gpt_lm: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
