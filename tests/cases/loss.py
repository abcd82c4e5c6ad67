import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.cases.spec import REDUCTIONS, Case, Indices, Random, Sample


def cross_entropy_reference(logits, target, softcap=None, z_loss=0.0, **options):
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if not z_loss:
        return T.cross_entropy(logits, target.long(), **options)
    reduction, valid = options.pop("reduction", "mean"), target != options.get("ignore_index", -100)
    losses = T.cross_entropy(logits, target, reduction="none", **options) + z_loss * logits.logsumexp(1) ** 2 * valid
    total = options["weight"][target[valid]].sum() if "weight" in options else valid.sum()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction]


def logits(rows, classes, ignored=-100, **options):
    """Mostly negative, so that they also serve as log-probabilities."""
    return Sample(Random(rows, classes, scale=3, shift=-5), Indices(rows, limit=classes, ignored=ignored), **options)


def class_weights(classes):
    return Random(classes, scale=0.2, shift=1.0, constant=True)


def every_option(classes):
    return {"weight": class_weights(classes), "label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01}


def soft_reference(logits, target, softcap=None, z_loss=0.0, reduction="mean", **options):
    z = softcap * torch.tanh(logits / softcap) if softcap else logits
    if not z_loss:
        return T.cross_entropy(z, target, reduction=reduction, **options)
    losses = T.cross_entropy(z, target, reduction="none", **options) + z_loss * z.logsumexp(1) ** 2
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def cross_entropy_soft(logits, target, **options):
    return F.cross_entropy(logits, target, **options)


def soft(*shape, **options):
    return Sample(Random(*shape, scale=3), Random(*shape, scale=0.02, shift=0.1), **options)


def draw_problem(draw, *names):
    """The shape of the logits, and some of the named options."""
    classes = draw.size(2, min(draw.elements, 20000))
    rows = draw.shape(1, 3, elements=min(draw.elements // classes, 1000))  # whose sum is within float16
    options = {name: value for name, value in every_option(classes).items() if name in names}
    return (rows[0], classes, *rows[1:]), {"reduction": draw.choice(REDUCTIONS), **draw.some(**options)}


def draw_labelled(draw, *names):
    (batch, classes, *rest), options = draw_problem(draw, *names)
    target = Indices(batch, *rest, limit=classes, ignored=-100)
    return Sample(Random(batch, classes, *rest, scale=3, shift=-5), target, **options)


def draw_soft(draw):
    shape, options = draw_problem(draw, *every_option(1))
    return Sample(Random(*shape, scale=3), Random(*shape, scale=0.2 / shape[1], shift=1 / shape[1]), **options)


BAD_LABELS = [
    (Sample(Random(4, 5), Indices(3, limit=5)), ValueError, r"shape of target is \(3,\); expected \(4,\)"),
    (logits(4, 5, reduction="max"), ValueError, "reduction is 'max'"),
    (logits(4, 5, weight=class_weights(4)), ValueError, r"shape of weight is \(4,\)"),
]
LABEL_SAMPLES = [
    logits(12, 256, reduction="none"),
    logits(40, 101),
    logits(3, 9001, reduction="sum"),
    logits(9, 64, ignored=3, ignore_index=3, weight=class_weights(64)),
    Sample(Random(2, 7, 3, 4), Indices(2, 3, 4, limit=7, dtype=torch.int32), reduction="none"),
    Sample(Random(7), Indices(limit=7)),
    logits(4200, 3),
]
NO_LABELS = [logits(0, 8), logits(0, 8, reduction="sum"), logits(0, 8, reduction="none")]

CASES = [
    Case(
        F.nll_loss,
        lambda x, target, **options: T.nll_loss(x, target.long(), **options),
        small=Sample(Random(2, 5, 3), Indices(2, 3, limit=5, ignored=-100), weight=class_weights(5)),
        samples=LABEL_SAMPLES,
        empty=NO_LABELS,
        bad=[*BAD_LABELS, (Sample(Random(4, 5), Random(4)), TypeError, "dtype of target is torch.float32")],
        draw=lambda draw: draw_labelled(draw, "weight"),
    ),
    Case(
        cross_entropy_soft,
        soft_reference,
        small=soft(4, 5, **every_option(5)),
        samples=[
            soft(12, 256, reduction="none"),
            soft(9, 101, label_smoothing=0.2),
            soft(2, 17001, reduction="sum"),
            soft(9, 40, reduction="none", **every_option(40)),
            soft(2, 7, 3, 4, weight=class_weights(7)),
            soft(7),
        ],
        empty=[soft(0, 8), soft(0, 8, reduction="none")],
        bad=[],
        draw=draw_soft,
        large=(
            soft(256, 1000),
            Sample(Random(20, 50257, scale=3), Random(20, 50257, scale=4e-4, shift=2e-3), reduction="none"),
        ),
    ),
    Case(
        F.cross_entropy,
        cross_entropy_reference,
        small=logits(4, 5, **every_option(5)),
        samples=[
            *LABEL_SAMPLES,
            logits(9, 37, label_smoothing=0.2),
            logits(9, 200, reduction="none", **every_option(200)),
            logits(5, 2001, reduction="none"),
            logits(3, 17001, reduction="none", label_smoothing=0.1),
        ],
        empty=NO_LABELS,
        bad=[
            *BAD_LABELS,
            (Sample(Random(4, 5), Random(4)), ValueError, r"shape of target is \(4,\); expected \(4, 5\)"),
            (soft(4, 5, ignore_index=2), ValueError, "ignore_index is 2; expected a negative one"),
            (logits(4, 5, label_smoothing=1.5), ValueError, "label_smoothing is 1.5; expected 0 to 1"),
            (logits(4, 5, softcap=0.0), ValueError, "softcap is 0.0"),
        ],
        draw=lambda draw: draw_labelled(draw, *every_option(1)),
        large=(logits(300, 50257, reduction="none"), logits(20, 128256, reduction="none"), logits(70000, 10)),
    ),
]
