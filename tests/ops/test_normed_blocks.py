import pytest
import torch
from torch.nn import functional as F

from tests.ops.halves import EPS, first_half, second_half
from tests.tolerance import GRADIENT_FACTOR, assert_as_accurate

WIDTH, HIDDEN, HEAD = 64, 96, 32
SHAPES = [(2, 20, WIDTH), (WIDTH,), (WIDTH, WIDTH), (HEAD, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
SHAPES += [(HIDDEN,)]


def tables(x):
    angles = torch.arange(20.0 * HEAD // 2, device=x.device).view(1, 20, HEAD // 2)
    return [table.to(torch.promote_types(x.dtype, torch.float32)) for table in (angles.cos(), angles.sin())]


def layers_of(w_q, w_kv, w_gate, w_up, w_down, bias):
    attention = [(w_q, bias[:WIDTH]), (w_kv, bias[:HEAD]), (w_kv.flip(0), bias[WIDTH:])]
    return attention, [(w_gate, bias), (w_up, bias.flip(0)), (w_down, bias[:WIDTH])]


def ours(x, norm_weight, *parameters):
    attention, mlp = layers_of(*parameters)
    packed, stream = first_half(x, norm_weight, attention, (*tables(x), 3, HEAD, False))
    return second_half(stream, norm_weight, mlp), *packed.split([WIDTH + HEAD, HEAD], -1)


def plain(x, norm_weight, *parameters):
    (query, key, value), (gate, up, down) = layers_of(*parameters)
    normed = F.rms_norm(x, (WIDTH,), None, EPS).to(x.dtype) * norm_weight
    heads = torch.cat([F.linear(normed, *query), F.linear(normed, *key)], -1).unflatten(-1, (3, HEAD))
    (a, b), (cos, sin) = heads.chunk(2, -1), [table[:, :, None] for table in tables(x)]
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(2).to(heads.dtype)
    update = F.linear(F.silu(F.linear(normed, *gate)) * F.linear(normed, *up), *down)
    return x + update, rotated, F.linear(normed, *value)


def make_inputs(device, dtype):
    scaled = [torch.randn(shape) * (shape[1] ** -0.5 if len(shape) == 2 else 1) for shape in SHAPES]
    return [x.to(device, dtype).requires_grad_() for x in scaled]


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float64, False), (torch.bfloat16, False), (torch.float32, True)], ids=str
)
def test_values_and_gradients(backend, dtype, autocast):
    inputs = make_inputs(backend.device, dtype)
    upstream = [torch.randn(2, 20, size).to(backend.device, torch.bfloat16) for size in (WIDTH, 3 * HEAD, HEAD)]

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


def test_second_derivatives(backend):
    assert torch.autograd.gradgradcheck(ours, make_inputs(backend.device, torch.float64), fast_mode=True)
