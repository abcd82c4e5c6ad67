import pytest
import torch

from benchmarks import harness
from fastops import functional as F


@pytest.mark.parametrize("factor", [0, 1.05, torch.nan])
def test_a_wrong_result_is_never_timed(factor):
    right = torch.randn(100)
    race = harness.Race("wrong", {harness.OURS: lambda: (right, right * factor), "peer": lambda: (right, right)})
    with pytest.raises(AssertionError, match="wrong: our result differs"):
        harness.run_race(race)


def test_races_take_their_work_from_the_ops():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5), (7, 5))]
    races = harness.forward_and_backward("linear", {harness.OURS: F.linear}, inputs)
    assert [race.flops for race in races] == [2 * 3 * 5 * 7, 4 * 3 * 5 * 7]


def test_ratios_and_their_geometric_mean():
    results = [harness.Result("race", "group", 1e9, 0, {harness.OURS: 1.0, "peer": ms}) for ms in (8.0, 0.5)]
    assert harness.table_row(results[0]).split() == ["race", "1.0000", "ms", "1", "TFLOP/s", "8.00x", "peer"]
    assert [row.split()[-2:] for row in harness.group_rows(results)] == [["2.00x", "peer"]]
