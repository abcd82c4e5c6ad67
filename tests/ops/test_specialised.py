"""What the case table cannot say about the narrow MLP, volume rendering and the sparse product."""

import math
import subprocess
import sys
from functools import partial

import pytest
import torch

import fastops
from fastops import functional as F
from tests.cases import narrow_mlp, render
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name, leaves

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_the_narrow_module_is_its_layers_in_turn(device):
    module = fastops.nn.NarrowMLP(5, 24, 3, activation="silu").to(device)
    x = torch.randn(7, 5, device=device)
    torch.testing.assert_close(module(x), module.layers[1](F.silu(module.layers[0](x))))


def test_a_narrow_mlp_saves_no_activation(device):
    tensors, call = narrow_mlp.sample([9], 8, 16, 16, 8).make(torch.float32, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        call(F.narrow_mlp, *tensors)
    assert saved == [x.data_ptr() for x in tensors]


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("wanted", ["x", "parameters", "all"])
def test_a_narrow_mlp_is_exact_on_small_integers(backend, monkeypatch, width, wanted):
    """Nothing is rounded, so ReLU's gradient is certain, and one misplaced row or column shows."""
    monkeypatch.setattr("fastops.ops.specialised.narrow_mlp._CHUNK_ROWS", 70)
    x, grad = torch.randint(-1, 2, (2, 150, width), device=backend.device).half()
    parameters = []
    for _ in range(3):
        signs = torch.randint(-1, 2, (width + 1, width), device=backend.device).half()
        parameters += [(signs[1:] * (torch.rand_like(signs[1:]) < 4 / width)), signs[0].clone()]
    tensors = [x.requires_grad_(wanted != "parameters"), *[p.requires_grad_(wanted != "x") for p in parameters]]
    results = []
    for op, inputs in (F.narrow_mlp, tensors), (narrow_mlp.reference, leaves(tensors, torch.Tensor.double)):
        y = op(*inputs)
        results.append([y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], grad.to(y.dtype))])
    torch.testing.assert_close(results[0], [exact.half() for exact in results[1]], rtol=0, atol=0)


def test_uniform_fog_follows_beer_s_law(backend):
    density = torch.full((1, 100), 0.5, dtype=torch.float64, device=backend.device)
    color, _, opacity, weights = F.volume_render(density, torch.ones_like(density)[..., None], density / 25)
    assert [color.item(), opacity.item()] == pytest.approx([1 - math.exp(-1)] * 2, rel=1e-12)
    assert weights[0, 50].item() == pytest.approx(math.exp(-0.5) - math.exp(-0.51), rel=1e-12)


def test_an_infinite_density_hides_what_is_behind_it(backend):
    density = torch.zeros(40, device=backend.device)
    density[3], density[4:] = math.inf, 1
    color, depth, opacity, _ = F.volume_render(
        density, torch.arange(40.0).to(density)[:, None], torch.ones_like(density)
    )
    assert [color.item(), depth.item(), opacity.item()] == [3, 3.5, 1]


def test_a_huge_last_step_spoils_no_other_sample(backend):
    """NeRF ends each ray with a step of 1e10."""
    (density, color, step, distance), _ = render.sample(4, 70, distance=True).make(torch.float32, backend.device)
    step = step.detach().index_fill(1, torch.tensor([69], device=step.device), 1e10)

    def render_with(op, density, color):
        return op(density, color, step.to(density), distance=distance.detach().to(density))

    assert_matches_reference(
        partial(render_with, F.volume_render), partial(render_with, render.reference), [density, color]
    )


