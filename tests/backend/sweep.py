"""Trains tiny models of many architectures for one step, in eager mode and through the backend, and compares them.

python -m tests.backend.sweep [PATTERN] [--device cuda] [--inductor] [--autocast] [--jobs N]
"""

import argparse
import concurrent.futures
import copy
import logging
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from functools import partial

import torch

import fastops
from tests.backend.architectures import Unusable, builders
from tests.backend.running import EAGER, compiled, reasons, rewrites

# Our error may be this many times that of eager mode with every weight rounded otherwise.
NOISE_FACTOR = 16


def prepare(model):
    """Without dropout, whose masks differ; and without a fresh model's zeros and ones, which would hide a fault."""
    for module in model.modules():
        for owner in (module, *filter(None, [vars(module).get("config")])):
            for name, setting in list(getattr(owner, "__dict__", {}).items()):
                is_rate = "drop" in name or (name == "p" and re.search("Drop|Stochastic", type(module).__name__))
                if is_rate and type(setting) is float:
                    vars(owner)[name] = 0.0
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel():
                parameter += 0.05 * torch.randn_like(parameter) * (parameter.dim() <= 1 or not parameter.any())
    return model.train()


def step(model, loss_of, wrap=lambda model: model):
    torch.manual_seed(1)
    loss = loss_of(wrap(model))
    loss.backward()
    tensors = {name: parameter.grad for name, parameter in model.named_parameters()} | dict(model.named_buffers())
    return {"loss": loss.detach(), **{name: x.double() for name, x in tensors.items() if x is not None}}


def rounded_otherwise(model, seed):
    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter *= 1 + torch.finfo(parameter.dtype).eps * torch.randn_like(parameter)
    return model


def under_autocast(run, device):
    return torch.autocast(device, torch.bfloat16)(lambda *args, **kwargs: run(*args, **kwargs))


def _distance(x, exact):
    """A missing gradient counts as zeros, which a compiled backward gives in its place."""
    x = torch.zeros_like(exact) if x is None else x
    return float(torch.where(x == exact, 0, x - exact).norm())


def compare(build, device="cpu", options=EAGER, autocast=False):
    """Raises AssertionError if the loss, a gradient or a buffer differs. Gives the number of each rewrite."""
    torch.manual_seed(0)
    rounding = partial(under_autocast, device=device) if autocast else lambda run: run
    try:
        model, loss_of = build(device)
        model = prepare(model.float() if autocast else model)
        expected = step(copy.deepcopy(model), loss_of)
        # One draw may be close by luck, above all for the loss.
        draws = [step(rounded_otherwise(model, seed), loss_of, rounding) for seed in range(3)]
    except Exception as error:
        raise Unusable(f"{type(error).__name__}: {error}") from error
    if not all(each["loss"].isfinite() for each in (expected, *draws)):
        raise Unusable("its loss is not finite")

    ours = step(model, loss_of, lambda model: rounding(compiled(model, options)))
    eps = torch.finfo(next(model.parameters()).dtype).eps
    total = sum(float(expected[name].square().sum()) for name, _ in model.named_parameters() if name in expected) ** 0.5
    for name, exact in expected.items():
        error, noise = _distance(ours.get(name), exact), max(_distance(each.get(name), exact) for each in draws)
        size = float(exact.nan_to_num(0, 0, 0).norm())
        floor = torch.finfo(torch.bfloat16).eps * size / NOISE_FACTOR if autocast else eps * size
        allowed = NOISE_FACTOR * (noise + floor + eps * total * (name != "loss"))
        assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
    assert not any(ours[name].any() for name in ours.keys() - expected.keys()), "an unused weight has a gradient"
    assert "failed with" not in reasons(), reasons()
    return rewrites()


def _try(settings, name):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    try:
        counts = compare(builders()[name], *settings)
    except Unusable as reason:
        return "unusable", str(reason).splitlines()[0][:100]
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    left = dict.fromkeys(f"{entry.what}: {entry.reason}" for entry in fastops.backend.report().left)
    return "agrees", "; ".join([", ".join(f"{count} {what}" for what, count in counts.items()), *left])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the architectures whose name matches")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--inductor", action="store_true", help="also generate code, which takes far longer")
    parser.add_argument("--autocast", action="store_true", help="run both sides under bfloat16 autocast")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    names, outcomes = [name for name in builders() if re.search(arguments.pattern, name)], Counter()
    run = partial(
        _try, (arguments.device, {"fallback_random": True} if arguments.inductor else EAGER, arguments.autocast)
    )
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, (outcome, details) in zip(names, pool.map(run, names), strict=True):
            outcomes[outcome] += 1
            print(f"{name:<48}{outcome:<10}{details}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return bool(outcomes["FAILED"]) or not outcomes["agrees"]


if __name__ == "__main__":
    sys.exit(main())
