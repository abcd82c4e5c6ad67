"""Every op in the case table, under the rest of PyTorch: compile, export, checkpointing, streams and graphs."""

from functools import partial
from itertools import chain

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.cases import CASES
from tests.ops.comparison import as_tuple, gradients, leaves, upstream_for
from tests.tolerance import assert_as_accurate

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


def prepare(case, device, sample=None):
    """The op as a function of tensors, those tensors, and a function that gives its outputs and gradients."""
    tensors, call = (sample or case.samples[0]).make(torch.bfloat16, device)
    function = partial(call, case.op)
    upstream = upstream_for(function(*tensors))

    def results(variant=function, inputs=tensors):
        outputs = as_tuple(variant(*inputs))
        return [y.detach() for y in outputs], gradients(outputs, inputs, upstream)

    return function, tensors, results


@pytest.mark.slow
def test_compiles_whole_with_dynamic_shapes(device, case):
    torch.compiler.reset()
    function, _, results = prepare(case, device, case.small)
    assert_identical(results(torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")), results())


@pytest.mark.slow
def test_export_keeps_gradients(device, case):
    function, tensors, results = prepare(case, device, case.small)

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    assert_identical(results(torch.export.export(Wrapper(), tuple(tensors), strict=True).module()), results())


def test_checkpointing(device, case):
    function, _, results = prepare(case, device)
    assert_identical(results(partial(checkpoint, function, use_reentrant=False)), results())


def test_output_may_be_modified_in_place(device, case):
    function, tensors, _ = prepare(case, device)
    assert as_tuple(function(*tensors))[0].mul_(2).requires_grad


def test_meta_tensors(case):
    tensors, call = case.samples[0].make(torch.float32, "cpu")
    on_meta = as_tuple(call(case.op, *leaves(tensors, lambda x: x.to("meta"))))
    assert [y.shape for y in on_meta] == [y.shape for y in as_tuple(call(case.reference, *tensors))]


def test_runs_in_torch_s_deterministic_mode(device, case):
    """In it, torch refuses some ops of its own and fills fresh memory with NaN, and we may add in another order."""
    _, _, results = prepare(case, device)
    expected = results()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = results(), results()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(first, second)
    for mine, usual in zip(chain(*first), chain(*expected), strict=True):
        assert_as_accurate(mine, usual, usual)


def test_repeats_bit_for_bit_without_a_host_sync(gpu, case):
    _, _, results = prepare(case, "cuda", (case.large or case.samples)[0])
    first = results()
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [results() for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(repeats, [first] * 10)


def test_side_stream_behind_a_slow_producer(gpu, case):
    _, tensors, results = prepare(case, "cuda")
    expected, late = results(), leaves(tensors, torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for stale, fresh in zip(late, tensors, strict=True):
            stale.detach().copy_(fresh.detach())
        actual = results(inputs=late)
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def test_graph_replay_on_new_input(gpu, case):
    _, tensors, results = prepare(case, "cuda")
    expected, static = results(), leaves(tensors, torch.zeros_like)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = results(inputs=static)
    for stale, fresh in zip(static, tensors, strict=True):
        stale.detach().copy_(fresh.detach())
    graph.replay()
    assert_identical(actual, expected)
