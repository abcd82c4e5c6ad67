"""Values and gradients of every op in the case table, on every backend."""

from functools import partial

import numpy as np
import pytest
import torch

from fastops import functional as F
from tests.cases import CASES
from tests.ops.comparison import (
    DTYPES,
    HALF_DTYPES,
    LAYOUTS,
    as_tuple,
    assert_matches_reference,
    dtype_name,
    every_other,
    gradients,
    leaves,
    off_by_one,
    reversed_strides,
    saved_in,
    upstream_for,
)
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size", "ignore:.* are broadcast")
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


def each(field, cases=CASES):
    rows = [
        pytest.param(case, item, id=f"{case.name}-{i}") for case in cases for i, item in enumerate(getattr(case, field))
    ]
    return pytest.mark.parametrize(("case", "sample"), rows)


def check(case, sample, dtype, device, **layouts):
    tensors, call = sample.make(dtype, device)
    assert_matches_reference(partial(call, case.op), partial(call, case.reference), tensors, **layouts)


def test_every_public_op_has_a_case():
    assert sorted(case.name for case in CASES if case.op is getattr(F, case.name, None)) == sorted(F.__all__)


@every_dtype
@each("samples")
def test_values_and_gradients(backend, case, sample, dtype):
    backend.must_launch = case.op is not F.cast or sample.args[1] != dtype
    check(case, sample, dtype, backend.device)


