"""Every op in the case table follows its tensors' device, and refuses tensors on several."""

import pytest
import torch

from tests.cases import CASES
from tests.ops.comparison import as_tuple, gradients, leaves, upstream_for

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
with_several_tensors = pytest.mark.parametrize(
    "case", [case for case in CASES if len(case.small.recipes) > 1], ids=lambda case: case.name
)


def assert_refuses_each_tensor_on(other, case, device):
    tensors, call = case.small.make(torch.float32, device)
    for chosen in tensors:
        with pytest.raises(ValueError, match=r"fastops\.\w+: the device of .* like the others"):
            call(case.op, *[x.to(other) if x is chosen else x for x in tensors])


@with_several_tensors
def test_mixed_kinds_of_device_are_refused(device, case):
    assert_refuses_each_tensor_on("cpu" if device == "cuda" else "meta", case, device)


@two_gpus
@with_several_tensors
def test_mixed_gpus_are_refused(gpu, case):
    assert_refuses_each_tensor_on("cuda:1", case, "cuda:0")


@two_gpus
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_gpu_that_is_not_current(gpu, case, dtype):
    if torch.cuda.get_device_name(0) != torch.cuda.get_device_name(1):
        pytest.skip("unlike GPUs add in different orders")
    tensors, call = case.samples[0].make(dtype, "cuda:0")
    upstream = upstream_for(call(case.op, *tensors))

    def results(device):
        inputs = leaves(tensors, lambda x: x.to(device))
        outputs = as_tuple(call(case.op, *inputs))
        return [*outputs, *gradients(outputs, inputs, [g.to(device) for g in upstream])]

    with torch.cuda.device(0):
        first, second = results("cuda:0"), results("cuda:1")
        assert torch.cuda.current_device() == 0
    assert {x.device for x in second} == {torch.device("cuda:1")}
    torch.testing.assert_close(second, first, check_device=False)
