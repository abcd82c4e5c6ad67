"""Each stage of examples/porting.py, against the model as it was written and against the stage before."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from benchmarks.harness import Deferred, Race, token_ids
from benchmarks.report import OURS
from examples.porting import GPT2_SIZES, STAGES, training_step


def race(name: str, before: str, batch: int = 16) -> Race:
    data = token_ids(GPT2_SIZES["vocabulary"], 2, batch, GPT2_SIZES["length"])
    stages = {OURS: name, "as written": "as written", "the stage before": before}
    runners = {who: training_step(STAGES[stage], GPT2_SIZES, *data) for who, stage in stages.items()}
    return Race(name, runners, tolerance=2e-3, whole_step=True, updates=3)


def races() -> Iterator[Deferred]:
    return (Deferred(name, partial(race, before=before)) for before, name in pairwise(STAGES))
