import math

import pytest
import torch

from fastops import optim
from tests.ops.comparison import DTYPES, LAYOUTS, dtype_name
from tests.optim.training import make_parameters, set_gradients
from tests.tolerance import assert_as_accurate


def clipped(clip, device, dtype, *arguments, lay_out=torch.clone):
    parameters = make_parameters(device, dtype, [(3,), (), (33, 7), (20000,)])
    set_gradients(parameters[1:], 2, lay_out)
    norm = clip(iter(parameters), *arguments)
    return norm, torch.cat([parameter.grad.flatten() for parameter in parameters[1:]])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("norm_type", [1, 2, 3, math.inf])
@pytest.mark.parametrize("max_norm", [1.0, 1e6])
def test_matches_torch(backend, max_norm, norm_type, dtype):
    ours = clipped(optim.clip_grad_norm_, backend.device, dtype, max_norm, norm_type)
    peer, exact = (
        clipped(torch.nn.utils.clip_grad_norm_, backend.device, d, max_norm, norm_type) for d in (dtype, torch.float64)
    )
    for mine, theirs, truth in zip(ours, peer, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert_as_accurate(mine, theirs, truth)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, layout):
    ours = clipped(optim.clip_grad_norm_, backend.device, torch.float64, 1.0, lay_out=layout)
    torch.testing.assert_close(ours, clipped(torch.nn.utils.clip_grad_norm_, backend.device, torch.float64, 1.0))


@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_a_nan_gradient_gives_a_nan_norm(backend, norm_type):
    parameters = make_parameters(backend.device)
    set_gradients(parameters, 0)
    parameters[-1].grad[5] = math.nan
    with pytest.raises(RuntimeError, match="the total norm is nan"):
        optim.clip_grad_norm_(parameters, 1.0, norm_type, error_if_nonfinite=True)
    assert parameters[0].grad.isfinite().all()
    assert optim.clip_grad_norm_(parameters, 1.0, norm_type).isnan()


def test_no_gradients():
    assert optim.clip_grad_norm_(make_parameters("cpu"), 1.0) == 0


def test_bad_norm_type():
    with pytest.raises(ValueError, match=r"norm_type is -1\.0"):
        optim.clip_grad_norm_([], 1.0, -1)
