"""Every op in the case table on seeded random shapes, strides, dtypes and options."""

from dataclasses import replace

import pytest
import torch

from tests.cases import CASES
from tests.cases.draw import Draw
from tests.cases.spec import Case, Random, Sample
from tests.ops.random_problems import Problem, any_layout

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Using a target size")
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
SMALL, LARGE = 1 << 12, 1 << 17


def check_seeds(case, seeds, elements, device, monkeypatch):
    """Reports every seed that fails. `Problem(case, seed, elements).check(device)` repeats one."""
    failures = []
    for seed in seeds:
        problem = Problem(case, seed, elements)
        monkeypatch.setenv("FASTOPS_PATH", problem.path)
        try:
            problem.check(device)
        except Exception as error:
            failures.append(f"{problem}:\n  {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


@every_case
@pytest.mark.slow
def test_small_problems(backend, case, monkeypatch):
    check_seeds(case, range(24 if backend.name == "cuda" else 12), SMALL, backend.device, monkeypatch)


@every_case
@pytest.mark.slow
def test_large_problems(gpu, case, monkeypatch):
    check_seeds(case, range(100, 124), LARGE, "cuda", monkeypatch)


@every_case
def test_every_case_draws_problems_of_many_shapes(case):
    assert case.draw, "give it a `draw`"
    samples = [case.draw(Draw(seed, elements=SMALL)) for seed in range(20)]
    assert len({tuple(getattr(recipe, "shape", None) for recipe in sample.recipes) for sample in samples}) > 10


def test_layouts_are_of_every_kind():
    draw, x = Draw(0, elements=SMALL), torch.randn(3, 4, 8)
    views = [any_layout(draw, x, may_repeat=True) for _ in range(1000)]
    assert all(torch.equal(view, x) for view in views if 0 not in view.stride())
    assert {(32, 8, 1), (32, 1, 4), (64, 16, 2), (36, 9, 1), (0, 8, 1)} <= {view.stride() for view in views}
    assert {0, 1, 3, 8} <= {view.storage_offset() for view in views}


def wrong_once(factor):
    """In its first call and its last element only, which pooling with later trials must not hide."""
    factors = iter([factor])
    return lambda x: torch.cat([x[:-1], x[-1:] * next(factors, 1)]).exp()


@pytest.mark.parametrize("seed", range(4))
def test_pooling_hides_no_fault(seed):
    sample = Sample(Random(40, scale=0.01, shift=1))
    case = Case(torch.exp, torch.exp, sample, [], [sample], [], draw=lambda _: sample)
    Problem(case, seed, SMALL).check("cpu")
    for factor in (0, 1.05, torch.nan):
        with pytest.raises(AssertionError, match="output 0 is off by"):
            Problem(replace(case, op=wrong_once(factor)), seed, SMALL).check("cpu")
