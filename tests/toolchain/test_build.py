import ctypes
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import cold_start
from fastops import cli, toolchain
from fastops.toolchain import BuildError, commands, compiler, doctor, toolkit
from tests.toolchain.libraries import write_library


@pytest.fixture
def no_toolkit(tmp_path, monkeypatch):
    for variable in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(toolkit, "_USUAL_HOME", tmp_path / "usual")
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def fake_nvcc(home, version, top=None):
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "nvcc").write_text(f"#!/bin/sh\necho 'release {version},'\necho '#$ TOP={top or home}/bin/..'\n")
    (home / "bin" / "nvcc").chmod(0o755)


@pytest.mark.slow
def test_builds_with_no_gpu_and_then_needs_no_compiler(nvcc, toy_sources, monkeypatch, capsys):
    assert cli.main(["build", "--arch", "9.0", "toy"]) == 0
    first = capsys.readouterr()
    assert "building the toy kernels for sm_90a" in first.err
    assert ctypes.CDLL(first.out.strip()).answer() == 42
    timed = set(cold_start.seconds_by_unit(toolchain.cache_root()))
    assert timed == {"toy: binding.cpp", "toy: kernel.cu", "toy: the link"}
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.main(["build", "--arch", "sm_90a"]) == 0
    assert capsys.readouterr() == (first.out, "")


@pytest.mark.slow
def test_a_library_needs_only_torch_s_stable_abi(nvcc):
    """So it loads under another torch, whose C++ symbols may all have changed."""
    command = ["nm", "--dynamic", "--undefined-only", "--demangle", toolchain.build("rope", ["9.0"])]
    needed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_" in needed and re.findall(r".*\b(?:at|c10|torch)::.*| _?Py.*", needed) == []


@pytest.mark.slow
def test_a_failed_build_leads_with_its_cause_and_its_log(nvcc, toy_sources):
    (toy_sources / "kernel.cu").write_text("#include <no_such_header.h>\n")
    with pytest.raises(BuildError) as failure:
        toolchain.build("toy", ["8.0"])
    cause, whereabouts = str(failure.value).splitlines()
    assert "no_such_header.h: No such file" in cause
    assert "-gencode=arch=compute_80" in Path(whereabouts.split("Full log: ")[1]).read_text()


