from torch.nn import functional as T

from fastops import functional as F
from tests.cases.loss import cross_entropy_reference, every_option
from tests.cases.spec import REDUCTIONS, Case, Indices, Random, Sample


def reference(x, linear_weight, target, linear_bias=None, workspace_bytes=None, **options):
    loss = cross_entropy_reference(T.linear(x, linear_weight, linear_bias).flatten(0, -2), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def head(rows, width, classes, **options):
    return Sample(
        Random(*rows, width),
        Random(classes, width, scale=2 * width**-0.5),
        Indices(*rows, limit=classes, ignored=-100),
        **options,
    )


def draw_head(draw):
    tokens, width, classes = draw.product_sizes()
    classes = max(classes, 2)
    options = draw.some(linear_bias=Random(classes), **every_option(classes))
    if draw.chance():  # a few chunks
        options["workspace_bytes"] = max(tokens * classes * draw.choice([1, 2, 4]), 512)
    return head(draw.split(tokens) or (1,), width, classes, reduction=draw.choice(REDUCTIONS), **options)


# The workspaces choose the strategies. tests/ops/test_linear_loss.py crosses those with the options.
CASES = [
    Case(
        F.linear_cross_entropy,
        reference,
        small=head((2, 3), 3, 5, linear_bias=Random(5), workspace_bytes=48, **every_option(5)),
        samples=[
            head((2, 20), 32, 104),
            head((600,), 8, 20, linear_bias=Random(20, scale=5), workspace_bytes=42000, reduction="sum"),
            head((2, 11), 16, 40, linear_bias=Random(40), workspace_bytes=700, reduction="none", **every_option(40)),
        ],
        empty=[
            head((0,), 8, 16, reduction="sum", linear_bias=Random(16)),
            head((0,), 8, 16, reduction="none", linear_bias=Random(16)),
            Sample(Random(3, 0), Random(16, 0), Indices(3, limit=16), linear_bias=Random(16)),
        ],
        bad=[
            (
                Sample(Random(4, 3), Random(5, 4), Indices(4, limit=5)),
                ValueError,
                r"shape of linear_weight is \(5, 4\)",
            ),
            (Sample(Random(4, 3), Random(5, 3), Indices(5, limit=5)), ValueError, r"shape of target is \(5,\)"),
            (head((4,), 3, 5, workspace_bytes=0), ValueError, "workspace_bytes is 0"),
            (head((4,), 3, 5, workspace_bytes=1e6), ValueError, "workspace_bytes is 1000000.0"),
        ],
        draw=draw_head,
        large=(
            head((2000,), 256, 50257, workspace_bytes=160 << 20),
            head((2000,), 256, 50257, workspace_bytes=32 << 20, reduction="none"),
            head((2000,), 256, 50257, linear_bias=Random(50257), softcap=5.0, z_loss=0.01),
        ),
        lower_paths=("sm80", "simt"),
    ),
]
