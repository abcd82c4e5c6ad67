"""Products of which one triangle is computed, on every path and tile."""

import pytest
import torch

from fastops.ops.matrix.symmetric import symmetric_gemm
from tests.ops.comparison import LAYOUTS
from tests.tolerance import assert_as_accurate

PLANS = ["sm90 wide,1,2", "sm90 ping_pong,1,1", "sm90 ping_pong,1,2", "sm80 ", "simt "]


@pytest.fixture(params=PLANS, ids=str.strip)
def each_plan(request, monkeypatch):
    for name, value in zip(("FASTOPS_PATH", "FASTOPS_GEMM_PLAN"), request.param.split(" "), strict=True):
        monkeypatch.setenv(name, value)


def check(device, batch, n, k, with_c=True, lay_out_a=torch.clone, lay_out_b=lambda x: x, lay_out_c=torch.clone):
    x, c = torch.randn(*batch, n, k, device=device).half(), torch.randn(*batch, n, n, device=device).half()
    c = c + c.mT

    def formula(dtype):
        eye = torch.eye(n, device=device, dtype=dtype)
        return 0.25 * x.to(dtype) @ x.to(dtype).mT - 1.5 * c.to(dtype) * with_c + 3 * eye

    ours = symmetric_gemm(lay_out_a(x), lay_out_b(x.mT), lay_out_c(c) if with_c else None, 0.25, -1.5, 3.0)
    assert_as_accurate(ours, formula(torch.float32).half(), formula(torch.float64))


@pytest.mark.parametrize(
    ("batch", "n", "k", "with_c"),
    [((), 8, 3, True), ((2, 2), 136, 72, False), ((2,), 328, 200, True), ((1,), 528, 16, False), ((2,), 16, 0, True)],
)
def test_sizes(kernels, each_plan, batch, n, k, with_c):
    check(kernels.device, batch, n, k, with_c)


@pytest.mark.parametrize("transposes_a", [False, True])
@pytest.mark.parametrize("transposes_b", [False, True])
def test_either_operand_may_be_transposed(kernels, each_plan, transposes_a, transposes_b):
    lay_out_a = (lambda x: x.mT.contiguous().mT) if transposes_a else torch.clone
    check(kernels.device, (2,), 264, 72, True, lay_out_a, torch.Tensor.contiguous if transposes_b else torch.clone)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, layout):
    check(backend.device, (2,), 24, 13, True, layout, layout, layout)


@pytest.mark.parametrize("n", [1024, 1288, 2184])
def test_every_band_of_the_triangle(kernels, monkeypatch, n):
    monkeypatch.setenv("FASTOPS_GEMM_PLAN", "ping_pong,1,1")
    check(kernels.device, (), n, 8, with_c=False)


@pytest.mark.parametrize(("batch", "n", "k"), [((3,), 2048, 8192), ((20,), 768, 768), ((1,), 4872, 4104)])
def test_many_waves(gpu, each_plan, batch, n, k):
    check("cuda", batch, n, k)


@pytest.mark.parametrize("path", ["sm90", "sm80"])
def test_the_upper_tiles_are_copied_and_not_computed(kernels, monkeypatch, path):
    if kernels.name == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("without tensor cores every tile is computed")
    monkeypatch.setenv("FASTOPS_PATH", path)
    a, b = (torch.randn(shape, device=kernels.device).half() for shape in ((320, 8), (8, 320)))
    ours, exact = symmetric_gemm(a, b, None, 1.0, 0.0, 0.0), (a.float() @ b.float()).half()
    torch.testing.assert_close(ours[256:], exact[256:])
    assert torch.equal(ours[:256, 256:], ours[256:, :256].T)


@pytest.mark.parametrize(("m", "n", "dtype"), [(8, 16, torch.half), (12, 12, torch.half), (8, 8, torch.bfloat16)])
def test_a_wrong_direct_call_is_refused(kernels, m, n, dtype):
    kernels.must_launch = False
    a, b = (torch.ones(shape, device=kernels.device, dtype=dtype) for shape in ((m, 8), (8, n)))
    with pytest.raises(ValueError, match="symmetric_gemm: expected float16 matrices with a square product"):
        symmetric_gemm(a, b, None, 1.0, 0.0, 0.0)