@pytest.mark.slow
def test_a_killed_compiler_is_named_and_publishes_nothing(nvcc, toy_sources, tmp_path, monkeypatch):
    (tmp_path / "g++").write_text('#!/bin/sh\ncase "$*" in *binding.cpp*) kill -9 $$;; esac\nexec g++ "$@"\n')
    (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    with pytest.raises(BuildError, match=r"^.*[Kk]illed.*MAX_JOBS=1\.\n.*Full log: \S+build\.log$"):
        toolchain.build("toy", ["8.0"])
    assert sorted(path.name for path in toolchain.cache_root().glob("*/*")) == ["build.log", "lock"]


def test_a_failure_of_torch_s_own_is_explained(nvcc, toy_sources, monkeypatch):
    monkeypatch.setattr(commands, "_CHILD", "import no_such_module")
    with pytest.raises(BuildError, match=r"^ModuleNotFoundError: .*\n.*Full log"):
        toolchain.build("toy", ["8.0"])


@pytest.mark.parametrize(
    ("log", "status", "cause"),
    [
        ("FAILED: a.o\nc++: fatal error: Killed signal terminated program cc1plus\n", 1, "Killed signal.*MAX_JOBS=1"),
        ("nvcc error   : 'cicc' died due to signal 9 (Kill signal)\n", 1, "cicc.*MAX_JOBS=1"),
        ("", -9, "killed by signal 9"),
        (
            "[1/2] nvcc\nnvcc fatal   : Unsupported gpu architecture 'compute_99'\nRuntimeError: ninja\n",
            1,
            "Unsupported gpu",
        ),
        ("Traceback\nOSError: CUDA_HOME is not set\n", 1, "OSError: CUDA_HOME"),
    ],
)
def test_failures_are_told_apart(log, status, cause):
    assert re.search(cause, compiler.explain(log, status))


@pytest.mark.parametrize("place", ["", "home", "site/nvidia/cu13", "usual"])
def test_finds_nvcc_of_any_minor_version(no_toolkit, tmp_path, monkeypatch, place):
    fake_nvcc(tmp_path / place, "13.1")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    home = (tmp_path / place).resolve()
    assert toolkit.find_toolkit() == toolkit.Toolkit(home, "13.1", home / "bin" / "nvcc")


def test_sees_through_a_wrapper_script(no_toolkit, tmp_path):
    fake_nvcc(tmp_path, "13.0", top=tmp_path / "real")
    assert toolkit.find_toolkit().home == (tmp_path / "real").resolve()


@pytest.mark.slow
def test_torch_is_given_the_nvcc_that_lies_outside_its_home(nvcc, toy_sources, tmp_path, monkeypatch):
    """As conda-forge's does."""
    found = toolkit.find_toolkit()
    monkeypatch.setattr(commands, "find_toolkit", lambda _: replace(found, nvcc=tmp_path / "my nvcc"))
    (steps,) = commands.commands_for({toolchain.Recipe("toy", (90,)): tmp_path}).values()
    assert shlex.split(steps.units[toy_sources / "kernel.cu"])[0] == str(tmp_path / "my nvcc")


@pytest.mark.parametrize(
    ("version", "capability", "flaw"),
    [
        ("12.4", (8, 0), "need 12.5"),
        ("12.6", (12, 0), "sm_120 needs 12.8"),
        ("12.8", (12, 0), None),
        ("12.9", (19, 0), "for sm_190"),
    ],
)
def test_doctor_knows_an_nvcc_that_is_too_old(no_toolkit, tmp_path, monkeypatch, capsys, version, capability, flaw):
    fake_nvcc(tmp_path, version)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(doctor, "_CHECKS", {"nvcc": doctor._CHECKS["nvcc"]})
    for name, answer in {"is_available": True, "device_count": 1, "get_device_capability": capability}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert doctor.report() == (flaw is None) and (flaw or "ok") in capsys.readouterr().out


def test_an_nvcc_that_is_too_old_gives_way_to_a_later_one(no_toolkit, tmp_path, monkeypatch):
    fake_nvcc(tmp_path, "12.6"), fake_nvcc(tmp_path / "usual", "12.8")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert [toolkit.find_toolkit([capability]).version for capability in (90, 120)] == ["12.6", "12.8"]


def test_a_wrong_major_version_names_both_and_the_places_searched(no_toolkit, tmp_path):
    fake_nvcc(tmp_path, "12.8")
    with pytest.raises(BuildError, match=r"CUDA 13\.0.*CUDA_HOME \(unset\): no nvcc.*PATH: CUDA 12\.8.*set CUDA_HOME"):
        toolkit.find_toolkit()


@pytest.mark.parametrize(("cuda", "offers_the_extra"), [("13.0", True), ("12.8", False)])
def test_no_nvcc_at_all_lists_every_place(no_toolkit, monkeypatch, cuda, offers_the_extra):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(BuildError, match=r"CUDA_HOME.*CUDA_PATH.*PATH.*Python's packages.*usual: no nvcc") as failure:
        toolkit.find_toolkit()
    assert (".[nvcc]" in str(failure.value)) == offers_the_extra


def test_doctor_says_how_to_mend(no_toolkit, capsys):
    assert cli.main(["doctor"]) == 1
    lines = {line.split()[1]: line for line in capsys.readouterr().out.splitlines()}
    assert list(lines) == ["torch", "GPU", "nvcc", "compiler", "ninja", "cache"]
    assert lines["torch"].startswith("ok") and "set CUDA_HOME" in lines["nvcc"] and "Install g++" in lines["compiler"]


@pytest.mark.parametrize(("is_built", "verdict"), [(True, "ok"), (False, "MISSING")])
def test_doctor_accepts_a_read_only_cache_once_it_is_whole(tmp_path, monkeypatch, capsys, is_built, verdict):
    monkeypatch.setattr(doctor, "_CHECKS", {"cache": doctor._CHECKS["cache"]})
    monkeypatch.setattr(doctor.Recipe, "for_architectures", lambda *_: SimpleNamespace(entry=tmp_path))
    monkeypatch.setattr(doctor.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(doctor.os, "access", lambda *_: False)
    if is_built:
        write_library(tmp_path / doctor.LIBRARY)
    assert doctor.report() == is_built and capsys.readouterr().out.startswith(verdict)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "9.0", "norm", "nrom"], "unknown kernel family 'nrom'"),
        (["--arch", "6.1"], "expected 7.5 or later"),
        (["--arch", "hopper"], "as in 9.0"),
    ],
)
def test_bad_build_arguments(capsys, arguments, message):
    assert cli.main(["build", *arguments]) == 1
    assert message in capsys.readouterr().err
