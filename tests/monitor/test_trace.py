"""Hand-built traces, in the form in which Kineto exports CUPTI's."""

import pytest
import torch

from fastops.monitor import breakdown, trace
from fastops.monitor.breakdown import Row
from fastops.ops.core.cost import Work

GEMM = "void fastops::gemm::(anonymous namespace)::multiply<fastops::Tile<128, 256>>(fastops::gemm::Params)"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int, float)"


def op(name, identity, start, stop, thread=1):
    arguments = {"External id": identity}
    return {"cat": "cpu_op", "name": name, "tid": thread, "ts": start, "dur": stop - start, "args": arguments}


def kernel(identity, start, stop, name=GEMM, stream=7, device=0, category="kernel"):
    arguments = {"device": device, "stream": stream, **({"External id": identity} if identity else {})}
    return {"cat": category, "name": name, "tid": stream, "ts": start, "dur": stop - start, "args": arguments}


def summary(usage):
    return {owner.name: (owner.is_ours, used.calls, used.microseconds) for owner, used in usage.items()}


OPS = [op("fastops::linear_forward", 1, 0, 5), op("fastops::rms_norm_forward", 2, 5, 9), op("fastops::add", 3, 9, 12)]


def test_a_kernel_that_starts_early_is_not_charged_for_waiting():
    kernels = [kernel(3, 125, 140), kernel(1, 20, 120), kernel(2, 30, 130)]
    assert summary(trace.gpu_usage(OPS + kernels, 0)) == {
        "linear_forward": (True, 1, 100),
        "rms_norm_forward": (True, 1, 10),
        "add": (True, 1, 10),
    }


def test_a_kernel_hidden_behind_another_takes_no_time():
    usage = summary(trace.gpu_usage([*OPS, kernel(1, 20, 120), kernel(2, 30, 40), kernel(3, 50, 125)], 0))
    assert [usage[name][1:] for name in ("linear_forward", "rms_norm_forward", "add")] == [(1, 100), (1, 0), (1, 5)]


def test_streams_share_the_time_in_which_they_overlap():
    kernels = [kernel(1, 0, 100), kernel(2, 60, 140, stream=9), kernel(3, 200, 210), kernel(3, 0, 999, device=1)]
    usage = summary(trace.gpu_usage(OPS + kernels, 0))
    assert [usage[name][2] for name in ("linear_forward", "rms_norm_forward", "add")] == [80, 60, 10]


def test_an_op_answers_for_all_that_its_binding_launches():
    ops = [
        op("fastops::mlp", 1, 0, 50),
        op("fastops::linear_forward", 2, 1, 20),
        op("fastops::copy_into", 3, 2, 5),
        op("fastops::linear_forward", 4, 20, 40),
        op("fastops::rms_norm_backward", 5, 3, 4, thread=2),
    ]
    kernels = [kernel(3, 0, 1), kernel(2, 1, 3), kernel(2, 3, 7, "Memset (Device)", category="gpu_memset")]
    kernels += [kernel(4, 7, 15), kernel(5, 15, 31), kernel(1, 0, 99, "step", category="gpu_user_annotation")]
    assert summary(trace.gpu_usage(ops + kernels, 0)) == {
        "linear_forward": (True, 2, 15),
        "rms_norm_backward": (True, 1, 16),
    }


def test_foreign_kernels_and_those_of_a_graph_go_by_their_own_names():
    ops = [op("torch::autograd::AccumulateGrad", 1, 0, 9), op("aten::add_", 2, 1, 8)]
    kernels = [kernel(2, 0, 1, ADD), kernel(None, 1, 3), kernel(None, 3, 7), kernel(99, 7, 15, "triton_poi_fused_0")]
    assert summary(trace.gpu_usage(ops + kernels, 0)) == {
        "aten::add_: vectorized_elementwise_kernel": (False, 1, 1),
        "kernel multiply": (True, 2, 6),
        "triton_poi_fused_0": (False, 1, 8),
    }


def test_each_call_is_held_against_its_nearer_ceiling():
    rates = {torch.bfloat16: 800e12, torch.float32: 50e12}
    large, thin = Work(400e9, 1e6, torch.bfloat16, False), Work(1e6, 1e9, torch.bfloat16, False)
    assert breakdown.against_ceilings([large, thin], 1.0, rates.get, 4e12) == ("compute", pytest.approx(0.75))
    assert breakdown.against_ceilings([thin], 0.5, rates.get, 4e12) == ("memory", pytest.approx(0.5))
    assert breakdown.against_ceilings([large._replace(dtype=torch.float32)], 16.0, rates.get, 4e12)[1] == 0.5


def test_the_table():
    rows = [
        Row("linear_forward", True, 2, 5.0, 3e12, 1e9, "compute", 0.75),
        Row("gemm", True, 1, 1.0, 9, 3e9, "memory", 0.9),
    ]
    lines = breakdown.table([*rows, Row("aten::add_", False, 4, 1.5)], 10.0, is_gpu=True).splitlines()
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "fastops 3 6.000 60.0%",
        "linear_forward 2 5.000 50.0% 600 TFLOP/s 75%",
        "gemm 1 1.000 10.0% 3 TB/s 90%",
        "not fastops 4 1.500 15.0%",
        "aten::add_ 4 1.500 15.0%",
        "GPU idle 2.500 25.0%",
        "total 10.000 100.0%",
    ]
