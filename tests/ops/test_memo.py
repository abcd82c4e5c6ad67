"""A call that passed its checks does not speak for a different one."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastops.ops.core.memo import by_signature

X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (X, X.double()),
        (X, X[:1]),
        (X, X.T.contiguous().T),
        (X, X.to("meta")),
        (X, X.to_sparse()),
        (X, None),
        (1, 1.0),
        (1, True),
        ((1, 2), (1.0, 2)),
        ([1, 2], (1, 2)),
        ({}, {}),
    ],
)
def test_what_differs_is_checked_again(first, second):
    calls = []
    check = by_signature(calls.append)
    check(first), check(second)
    assert len(calls) == 2


def test_a_like_call_is_not_checked_again_unless_autocast_changes():
    calls = []
    check = by_signature(calls.append)
    check(X), check(torch.zeros_like(X))
    assert len(calls) == 1
    with torch.autocast("cpu"):
        check(X)
    assert len(calls) == 2


def test_a_dispatch_mode_sees_every_call_checked():
    calls = []
    check = by_signature(calls.append)
    with FlopCounterMode(display=False):
        check(X), check(X)
    assert len(calls) == 2
