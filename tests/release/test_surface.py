"""A program written against a release keeps working."""

import importlib.metadata
import json
import re
from pathlib import Path

import pytest

import fastops
from tests.release.surface import surface


def breaks(old, new):
    """How a call that fits the old parameters could fail with the new ones, or mean something else."""

    def positional(parameters):
        return [p.partition("=")[0] for p in parameters if not p.startswith(("key ", "*"))]

    before, after = (
        {name: default for name, _, default in (p.removeprefix("key ").partition("=") for p in side)}
        for side in (old, new)
    )
    if positional(new)[: len(positional(old))] != positional(old):
        yield "the order has changed"
    yield from (f"{name} is gone" for name in before if name not in after)
    yield from (
        f"{name} has another default"
        for name in before
        if before[name] and after.get(name, before[name]) != before[name]
    )
    yield from (
        f"{name} is new and required" for name in after if name not in before and not after[name] and name[0] != "*"
    )


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def test_a_release_s_names_parameters_and_flags_are_kept(path):
    released, present = json.loads(path.read_text()), surface()
    assert len(released) > 300 and [name for name in released if name not in present] == []
    assert [(name, fault) for name, old in released.items() if old for fault in breaks(old, present[name])] == []


@pytest.mark.parametrize(
    "new", ["y,x=1,key z=2", "x,y=2,key z=2", "x,y=1", "x,y=1,w,key z=2", "x,key y=1,key z=2", "x,y,key z=2"]
)
def test_each_kind_of_break_is_seen(new):
    old = ["x", "y=1", "key z=2"]
    assert list(breaks(old, new.split(","))) and not list(breaks(old, ["x=0", "y=1", "z=2", "key w=3", "**more"]))


def test_the_version_is_the_distribution_s():
    assert re.fullmatch(r"\d+\.\d+\.\d+", fastops.__version__)
    try:
        assert fastops.__version__ == importlib.metadata.version("fastops")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("fastops is not installed")
