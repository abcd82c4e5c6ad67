import errno
import fcntl
import platform
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastops.toolchain import BuildError, cache, sources
from fastops.toolchain.recipe import Recipe
from tests.toolchain.libraries import ELF_FILE, label_of, write_library

# Loads the cache module alone: importing torch in each of several processes would take long.
BUILDER = """
import runpy, sys, time, types
from pathlib import Path
sys.modules["fastops.toolchain.errors"] = types.SimpleNamespace(BuildError=RuntimeError)
module, entry, seconds, elf_file = sys.argv[1:]
start = Path(elf_file).read_bytes()
def make(scratch, log):
    with open(Path(entry).with_name("builds"), "a") as builds:
        builds.write("x")
    (scratch / "out").write_bytes(start + b"half")
    time.sleep(float(seconds))
    (scratch / "out").write_bytes(start + b"whole")
    return scratch / "out"
print(runpy.run_path(module)["get_or_make"](Path(entry), make).read_bytes().removeprefix(start).decode())
"""


def start_builder(entry, seconds):
    return subprocess.Popen(
        [sys.executable, "-c", BUILDER, cache.__file__, entry, str(seconds), ELF_FILE],
        stdout=subprocess.PIPE,
        text=True,
    )


def test_many_processes_share_one_build(tmp_path):
    builders = [start_builder(tmp_path / "cache" / "entry", 0.5) for _ in range(8)]
    assert [builder.communicate(timeout=60)[0] for builder in builders] == ["whole\n"] * 8
    assert (tmp_path / "cache" / "builds").read_text() == "x"


def test_many_threads_share_one_build(tmp_path):
    builds = []

    def make(scratch, log):
        builds.append(scratch / "out")
        time.sleep(0.2)
        return write_library(builds[-1])

    with ThreadPoolExecutor(8) as pool:
        libraries = set(pool.map(lambda _: cache.get_or_make(tmp_path / "entry", make), range(8)))
    assert len(builds) == len(libraries) == 1


def test_recovers_from_a_killed_build(tmp_path):
    victim, deadline = start_builder(tmp_path / "entry", 600), time.monotonic() + 60
    while not list(tmp_path.glob("entry/scratch-*/out")) and time.monotonic() < deadline:
        time.sleep(0.02)
    victim.kill()
    victim.communicate()
    assert start_builder(tmp_path / "entry", 0).communicate(timeout=60)[0] == "whole\n"
    assert (tmp_path / "builds").read_text() == "xx" and not list(tmp_path.glob("entry/scratch-*"))


def test_an_unwritable_cache_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BuildError, match="Set FASTOPS_CACHE to a writable folder"):
        cache.get_or_make(tmp_path / "file" / "entry", None)


def test_the_key_follows_sources_flags_architecture_and_cuda(toy_sources, monkeypatch):
    keys = [Recipe("toy", (90,)).entry, Recipe("toy", (80,)).entry]
    for change in (
        lambda: (toy_sources / "answer.h").write_text("constexpr int kAnswer = 43;\n"),
        lambda: monkeypatch.setenv("FASTOPS_NVCC_FLAGS", "-DCHANGED"),
        lambda: monkeypatch.setattr(torch.version, "cuda", "99.0"),
    ):
        change()
        keys.append(Recipe("toy", (90,)).entry)
    assert len(set(keys)) == 5


def test_the_key_ignores_paths_and_the_version_of_torch(toy_sources, tmp_path, monkeypatch):
    before = Recipe("toy", (90,)).entry
    monkeypatch.setattr(sources, "CSRC", shutil.copytree(toy_sources.parent, tmp_path / "elsewhere"))
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda.split(".")[0] + ".9")
    (sources.CSRC / "toy" / "unused.h").write_text("// not included\n")
    assert Recipe("toy", (90,)).entry == before


def test_the_key_follows_the_host_s_processor(toy_sources, monkeypatch):
    before = Recipe("toy", (90,)).entry
    monkeypatch.setattr(platform, "machine", lambda: "another")
    assert Recipe("toy", (90,)).entry != before


def make_with(text, meanwhile=lambda: None):
    def make(scratch, log):
        write_library(scratch / "out", text)
        meanwhile()
        return scratch / "out"

    return make


def test_one_that_waits_says_so(tmp_path, capsys):
    def wait_for_the_news():
        waiting.append(pool.submit(cache.get_or_make, tmp_path, make_with("second")))
        deadline = time.monotonic() + 60
        while "waiting for another process" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as pool:
        waiting = []
        cache.get_or_make(tmp_path, make_with("first", wait_for_the_news))
    assert label_of(waiting[0].result()) == "first"


@pytest.mark.parametrize("locks", ["within one machine", errno.ENOLCK, errno.ENOSYS])
def test_two_machines_build_at_once_on_a_network_file_system(tmp_path, monkeypatch, capsys, locks):
    def flock(*_):
        if isinstance(locks, int):
            raise OSError(locks, "no locks")

    def other_machine():
        if not isinstance(locks, int):
            monkeypatch.setattr(socket, "gethostname", lambda: "other")
        cache.get_or_make(tmp_path, make_with("quick"))
        assert [label_of(path) for path in tmp_path.glob("scratch-*/out")] == ["slow"]

    monkeypatch.setattr(fcntl, "flock", flock)
    assert label_of(cache.get_or_make(tmp_path, make_with("slow", other_machine))) == "quick"
    assert ("has no locks" in capsys.readouterr().err) == isinstance(locks, int)


def test_a_library_that_is_cut_or_zeroed_from_anywhere_on_is_not_whole(tmp_path):
    data, library = ELF_FILE.read_bytes(), tmp_path / "library.so"
    for length in [*range(70), *range(70, len(data), 499), len(data) - 1]:
        library.write_bytes(data[:length])
        assert not cache.is_whole(library), length
        library.write_bytes(data[:length].ljust(len(data), b"\0"))
        assert not cache.is_whole(library) or length > len(data) - 64, length
    assert cache.is_whole(write_library(library))


@pytest.mark.parametrize("variable", ["FASTOPS_CACHE", "XDG_CACHE_HOME"])
def test_the_cache_may_be_named_with_a_tilde(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("FASTOPS_CACHE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/kernels")
    assert cache.cache_root().is_relative_to(tmp_path / "kernels")
