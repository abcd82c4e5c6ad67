"""Several families build from one queue. Shell commands stand in for the compilers."""

import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastops import cli, toolchain
from fastops.toolchain import BuildError, Recipe, compiler, doctor, jobs, loader, progress, recipe, sources
from fastops.toolchain.commands import Commands
from tests.toolchain.libraries import ELF_FILE


class Workshop:
    """Families of three units each, whose compilers note when they start and end."""

    def __init__(self, diary):
        self.diary, self.broken, self.queues, self.loaded = diary, set(), [], []

    def commands_for(self, scratches):
        self.queues.append([each.family for each in scratches])
        return {each: self.commands(each.family, scratch) for each, scratch in scratches.items()}

    def commands(self, family, scratch):
        outcome = "echo 'error: broken'; exit 1" if family in self.broken else "sleep 0.1"
        units = {
            unit: f"echo +{family}/{unit.name} >> {self.diary}; ({outcome}) && echo - >> {self.diary}"
            for unit in sources.translation_units(family)
        }
        return Commands(units, f"cp {ELF_FILE} linked.so", scratch / "linked.so")

    def started(self):
        return [line[1:] for line in self.diary.read_text().split() if line != "-"]

    def most_at_once(self):
        steps = [-1 if line == "-" else 1 for line in self.diary.read_text().split()]
        return max(sum(steps[: end + 1]) for end in range(len(steps)))


@pytest.fixture
def workshop(toy_sources, tmp_path, monkeypatch):
    (toy_sources / "backward.cu").touch()
    for family in ("norm", "other"):
        shutil.copytree(toy_sources, toy_sources.with_name(family))
    workshop = Workshop(tmp_path / "diary")
    monkeypatch.setattr(compiler, "commands_for", workshop.commands_for)
    monkeypatch.setattr(recipe, "visible_capabilities", lambda: (90,))
    monkeypatch.setattr(torch.ops, "load_library", workshop.loaded.append)
    monkeypatch.setattr(loader, "_expected", set())
    monkeypatch.setattr(loader, "_loaded", set())
    monkeypatch.setenv("MAX_JOBS", "4")
    return workshop


def test_one_op_builds_only_its_family_for_this_gpu(workshop, capsys):
    toolchain.load("norm")
    assert workshop.queues == [["norm"]]
    assert "building the norm kernels for sm_90a (once)" in capsys.readouterr().err


def test_the_first_miss_builds_what_is_expected_and_loads_only_its_own(workshop):
    toolchain.expect("norm", "other")
    assert workshop.queues == []
    toolchain.load("toy")
    assert workshop.loaded == [str(Recipe("toy", (90,)).entry / "library.so")]
    toolchain.load("other")
    assert workshop.queues == [["norm", "other", "toy"]] and workshop.most_at_once() == 4


def test_a_hit_builds_nothing_that_is_expected(workshop):
    toolchain.build("toy")
    toolchain.expect("other")
    toolchain.load("toy")
    assert workshop.queues == [["toy"]]


def test_a_failure_is_raised_only_for_the_family_that_was_asked_for(workshop):
    workshop.broken.add("other")
    toolchain.expect("other")
    toolchain.load("toy")
    with pytest.raises(BuildError, match=r"^error: broken\nThe other kernels were not built"):
        toolchain.load("other")


def test_the_command_starts_the_longest_units_first_and_shows_progress(workshop, monkeypatch, capsys):
    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(jobs, "LONGEST_FIRST", ("toy/kernel.cu", "other/backward.cu", "*.cu"))
    assert cli.main(["build"]) == 0
    started = workshop.started()
    assert started[:2] == ["toy/kernel.cu", "other/backward.cu"] and all(name.endswith("cpp") for name in started[-3:])
    assert workshop.most_at_once() == 1 and "compiled 5 of 9 files" in capsys.readouterr().err


def test_threads_share_the_builds_and_the_bound(workshop, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(toolchain.load, 3 * sources.families()))
    assert len(workshop.started()) == 9 and len(workshop.loaded) == 3 and workshop.most_at_once() == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_that_ask_in_different_orders_share_one_queue(workshop):
    toolchain.expect(*sources.families())
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=toolchain.load, args=[family], daemon=True) for family in 3 * sources.families()]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks] == [0] * 9
    assert len(workshop.started()) == 9 and workshop.most_at_once() <= 4


def test_an_interrupt_empties_the_queue(workshop, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.setattr(progress.Progress, "compiled_one_of", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cli.main(["build"])
    assert len(workshop.started()) < 9 and not list(toolchain.cache_root().glob("*/scratch-*"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"memory.max": "max", "cpu.max": "max 100000"}, 16),
        ({"memory.max": 8 << 30}, 4),
        ({"memory/memory.limit_in_bytes": 1 << 30}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_jobs_fit_the_cores_and_the_memory(tmp_path, monkeypatch, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(jobs, "_CGROUP", tmp_path)
    monkeypatch.setattr(jobs.os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(jobs.os, "sysconf", lambda _: 1 << 20)
    assert jobs.limit() == expected


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_bad_job_count_is_named(monkeypatch, value):
    monkeypatch.setenv("MAX_JOBS", value)
    with pytest.raises(BuildError, match=f"MAX_JOBS is '{value}'"):
        jobs.limit()


def test_every_place_in_the_order_has_a_unit():
    ranks = {jobs.rank(unit) for family in sources.families() for unit in sources.translation_units(family)}
    assert [pattern for place, pattern in enumerate(jobs.LONGEST_FIRST) if place not in ranks] == []


@pytest.fixture(params=[b"", ELF_FILE.read_bytes()[:5000], b"<html>" * 99], ids=["empty", "truncated", "foreign"])
def damaged(workshop, request):
    library = Recipe("toy", (90,)).entry / "library.so"
    library.parent.mkdir(parents=True)
    library.write_bytes(request.param)
    return library


@pytest.mark.parametrize("use", [lambda: toolchain.load("toy"), lambda: cli.main(["build", "toy"])])
def test_a_damaged_library_is_built_again(damaged, capsys, use):
    use()
    assert damaged.read_bytes() == ELF_FILE.read_bytes() and f"{damaged} is damaged" in capsys.readouterr().err


def test_a_damaged_library_that_cannot_be_built_again_is_not_loaded(workshop, damaged):
    workshop.broken.add("toy")
    with pytest.raises(BuildError, match="error: broken"):
        toolchain.load("toy")
    assert workshop.loaded == [] and cli.main(["build", "toy"]) == 1


@pytest.mark.parametrize(("has_gpu", "state"), [(True, "still to build: other, toy"), (False, "holding 1 libraries")])
def test_doctor_names_a_damaged_library(damaged, monkeypatch, capsys, has_gpu, state):
    toolchain.build("norm")
    monkeypatch.setattr(doctor, "_CHECKS", {"cache": doctor._CHECKS["cache"]})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    cli.main(["doctor"])
    assert f"{state}; damaged, and built again when needed: {damaged.parent.name}" in capsys.readouterr().out
