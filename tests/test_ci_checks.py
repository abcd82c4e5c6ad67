"""The checks that stand in for a GPU can themselves fail."""

import ctypes
import json
import re
from pathlib import Path

import pytest

from fastops import toolchain
from fastops.toolchain import sources
from tests import emulator, gpu_record, kernel_report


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


def test_gpu_record_lists_what_changed_or_failed(tmp_path, monkeypatch):
    record = {
        family: {"sources": gpu_record.digest(family), "passed": 1, "failed": []} for family in sources.families()
    }
    record["gemm"] |= {"sources": "older", "failed": ["first"]}
    record["norm"]["failed"] = ["first", "second"]
    del record["rope"]
    monkeypatch.setattr(gpu_record, "RECORD", tmp_path / "record.json")
    gpu_record.RECORD.write_text(json.dumps(record))
    assert gpu_record.unchecked_families() == ["gemm", "norm", "rope", "fusion"]
    gpu_record.clear_failures({"first"})
    assert "norm" in gpu_record.unchecked_families()
    gpu_record.clear_failures({"second"})
    assert gpu_record.unchecked_families() == ["gemm", "rope", "fusion"]
    assert json.loads(gpu_record.RECORD.read_text())["gemm"]["failed"] == ["first"]


@pytest.mark.skipif(emulator.why_unavailable() is not None, reason=str(emulator.why_unavailable()))
@pytest.mark.parametrize("kernel", ["read_across_warps", "read_async_copy", "wait_for_arrival"])
def test_the_emulator_exposes_missing_synchronisation(kernel):
    library = ctypes.CDLL(str(emulator.build("faults", [Path(emulator.__file__).with_name("faults.cu")])))
    assert getattr(library, kernel)(1) == 1
    assert getattr(library, kernel)(0) == 0