@every_dtype
@each("large")
def test_large(gpu, case, sample, dtype):
    check(case, sample, dtype, "cuda")


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)
@each("samples", [case for case in CASES if case.lower_paths])
@pytest.mark.slow
def test_lower_paths(kernels, monkeypatch, case, sample, dtype):
    for path in case.lower_paths:
        monkeypatch.setenv("FASTOPS_PATH", path)
        torch.manual_seed(0)
        check(case, sample, dtype, kernels.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@each("empty")
def test_empty(backend, case, sample, dtype):
    backend.must_launch = False
    check(case, sample, dtype, backend.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("layout", LAYOUTS)
@every_case
def test_any_strides(backend, case, layout, dtype):
    check(case, case.samples[0], dtype, backend.device, lay_out=layout)


@every_case
def test_broadcast_upstream_gradient(backend, case):
    check(
        case,
        case.samples[0],
        torch.bfloat16,
        backend.device,
        lay_out_upstream=lambda g: g[:1].expand_as(g) if g.dim() else g,
    )


@every_case
def test_the_upstream_gradient_has_strides_of_its_own(backend, case):
    """Transposed, and as `sum()` gives it. The second cancels in a softmax or a norm, so a copy is the reference."""
    tensors, call = case.samples[0].make(torch.bfloat16, backend.device)
    for lay_out in (reversed_strides, lambda g: g.new_ones(()).expand_as(g)):
        outputs = call(case.op, *tensors)
        upstream = [lay_out(g) for g in upstream_for(outputs)]
        copied = gradients(call(case.op, *tensors), tensors, [g.contiguous() for g in upstream])
        for mine, expected in zip(gradients(outputs, tensors, upstream), copied, strict=True):
            assert_as_accurate(mine, expected, expected)


@pytest.mark.parametrize("layout", [reversed_strides, every_other, off_by_one])
@each("samples")
@pytest.mark.slow
def test_saved_tensors_may_come_back_with_other_strides(backend, case, sample, layout):
    backend.must_launch = case.op is not F.cast
    tensors, call = sample.make(torch.bfloat16, backend.device)

    def op(*tensors):
        with saved_in(layout):
            return call(case.op, *tensors)

    assert_matches_reference(op, partial(call, case.reference), tensors)


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
@every_case
def test_gradcheck(backend, case):
    tensors, call = case.small.make(torch.float64, backend.device)
    # A cast has one side in float32, but it is linear, so a long step is exact enough.
    torch.autograd.gradcheck(partial(call, case.op), tensors, eps=2**-4 if case.op is F.cast else 1e-6)


@every_case
def test_each_gradient_alone(backend, case):
    tensors, call = case.small.make(torch.float32, backend.device)
    for chosen in [x for x in tensors if x.requires_grad]:
        alone = [x.detach().requires_grad_(x is chosen) for x in tensors]
        assert_matches_reference(partial(call, case.op), partial(call, case.reference), alone)


@every_case
def test_inference_matches_training(backend, case):
    tensors, call = case.samples[0].make(torch.bfloat16, backend.device)
    with torch.inference_mode():
        inferred = call(case.op, *tensors)
    torch.testing.assert_close(inferred, call(case.op, *tensors), rtol=0, atol=0)


@pytest.mark.parametrize("half", HALF_DTYPES, ids=dtype_name)
@pytest.mark.parametrize("first_is_half", [False, True])
@every_case
def test_autocast(backend, case, half, first_is_half):
    """Float32 parameters, and an input that is float32 or comes from a half-precision layer."""
    tensors, call = case.samples[0].make(torch.float32, backend.device)
    if first_is_half:
        halves = 2 if case.op in (F.swiglu, F.geglu, F.grouped_mm) else 1
        tensors[:halves] = leaves(tensors[:halves], lambda x: x.to(half) if x.is_floating_point() else x)
    backend.must_launch = case.op is not F.cast
    exact_in = leaves(tensors, lambda x: x.double() if x.is_floating_point() else x)
    with torch.autocast(backend.device, half):
        ours, peer = as_tuple(call(case.op, *tensors)), as_tuple(call(case.reference, *tensors))
    exact, upstream = as_tuple(call(case.reference, *exact_in)), upstream_for(peer)
    assert [y.dtype for y in ours] == [y.dtype for y in peer]
    runs = [(ours, tensors), (peer, tensors), (exact, exact_in)]
    for mine, theirs, truth in zip(
        *[(*outputs, *gradients(outputs, inputs, upstream)) for outputs, inputs in runs], strict=True
    ):
        assert mine.dtype == theirs.dtype
        assert_as_accurate(mine.to(half), theirs, truth, GRADIENT_FACTOR)


@each("bad")
def test_bad_input(device, case, sample):
    sample, error, message = sample
    tensors, call = sample.make(torch.float32, device)
    with pytest.raises(error, match=f"fastops.{case.name}: .*{message}"):
        call(case.op, *tensors)


@pytest.mark.parametrize("case", [case for case in CASES if case.small.recipes[1:]], ids=lambda case: case.name)
def test_none_for_a_tensor_is_an_option_or_a_clear_error(case):
    tensors, call = case.small.make(torch.float32, "cpu")
    for index in range(1, len(tensors)):
        try:
            call(case.op, *tensors[:index], None, *tensors[index + 1 :])
        except (TypeError, ValueError) as error:
            assert str(error).startswith("fastops.")


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("factor", [0, 1.05, torch.nan])
def test_the_comparison_rejects_wrong_results(dtype, factor):
    exact = torch.randn(64, 64, dtype=torch.float64) @ torch.randn(64, 64, dtype=torch.float64)
    assert_as_accurate(exact.to(dtype), exact.to(dtype), exact)
    with pytest.raises(AssertionError):
        assert_as_accurate(exact.to(dtype) * factor, exact.to(dtype), exact, GRADIENT_FACTOR)


def as_numpy(value):
    if type(value) in (tuple, list):
        return type(value)(map(as_numpy, value))
    return np.int64(value) if type(value) is int and abs(value) < 2**63 else value


@each("samples")
def test_an_integer_may_be_numpy_s(case, sample):
    def with_numpy(*args, **options):
        return case.op(*as_numpy(args), **{name: as_numpy(value) for name, value in options.items()})

    tensors, call = sample.make(torch.float32, "cpu")
    results = []
    for op in (case.op, with_numpy):
        torch.manual_seed(0)
        results.append(call(op, *tensors))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
