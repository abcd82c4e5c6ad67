"""Tells Inductor in advance that it is to call our ops as they are.

It would find that out at each op's first use. But older versions then describe the op's arguments for a log, by a
recursion that doubles with every residual block, so that a ResNet never finishes compiling.
"""

from types import ModuleType

import torch

from fastops.ops.core.import_hook import after_import
from fastops.ops.core.registry import OPERATORS


def _declare(lowering: ModuleType) -> None:
    for operator in OPERATORS.values():
        tag = lowering.get_layout_constraint_tag(operator.op, with_default=True)
        lowering.make_fallback(operator.op, layout_constraint=lowering.tag_to_layout_constraint(tag))


def declare_ops() -> None:
    """Call it once every op is defined."""
    if torch.__version__ < "2.14":
        after_import("torch._inductor.lowering", _declare)
