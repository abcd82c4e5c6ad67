"""From the many ways to write a call, as a function, a method or an operator, to one op of the vocabulary.

A reader has the signature of the call that it reads, after the call's result `y`. So an argument that it does not know
is a TypeError, and the call is then not understood. It gives the op and its arguments, or None.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fastops.backend.values import is_tensor, name_of, value

Spelled = tuple[Any, ...] | None
Reader = Callable[..., Spelled]

_READERS: dict[str, Reader] = {}

# No rewrite looks into these, but their values do not depend on their inputs' strides.
_INDIFFERENT = frozenset(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d all amax amin any argmax avg_pool1d
    avg_pool2d avg_pool3d cat dropout1d dropout2d flip gather glu hardsigmoid hardswish hardtanh index_select l1_loss
    interpolate leaky_relu logsumexp masked_fill max max_pool1d max_pool3d mean min mse_loss norm normalize outer pad
    pixel_shuffle pixel_unshuffle prelu relu6 repeat repeat_interleave roll softplus std sum topk var
    """.split()  # noqa: SIM905
)


def reads(*names: str) -> Callable[[Reader], Reader]:
    """A name holds in every namespace, unless it has one, as "F.dropout" has."""

    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def read(node: Node) -> Spelled:
    home, name = name_of(node)
    if (reader := _READERS.get(f"{home}.{name}") or _READERS.get(name)) is None:
        return None
    try:
        return reader(value(node), *node.args[: 1 if node.target is getattr else None], **node.kwargs)
    except TypeError:
        return None


@functools.cache
def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def category(node: Node) -> str | None:
    """The op of a call that has no reader, or whose reader gave up, if it is known to be harmless."""
    name = name_of(node)[1]
    if name in _INDIFFERENT:
        return "other"
    return "pointwise" if is_pointwise(name) or (name in ("floordiv", "mod", "xor") and is_tensor(node)) else None


def is_known(node: Node) -> bool:
    return read(node) is not None or category(node) is not None


def axis(dim: Any, rank: int) -> int:
    """Counted from the front. Anything but one dimension is not understood."""
    if type(dim) is not int or rank == 0:
        raise TypeError
    return dim % rank
