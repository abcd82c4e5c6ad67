import pytest
import torch

from benchmarks import harness, report, tables
from fastops import functional as F


@pytest.mark.parametrize("factor", [0, 1.05, torch.nan])
@pytest.mark.parametrize("culprit", [report.OURS, "first", "last"])
def test_a_wrong_result_is_never_timed(culprit, factor):
    right = torch.randn(100)
    runners = dict.fromkeys([report.OURS, "first", "last"], lambda: (right, right))
    race = harness.Race("wrong", runners | {culprit: lambda: (right, right * factor)})
    with pytest.raises(AssertionError, match=f"wrong: our result differs.* {culprit.replace(report.OURS, 'last')}'s"):
        harness.run_race(race)


def test_all_contestants_are_checked_after_as_many_updates():
    states = {who: torch.zeros(1) for who in (report.OURS, "first", "last")}
    race = harness.Race("level", {who: lambda x=x: x.add_(1) for who, x in states.items()}, updates=2)
    assert harness.check(race) == {"first": 0, "last": 0} and [float(x) for x in states.values()] == [3, 3, 3]


def test_a_peer_s_own_tolerance_excuses_no_other():
    runners = {report.OURS: lambda: torch.ones(3), **dict.fromkeys(["coarse", "fine"], lambda: torch.full((3,), 1.25))}
    with pytest.raises(AssertionError, match=r"differs from fine's by 0\.2 of its norm$"):
        harness.check(harness.Race("two", runners, tolerances={"coarse": 0.5}))


def test_a_peer_that_overwrites_its_operands_spoils_no_other():
    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(ctx.x.data.mul_(2))

    functions = {report.OURS: torch.square, "careless": Careless.apply, "last": torch.square}
    inputs = [torch.randn(9, requires_grad=True)]
    for race in harness.forward_and_backward("square", functions, inputs, (1, 1), overwriters=["careless"]):
        assert max(harness.check(race).values()) < 1e-6


def test_token_ids_follow_zipf_s_law():
    torch.manual_seed(0)
    ids = harness.token_ids(1000, 200, 1000, device="cpu")
    counts = ids.flatten().bincount()
    assert ids.shape == (200, 1000) and len(counts) == 1000
    assert (counts[0] / counts[[1, 9]]).tolist() == pytest.approx([2, 10], rel=0.1)


def test_races_take_their_work_from_the_ops():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5), (7, 5))]
    races = harness.forward_and_backward("linear", {report.OURS: F.linear}, inputs)
    assert [race.flops for race in races] == [2 * 3 * 5 * 7, 4 * 3 * 5 * 7]


def test_ratios_and_their_geometric_mean():
    results = [report.Result("race", "group", 1e9, 0, {report.OURS: 1.0, "peer": ms}) for ms in (8.0, 0.5)]
    assert report.table_row(results[0]).split() == ["race", "1.0000", "ms", "1", "TFLOP/s", "8.00x", "peer"]
    assert [row.split()[-2:] for row in report.group_rows(results)] == [["2.00x", "peer"]]


def test_a_saved_result_keeps_its_spread(tmp_path):
    result = report.Result.of("race", {report.OURS: [3.0, 1.0, 1.5], "peer": [4.0, 9.0, 3.0]})
    report.save_results(tmp_path / "suite.json", [result])
    (loaded,) = report.load_results(tmp_path / "suite.json")
    assert loaded.milliseconds == {report.OURS: 1.5, "peer": 4} and loaded.spread[report.OURS] == [1, 3]


def test_a_table_pairs_the_directions_and_averages_the_whole_group(tmp_path):
    times = {"a 2x3 forward": 2.0, "a 2x3 backward": 3.0, "b forward": 8.0, "b backward": 12.0}
    results = [report.Result(n, f"all {n.split()[-1]}", 0, 0, {report.OURS: 1.0, "peer": t}) for n, t in times.items()]
    report.save_results(tmp_path / "suite.json", results)
    marker = "<!-- suite: ^a; ms, mean -->"
    assert tables.filled(f"Text\n\n{marker}\n| stale |\n\nMore\n", tmp_path).splitlines()[2:] == [
        marker,
        "| | ms | peer |",
        "|---|---|---|",
        "| a 2\N{MULTIPLICATION SIGN}3 | 1.00 / 1.00 | 2.00 / 3.00 |",
        "| all, geometric mean of 2 | | 4.00 / 6.00 |",
        "",
        "More",
    ]
    assert "fastest peer | 4.00 / 6.00 |" in tables.filled("<!-- suite: ^b; least -->\n", tmp_path)
    with pytest.raises(LookupError, match="no race"):
        tables.filled("<!-- suite: ^c; ms -->\n", tmp_path)


def test_the_manual_s_tables_are_the_committed_results():
    page = tables.PAGE.read_text(encoding="utf-8")
    assert tables.filled(page, tables.RESULTS) == page, "run python -m benchmarks.tables"
