import math

import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import Case, Indices, Random, Sample


def log_softmax_of(x, weight, bias, temperature, logit_scale, softcap):
    z = T.linear(x, weight, bias)
    z = logit_scale * z.to(torch.promote_types(z.dtype, torch.float32))
    return ((z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature).log_softmax(-1)


def log_probs_reference(
    x, weight, target, *, linear_bias=None, temperature=1.0, logit_scale=1.0, softcap=None, return_entropy=False, **rest
):
    log_p, counts = log_softmax_of(x, weight, linear_bias, temperature, logit_scale, softcap), target != -100
    picked = log_p.gather(-1, (target.long() * counts)[..., None])[..., 0] * counts
    return (picked, -(log_p.exp() * log_p).sum(-1) * counts) if return_entropy else picked


def divergence_reference(x, weight, teacher_x, teacher_weight, *, beta=0.0, temperature=1.0, **options):
    def curve(prefix):
        return temperature, options.get(f"{prefix}logit_scale", 1.0), options.get(f"{prefix}softcap")

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    log_p = log_softmax_of(x, weight, options.get("linear_bias"), *curve(""))
    log_q = log_softmax_of(teacher_x, teacher_weight, options.get("teacher_bias"), *curve("teacher_"))
    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log(1 - beta))
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


def layer(rows, width, classes, constant=False, frozen=False):
    return Random(*rows, width, constant=constant), Random(
        classes, width, scale=2 * max(width, 1) ** -0.5, constant=constant or frozen
    )


def scored(rows, width, classes, frozen=False, **options):
    return Sample(*layer(rows, width, classes, frozen=frozen), Indices(*rows, limit=classes, ignored=-100), **options)


def pair(rows, width, teacher_width, classes, frozen=False, **options):
    return Sample(*layer(rows, width, classes, frozen=frozen), *layer(rows, teacher_width, classes, True), **options)


def curve(classes):
    return {"linear_bias": Random(classes), "temperature": 0.7, "logit_scale": 1.3, "softcap": 4.0}


def teacher_curve(classes):
    return {"teacher_bias": Random(classes, constant=True), "teacher_logit_scale": 0.8, "teacher_softcap": 3.0}


def _workspace(draw, tokens, classes, token_bytes):
    return (
        {"workspace_bytes": max(tokens * classes * draw.choice([1, 2, 4]) * token_bytes // 4, 512)}
        if draw.chance()
        else {}
    )


def draw_scored(draw):
    tokens, width, classes = draw.product_sizes()
    classes = max(classes, 2)
    options = draw.some(return_entropy=True, **curve(classes)) | _workspace(draw, tokens, classes, 3)
    return scored(draw.split(tokens) or (1,), width, classes, **options)


def draw_pair(draw):
    tokens, width, classes = draw.product_sizes()
    classes = max(classes, 2)
    options = draw.some(**curve(classes), **teacher_curve(classes)) | _workspace(draw, tokens, classes, 5)
    return pair(draw.split(tokens) or (1,), width, draw.size(1, 64), classes, beta=draw.choice([0, 0.3, 1]), **options)


# tests/ops/test_heads.py crosses the strategies with the options.
CASES = [
    Case(
        F.linear_log_probs,
        log_probs_reference,
        small=scored((2, 3), 3, 5, return_entropy=True, workspace_bytes=48, **curve(5)),
        samples=[
            scored((2, 20), 32, 104),
            scored((2, 20), 16, 200, workspace_bytes=9000, **curve(200)),
            scored((30,), 16, 40, return_entropy=True, workspace_bytes=700, **curve(40)),
            scored((30,), 16, 40, frozen=True, temperature=2.0, workspace_bytes=1500),
        ],
        empty=[scored((0,), 8, 16, linear_bias=Random(16)), scored((3,), 0, 16, linear_bias=Random(16))],
        bad=[
            (
                Sample(Random(4, 3), Random(5, 4), Indices(4, limit=5)),
                ValueError,
                r"shape of linear_weight is \(5, 4\)",
            ),
            (Sample(Random(4, 3), Random(5, 3), Indices(5, limit=5)), ValueError, r"shape of target is \(5,\)"),
            (scored((4,), 3, 5, temperature=0), ValueError, "temperature is 0"),
            (scored((4,), 3, 5, softcap=-1.0), ValueError, "softcap is -1.0"),
            (scored((4,), 3, 5, logit_scale=math.inf), ValueError, "logit_scale is inf"),
            (scored((4,), 3, 5, workspace_bytes=0), ValueError, "workspace_bytes is 0"),
        ],
        draw=draw_scored,
        large=(
            scored((2000,), 256, 50257, workspace_bytes=128 << 20),
            scored((2000,), 256, 50257, frozen=True, workspace_bytes=64 << 20, temperature=0.7),
            scored((2000,), 256, 50257, return_entropy=True, **curve(50257)),
        ),
        lower_paths=("sm80", "simt"),
    ),
    Case(
        F.linear_divergence,
        divergence_reference,
        small=pair((2, 3), 3, 2, 5, beta=0.3, workspace_bytes=400, **curve(5), **teacher_curve(5)),
        samples=[
            pair((2, 20), 32, 16, 104),
            pair((30,), 16, 24, 41, beta=1.0, workspace_bytes=5000, **curve(41)),
            pair((30,), 16, 8, 40, frozen=True, beta=0.5, workspace_bytes=5000, **teacher_curve(40)),
        ],
        empty=[pair((0,), 8, 8, 16, linear_bias=Random(16))],
        bad=[
            (Sample(*layer((4,), 3, 5), *layer((3,), 3, 5, True)), ValueError, r"shape of teacher_input is \(3, 3\)"),
            (Sample(*layer((4,), 3, 5), *layer((4,), 3, 6, True)), ValueError, r"shape of teacher_weight is \(6, 3\)"),
            (Sample(*layer((4,), 3, 5), *layer((4,), 3, 5)), ValueError, "teacher_input is a tensor that requires"),
            (pair((4,), 3, 3, 5, beta=1.5), ValueError, "beta is 1.5"),
        ],
        draw=draw_pair,
        large=(
            pair((1000,), 256, 512, 50257, beta=0.5, workspace_bytes=160 << 20),
            pair((1000,), 256, 128, 50257, frozen=True),
        ),
        lower_paths=("sm80", "simt"),
    ),
]