@pytest.mark.parametrize("result", range(4), ids=["color", "depth", "opacity", "weights"])
def test_each_rendered_result_alone_has_a_gradient(backend, result):
    tensors, _ = render.sample(3, 40).make(torch.float64, backend.device)
    tensors[1].requires_grad_(result == 0)
    assert_matches_reference(lambda *x: F.volume_render(*x)[result], lambda *x: render.reference(*x)[result], tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_a_csr_tensor_gets_a_csr_gradient(backend, dtype):
    full, dense, grad = (torch.randint(-1, 2, s).to(backend.device, dtype) for s in [(6, 9), (9, 4), (6, 4)])
    matrix = full.to_sparse_csr().requires_grad_()
    product = F.sparse_mm(matrix, dense.requires_grad_())
    product.backward(grad)
    assert matrix.grad.layout == torch.sparse_csr
    assert torch.equal(product, full @ dense) and torch.equal(dense.grad, full.T @ grad)
    assert torch.equal(matrix.grad.to_dense(), grad @ dense.T * (full != 0))


def test_other_sparse_matrices_are_refused(device):
    full = torch.ones(2, 3, 4, device=device)
    for matrix, error in [
        (full[0].to_sparse(), TypeError),
        (full[0].to_sparse_csc(), TypeError),
        (full.to_sparse_csr(), ValueError),
        (full[0, :, :3].to_sparse_csr(), ValueError),
    ]:
        with pytest.raises(error, match=r"fastops\.sparse_mm: .*matrix"):
            F.sparse_mm(matrix, full[0].T)


def test_a_sparse_product_reads_only_the_rows_that_it_names(backend):
    dense = torch.tensor([math.nan, 2, math.inf], device=backend.device)[:, None].repeat(1, 8)
    offsets, columns = (torch.tensor(x, device=backend.device) for x in ([0, 1, 1], [1]))
    assert F.sparse_mm((offsets, columns, dense.new_ones(1)), dense).tolist() == [[2] * 8, [0] * 8]


@pytest.mark.parametrize("terms", [5, 150, 1200])
def test_sums_that_cancel_lose_about_one_rounding_step(kernels, terms):
    """One such sum misses the tolerance now and then, as torch's does against ours. So 64 are judged by their norm."""
    values, dense = torch.randn(2, 64, terms).to(kernels.device)
    offsets, columns = (torch.arange(n, device=kernels.device) for n in (65, 64 * terms))
    ours = F.sparse_mm((offsets * terms, columns, values.flatten()), dense.view(-1, 1))[:, 0]
    exact = (values.double() * dense).sum(1)
    assert (ours - exact).norm() <= 1.5 * torch.finfo(torch.float32).eps * exact.norm()


def sparse_call(offsets, columns):
    return f"F.sparse_mm((index({offsets}), index({columns}), x[0]), x)"


MALFORMED = {
    "high column": sparse_call([0, 1, 3], [0, 3, 1]),
    "offsets that fall": sparse_call([0, 2, 1, 3], [0, 1, 2]),
    "rays past the end": "F.volume_render(x[0], x, x[0], offsets=index([0, 1, 4]))[0]",
    "negative column": sparse_call([0, 1, 3], [0, -1, 1]),
    "column that is valid in 32 bits": sparse_call([0, 1, 3], [0, 1 << 32, 1]),
    "negative offset": sparse_call([0, -1, 3], [0, 1, 2]),
    "late first offset": sparse_call([1, 2, 3], [0, 1, 2]),
    "early last offset": sparse_call([0, 1, 2], [0, 1, 2]),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_indices_are_an_error(backend, fault):
    program = (
        "import functools, torch; from fastops import functional as F;"
        f"index = functools.partial(torch.tensor, device='{backend.device}');"
        f"x = torch.ones(3, 3, device='{backend.device}'); {MALFORMED[fault]}.cpu()"
    )
    if backend.name != "cuda":
        with pytest.raises((IndexError, RuntimeError), match=r"out of range|trap"):
            exec(program, {})
    elif fault in list(MALFORMED)[:3]:  # A trap leaves the process's CUDA context unusable.
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert result.returncode != 0 and "out of range" in result.stdout + result.stderr
    else:
        pytest.skip("it would take a process of its own, to reach an assertion that another fault reaches")
