"""Stochastic rounding of bfloat16 parameters."""

import copy

import pytest
import torch

from fastops import optim
from fastops.ops import rounding
from tests.ops.comparison import LAYOUTS
from tests.optim.test_state import resume
from tests.optim.training import every_rule, flattened, make_optimizer, make_parameters, run


def ones(device, size=4096, gradient=0.0):
    parameter = torch.ones(size, dtype=torch.bfloat16, device=device, requires_grad=True)
    parameter.grad = torch.full_like(parameter, gradient)
    return parameter


@pytest.mark.parametrize("state_bits", [None, 8])
def test_a_decay_far_below_one_ulp_adds_up(backend, state_bits):
    """Rounded to nearest on its own, it would leave every element at 1."""
    steps = 300 if backend.name == "cpu" or state_bits else 10000
    parameter = ones(backend.device)
    optimizer = optim.AdamW([parameter], lr=1e-3, weight_decay=0.01, stochastic_rounding=True, state_bits=state_bits)
    for _ in range(steps):
        optimizer.step()
    lost = 1 - (1 - 1e-5) ** steps
    assert 1 - parameter.double().mean().item() == pytest.approx(lost, abs=4 * (lost / 256 / 4096) ** 0.5)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("fraction", [0, 1 / 64, 1 / 2, 7 / 8])
def test_the_chance_of_rounding_up_is_the_fraction_cut_off(backend, fraction, sign):
    parameter = ones(backend.device, 40000, -sign * fraction)
    parameter.data *= sign
    optim.SGD([parameter], lr=2**-7, stochastic_rounding=True).step()
    ulps = (sign * parameter.detach().double() - 1) * 2**7
    assert set(ulps.tolist()) <= {0, 1}
    assert ulps.mean().item() == pytest.approx(fraction, abs=4 * (fraction * (1 - fraction) / 40000) ** 0.5)


def test_the_bits_are_philox_s_for_the_parameter_s_number_and_step(backend):
    first, frozen, last = (ones(backend.device, 8203, -0.5) for _ in range(3))
    frozen.grad = None
    optimizer = optim.SGD([{"params": [first, frozen]}, {"params": [last]}], lr=2**-7, stochastic_rounding=True)
    generator, seen = torch.get_rng_state(), []
    for step in (1, 2):
        optimizer.step()
        for number, parameter in ((0, first), (2, last)):
            seen.append(parameter > 1)
            assert torch.equal(seen[-1], rounding.draw_noise(8203, number, step, parameter.device) >= 2**15)
            parameter.data.fill_(1)
    correlations = torch.stack([*seen, seen[0].roll(1), seen[0].roll(8)]).double().corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.05 and torch.equal(generator, torch.get_rng_state())


def test_a_second_moment_decays_by_less_than_an_ulp(backend):
    parameter = ones(backend.device, gradient=1.0)
    optimizer = optim.Adam([parameter], stochastic_rounding=True)
    optimizer.step()
    parameter.grad.zero_()
    for _ in range(100):
        optimizer.step()
    assert optimizer.state[parameter]["exp_avg_sq"].double().mean().item() == pytest.approx(1e-3 * 0.999**100, rel=3e-3)


@pytest.mark.parametrize("layout", [torch.clone, *LAYOUTS])
@every_rule
def test_each_result_is_a_neighbour_of_the_exact_one(backend, name, layout):
    ours = [layout(p.detach()).requires_grad_() for p in make_parameters(backend.device, torch.bfloat16)]
    ours = flattened(run(make_optimizer(optim, name, ours, stochastic_rounding=True), [0]))
    exact = flattened(run(make_optimizer(torch.optim, name, make_parameters(backend.device, torch.float64)), [0]))
    torch.testing.assert_close(ours.double(), exact, rtol=2**-7, atol=1e-6)
    assert 0.1 < (ours != exact.bfloat16()).double().mean() < 0.4


def test_inf_and_nan_are_kept(backend):
    parameter = ones(backend.device, 300)
    parameter.grad = torch.tensor([torch.nan, torch.inf, -torch.inf] * 100).to(parameter)
    optim.SGD([parameter], stochastic_rounding=True).step()
    torch.testing.assert_close(parameter.detach(), -parameter.grad, equal_nan=True)


@every_rule
def test_a_resumed_run_is_exact(device, name):
    whole = make_optimizer(optim, name, make_parameters(device, torch.bfloat16), stochastic_rounding=True)
    run(whole, range(3))
    copies = [resume(whole, optim, name), copy.deepcopy(whole)]
    expected = flattened(run(whole, range(3, 6)))
    for seed, optimizer in enumerate(copies):
        torch.manual_seed(seed)
        assert torch.equal(flattened(run(optimizer, range(3, 6))), expected)


@pytest.mark.parametrize(("dtype", "master_weights"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_parameter_with_32_bits_is_left_alone(device, dtype, master_weights):
    def trained(**options):
        optimizer = optim.AdamW(make_parameters(device, dtype), master_weights=master_weights, **options)
        return flattened(run(optimizer, range(3)))

    assert torch.equal(trained(stochastic_rounding=True), trained())


def test_float16_is_refused_before_anything_changes(device):
    parameters = make_parameters(device, torch.bfloat16) + make_parameters(device, torch.float16)
    before = flattened(parameters)
    with pytest.raises(TypeError, match=r"torch\.float16; expected bfloat16 for stochastic_rounding"):
        run(optim.AdamW(parameters, stochastic_rounding=True), [0])
    assert torch.equal(flattened(parameters), before)


def test_each_replay_of_a_graph_draws_anew(gpu):
    def trained(captured):
        parameter = ones("cuda", gradient=-0.5)
        optimizer = optim.SGD([parameter], lr=2**-7, stochastic_rounding=True)
        optimizer.step()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(8):
            graph.replay() if captured else optimizer.step()
        return parameter

    assert torch.equal(replayed := trained(True), trained(False)) and len(replayed.unique()) > 6
