"""The checks that stand in for a GPU can themselves fail."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastops import toolchain
from tests import emulator, gpu_record, kernel_report
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate


def ptxas_log(kernel, spilled):
    return f"ptxas info    : Function properties for {kernel}\n    8 bytes stack frame, {spilled} bytes spill stores\n"


def test_kernel_report_finds_spills_and_serialised_wgmma():
    assert kernel_report.problems_in(ptxas_log("_Z1kIfEvv", 0) + ptxas_log("_Z1kIdEvv", 16)) == []
    assert kernel_report.problems_in(ptxas_log("_Z1kIfEvv", 40)) == ["40 bytes spilled in void k<float>()"]
    assert kernel_report.problems_in("ptxas info    : (C7510) Potential Performance Loss: serialized") == ["serialized"]


def test_kernel_report_compiles_for_all_architectures_and_reads_spills_for_two(tmp_path, monkeypatch, capsys):
    def build_all(recipes):
        if recipes[0].targets == ["89"]:
            raise toolchain.BuildError("no such instruction")
        return [tmp_path / "library.so"]

    (tmp_path / "build.log").write_text(ptxas_log("_Z1kIfEvv", 40))
    monkeypatch.setattr(toolchain, "build_all", build_all)
    assert kernel_report.main(["--all-architectures"])
    report = capsys.readouterr().out
    assert re.findall(r"compiles for (\S+)\.", report) == ["9.0", "8.0", "7.5", "8.6", "10.0", "12.0"]
    assert re.findall(r"(\S+): 40 bytes", report) == ["9.0", "8.0"] and "8.9: no such instruction" in report


def test_gpu_record_minds_code_but_not_its_layout():
    written = gpu_record.tokens_of('f(a,\n  "b // c");  // why')
    assert written == gpu_record.tokens_of('f(a, "b // c");') != gpu_record.tokens_of('f(a, "b // d");')


THIS_TEST = "tests/test_ci_checks.py::test"


@pytest.fixture
def run_on_a_gpu(tmp_path, monkeypatch):
    """Tells a recorder that one test, which called the norms, had this outcome."""
    monkeypatch.setattr(gpu_record, "RECORD", tmp_path / "record.json")

    def run(outcome, is_whole=True):
        option = SimpleNamespace(keyword="", deselect=None, markexpr="cuda", slow=is_whole)
        recorder = gpu_record.Recorder(SimpleNamespace(option=option, args_source=pytest.Config.ArgsSource.TESTPATHS))
        for when, result in (("call", outcome), ("teardown", "passed")):
            properties = [("gpu", ["a card", ["norm"]])]
            recorder.pytest_runtest_logreport(
                pytest.TestReport(THIS_TEST, None, {}, result, None, when, user_properties=properties)
            )
        recorder.pytest_sessionfinish(SimpleNamespace(shouldfail=False), pytest.ExitCode(outcome == "failed"))

    return run


def test_gpu_record_only_warns_of_newer_sources(run_on_a_gpu, monkeypatch, capsys):
    run_on_a_gpu("passed")
    assert not gpu_record.main() and " norm," not in capsys.readouterr().out
    monkeypatch.setattr(gpu_record, "digest", lambda family: "newer")
    assert not gpu_record.main() and " norm," in capsys.readouterr().out


@pytest.mark.parametrize("is_whole", [False, True])
def test_gpu_record_fails_until_a_change_has_mended_the_failure(run_on_a_gpu, is_whole, monkeypatch, capsys):
    run_on_a_gpu("failed")
    assert gpu_record.main() and THIS_TEST in capsys.readouterr().out
    run_on_a_gpu("passed", is_whole)
    assert gpu_record.main(), "a flaky failure was forgotten"
    monkeypatch.setattr(gpu_record, "digest", lambda family: "newer")
    assert gpu_record.main(), "a change counted before it had run"
    run_on_a_gpu("passed", is_whole)
    assert not gpu_record.main()


def causal_attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("fault", ["last rows scaled", "one row scaled", "one row lost", "keys lost"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tolerance_sees_a_fault_in_small_rows(fault, dtype):
    """The first rows of causal attention are some thirty times as large as the last."""
    q, k, v = torch.randn(3, 1, 2, 2048, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact, peer = causal_attention(q.double(), k.double(), v.double()), causal_attention(q, k, v)
    ours = exact.to(dtype)
    assert_as_accurate(ours, peer, exact)
    if fault == "keys lost":
        ours[:, :, -64:] = causal_attention(q, k, v * (torch.arange(2048) // 64 != 7)[:, None])[:, :, -64:]
    else:
        rows = slice(-512, None) if fault == "last rows scaled" else 2000
        ours[0, 1, rows] *= 0 if fault == "one row lost" else 1.10
    with pytest.raises(AssertionError, match="is off by"):
        assert_as_accurate(ours, peer, exact, GRADIENT_FACTOR)


@pytest.mark.skipif(emulator.why_unavailable() is not None, reason=str(emulator.why_unavailable()))
@pytest.mark.parametrize("kernel", ["read_across_warps", "read_async_copy", "wait_for_arrival"])
def test_the_emulator_exposes_missing_synchronisation(kernel):
    library = ctypes.CDLL(str(emulator.build("faults", [Path(emulator.__file__).with_name("faults.cu")])))
    assert getattr(library, kernel)(1) == 1
    assert getattr(library, kernel)(0) == 0


def test_a_change_to_one_family_clears_a_failure_in_all_that_its_test_calls():
    test = "tests/test_docs.py::test"
    states = {"copy": gpu_record.state_of("copy", test), "gemm": gpu_record.state_of("gemm", test)}
    record = {family: {"failed": [test], "failed_in": {test: state}} for family, state in states.items()}
    gpu_record.clear_mended(record, {test})
    record["gemm"]["failed_in"][test] = "an earlier state"
    gpu_record.clear_mended(record, set())
    assert [entry["failed"] for entry in record.values()] == [[test], [test]]
    gpu_record.clear_mended(record, {test})
    assert [entry["failed"] for entry in record.values()] == [[], []]
