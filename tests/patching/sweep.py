"""Trains a tiny model of every causal architecture in transformers for one step, stock and patched, and compares them.

It does so with the default attention and with eager attention, and adds some encoders and multimodal models.
"""

import argparse
import copy
import logging
import re
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import fastops
from tests.backend.architectures import Unusable
from tests.backend.sweep import NOISE_FACTOR, prepare, rounded_otherwise, step, under_autocast
from tests.patching.architectures import CAUSAL, OTHERS, build
from tests.patching.comparison import ops_called

DOCS = Path(__file__).parents[2] / "docs" / "models.md"
LEAST_SHARE = 0.6
# What each part shows as, among the ops that a forward pass runs.
_SIGNS = {
    "attention": "fastops::(packed_)?flash_attention",
    "loss": "fastops::summarize_logits",
    "norm": "fastops::(rms|layer)_norm",
    "mlp": "fastops::linear_(gate|activation)",
    "rope": "fastops::(linear_)?rope",
    "experts": "fastops::sort_by_expert",
}


class Outcome(NamedTuple):
    parts: frozenset[str]
    fallbacks: list[str]


def _assert_agrees(ours, expected, draws, model, autocast):
    """Our error may be some times that of the stock model with every weight rounded otherwise."""
    assert ours.keys() == expected.keys(), f"other parameters have gradients: {ours.keys() ^ expected.keys()}"
    assert ours["loss"].dtype == draws[0]["loss"].dtype, "the loss has another dtype"
    eps = torch.finfo(torch.float32).eps
    total = sum(float(expected[name].square().sum()) for name, _ in model.named_parameters() if name in expected) ** 0.5
    for name, exact in expected.items():
        error, *noises = [float((each[name] - exact).nan_to_num(torch.inf).norm()) for each in (ours, *draws)]
        floor = (torch.finfo(torch.bfloat16).eps / NOISE_FACTOR if autocast else eps) * float(exact.norm())
        allowed = NOISE_FACTOR * (max(noises) + floor + eps * total * (name != "loss"))
        assert error <= allowed or torch.equal(ours[name], exact), f"{name} is off by {error:.3g}, not {allowed:.3g}"


def compare(task, kind, attention=None, device="cpu", autocast=False):
    """Raises AssertionError if the loss, the logits or a gradient differs."""
    torch.manual_seed(0)
    logits = []

    def loss_of(model):
        output = model(**batch)
        logits[:] = [output.logits]
        return output.loss

    def results(model, run):
        """Where a query is padding, its results are undefined."""
        found, is_real = step(model, run), batch.get("attention_mask")
        return found | {"logits": logits[0].detach()[... if is_real is None else is_real.bool()]}

    run = under_autocast(loss_of, device) if autocast else loss_of
    try:
        stock, batch = build(task, kind, attention, device)
        model = copy.deepcopy(prepare(stock))
        draws = [results(rounded_otherwise(stock, seed), run) for seed in range(3)]
        expected = results(stock, loss_of)
    except Exception as error:
        raise Unusable(f"{type(error).__name__}: {error}") from error
    if not all(each["loss"].isfinite() for each in (expected, *draws)):
        raise Unusable("its loss is not finite")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fastops.FallbackWarning)
        fastops.patch(model)
        ours = results(model, run)
    _assert_agrees(ours, expected, draws, model, autocast)
    called = " ".join(ops_called(lambda: run(model)))
    said = [str(each.message).removeprefix("fastops: ") for each in caught if each.category is fastops.FallbackWarning]
    parts = {part for part, sign in _SIGNS.items() if re.search(sign, called)}
    return Outcome(
        frozenset(parts - {"attention" * any(re.search(r"runs \w+ attention", each) for each in said)}), said
    )


def _try(task, kind, arguments):
    """The outcome under the default attention, if both agree."""
    try:
        outcome = compare(task, kind, None, arguments.device, arguments.autocast)
    except Unusable as reason:
        return "unusable", str(reason).splitlines()[0][:100]
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    try:
        eager = compare(task, kind, "eager", arguments.device, arguments.autocast)
    except Unusable:
        eager = outcome
    except Exception as error:
        return "FAILED", f"with eager attention, {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "agrees", Outcome(outcome.parts, list(dict.fromkeys(outcome.fallbacks + eager.fallbacks)))


def _table(title, outcomes):
    lines = [f"## {title}", "", "| On our kernels | `model_type` |", "|---|---|"]
    for parts in sorted(
        set(outcomes.values()), key=lambda parts: (-len(parts), [part not in parts for part in _SIGNS])
    ):
        kinds = ", ".join(f"`{kind}`" for kind in sorted(outcomes) if outcomes[kind] == parts)
        lines.append(f"| {', '.join(part for part in _SIGNS if part in parts) or 'linear layers'} | {kinds} |")
    return [*lines, ""]


def write_docs(causal, others, summary):
    introduction = (
        f"`python -m tests.patching.sweep --docs` wrote this page, with transformers {transformers.__version__}."
        " It trains a tiny model of each architecture for a step, and compares the loss, the logits and every gradient"
        f" with the stock model's. {summary} The tables say which of a model's parts ran on our kernels, beside its"
        " linear layers and embeddings. An architecture that is missing does"
        " not train at a tiny size. `patch` [has no list](patching.md#hugging-face-models), so try yours."
    )
    tables = [*_table("Causal language models", causal), *_table("Encoders and multimodal models", others)]
    DOCS.write_text("\n".join(["# Models from transformers", "", textwrap.fill(introduction, 120), "", *tables]))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.patching.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the architectures whose name matches")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", action="store_true", help="run both sides under bfloat16 autocast")
    parser.add_argument("--docs", action="store_true", help=f"write {DOCS.name}")
    arguments = parser.parse_args()
    if arguments.docs and arguments.pattern:
        parser.error("--docs needs the whole sweep")
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.backends.cudnn.allow_tf32 = False

    counts, causal, others = Counter(), {}, {}
    for kind, task in [*[(kind, "CausalLM") for kind in CAUSAL], *OTHERS.items()]:
        if re.search(arguments.pattern, kind):
            verdict, details = _try(task, kind, arguments)
            counts[verdict] += 1
            if verdict == "agrees":
                (causal if task == "CausalLM" else others)[kind] = details.parts
                details = "; ".join([" ".join(part for part in _SIGNS if part in details.parts), *details.fallbacks])
            print(f"{kind:<28}{task:<21}{verdict:<10}{details}", flush=True)
    fused = sum({"attention", "loss"} <= parts for parts in causal.values())
    summary = f"Of {len(causal)} causal architectures that agree, {fused} get both our attention and our loss."
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".", summary)
    has_failed = bool(counts["FAILED"]) or (not arguments.pattern and fused < LEAST_SHARE * len(causal))
    if arguments.docs and not has_failed:
        write_docs(causal, others, summary)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
