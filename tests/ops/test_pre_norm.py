import pytest
import torch
from torch.nn import functional as F

from fastops.ops.blocks.pre_norm import normed_gated_mlp, normed_projections
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate

WIDTH, HIDDEN, EPS = 64, 96, 1e-5
SHAPES = [(2, 20, WIDTH), (WIDTH,), (WIDTH, WIDTH), (WIDTH,), (32, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH)]
SHAPES += [(WIDTH, HIDDEN)]


def ours(x, gain, w_q, b_q, w_k, *mlp):
    stream, both = normed_projections(x, gain, EPS, [(w_q, b_q), (w_k, b_q[:32])])
    return normed_gated_mlp(stream, gain, EPS, mlp, "silu"), *both.split([WIDTH, 32], -1)


def plain(x, gain, w_q, b_q, w_k, w_gate, w_up, w_down):
    normed = F.rms_norm(x, (WIDTH,), None, EPS).to(x.dtype) * gain
    update = F.linear(F.silu(F.linear(normed, w_gate)) * F.linear(normed, w_up), w_down)
    return x + update, F.linear(normed, w_q, b_q), F.linear(normed, w_k, b_q[:32])


def make_inputs(device, dtype):
    scaled = [torch.randn(shape) * (shape[1] ** -0.5 if len(shape) == 2 else 1) for shape in SHAPES]
    return [x.to(device, dtype).requires_grad_() for x in scaled]


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float64, False), (torch.bfloat16, False), (torch.float32, True)], ids=str
)
def test_values_and_gradients(backend, dtype, autocast):
    inputs = make_inputs(backend.device, dtype)
    upstream = [torch.randn(2, 20, size).to(backend.device, torch.bfloat16) for size in (WIDTH, WIDTH, 32)]

    def results(function, inputs):
        with torch.autocast(backend.device, torch.bfloat16, enabled=autocast):
            outputs = function(*inputs)
        grads = [grad.to(output.dtype) for grad, output in zip(upstream, outputs, strict=True)]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]

    sides = results(ours, inputs), results(plain, inputs), results(plain, [x.double() for x in inputs])
    for index, (mine, peer, exact) in enumerate(zip(*sides, strict=True)):
        assert mine.dtype == peer.dtype
        assert_as_accurate(mine, peer, exact, **({"factor": GRADIENT_FACTOR} if index > 2 else {}), what=str(index))


@pytest.mark.parametrize("wanted", range(len(SHAPES)))
def test_each_gradient_alone(backend, wanted):
    inputs = [x.detach() for x in make_inputs(backend.device, torch.float64)]
    inputs[wanted].requires_grad_()
    totals = [sum(output.sin().sum() for output in function(*inputs)) for function in (ours, plain)]
    torch.testing.assert_close(*[torch.autograd.grad(total, inputs[wanted]) for total in totals])


def test_the_norm_s_result_is_not_kept():
    inputs, kept = make_inputs("cpu", torch.float32), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add((x.shape, x.data_ptr())), lambda x: x):
        outputs = ours(*inputs)
    assert [address for shape, address in kept if shape == outputs[0].shape] == [inputs[0].data_ptr()]


def test_a_second_derivative_is_refused():
    inputs = make_inputs("cpu", torch.float32)
    for output in ours(*inputs):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(output.sum(), inputs[0], create_graph=True)
