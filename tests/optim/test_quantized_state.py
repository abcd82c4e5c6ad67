"""Adam's moments in 8 bits."""

import copy
import math

import pytest
import torch

import fastops
from fastops import optim
from fastops.ops import rounding
from tests.ops.comparison import DTYPES, LAYOUTS, dtype_name
from tests.optim.test_state import resume
from tests.optim.training import flattened, make_parameters, run

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# A code has 3 bits of mantissa.
CODE_STEP = 2**-3


def moment(optimizer, parameter, key):
    flat = rounding.dequantize(optimizer.state[parameter][key + "_8bit"], parameter.numel(), key == "exp_avg")
    return rounding.unflatten(flat, parameter.shape, rounding.memory_order(parameter))


def zeros(device, *shape):
    return torch.zeros(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("is_signed", [False, True])
def test_every_code_survives_decoding_and_encoding(is_signed):
    codes = torch.arange(256).view(-1, 1).repeat(1, 16)
    codes[:, 0] = 0x78 if is_signed else 0xF8  # A block's largest has the highest exponent.
    state = torch.cat([codes.flatten(), torch.arange(256) % 220]).to(torch.uint8)
    values = rounding.dequantize(state, 4096, is_signed)
    for noise in (0, 2**16 - 1):
        rounding.quantize_into(again := torch.empty_like(state), values, noise, is_signed)
        assert torch.equal(again[:4096:16], state[:4096:16])
        assert torch.equal(rounding.dequantize(again, 4096, is_signed), values)
    assert len(values.view(256, 16)[:, 1].div(values[::16]).unique()) == 256 - is_signed  # 0 and -0


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_the_codes_are_those_of_the_plain_implementation(backend, dtype, amsgrad):
    """With these betas and gradients the moments are exact, so that only their rounding is compared."""
    parameter = torch.zeros(8221, device=backend.device, dtype=dtype, requires_grad=True)
    optimizer = optim.Adam([parameter], betas=(0.5, 0.75), amsgrad=amsgrad, state_bits=8)
    span = 10 if dtype == torch.float16 else 50
    sizes = 2.0 ** (torch.randint(-span, span, (514, 1)) - torch.randint(24, (514, 16))).flatten()[:8221]
    parameter.grad = (torch.randint(-31, 32, (8221,)) * sizes).to(parameter)
    optimizer.step()
    g, noise = parameter.grad.float(), rounding.draw_noise(8221, 0, 1, parameter.device)
    for key, values in zip(MOMENTS[: 2 + amsgrad], (g / 2 + 0, g * g / 4, g * g / 4), strict=False):
        state = optimizer.state[parameter][key + "_8bit"]
        rounding.quantize_into(expected := torch.empty_like(state), values, noise, key == "exp_avg")
        assert torch.equal(state, expected), key


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_moments_are_within_a_code_over_four_decades_in_a_block(backend, scale):
    parameter = zeros(backend.device, 1000)
    parameter.grad = (torch.randn(1000).sign() * 10 ** (-4 * torch.rand(1000)) * scale).to(backend.device)
    optimizer = optim.Adam([parameter], state_bits=8)
    optimizer.step()
    for key, exact in (("exp_avg", 0.1 * parameter.grad), ("exp_avg_sq", 1e-3 * parameter.grad**2)):
        torch.testing.assert_close(moment(optimizer, parameter, key), exact, rtol=CODE_STEP, atol=0)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float64, {"amsgrad": True, "maximize": True}),
        (torch.float16, {"master_weights": True}),
        (torch.bfloat16, {"stochastic_rounding": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_training_follows_full_precision_without_bias(backend, name, dtype, options):
    def moved(module, precision, **options):
        parameter = torch.zeros(64, 48, device=backend.device, dtype=precision, requires_grad=True)
        optimizer = getattr(module, name)([parameter], lr=0.01, weight_decay=0.001, **options)
        torch.manual_seed(1)
        for _ in range(60):
            parameter.grad = ((torch.randn(64, 48) + 1) * torch.logspace(0, -2, 48)).bfloat16().to(parameter)
            optimizer.step()
        return parameter.detach().double()

    torch_options = {key: value for key, value in options.items() if key in ("amsgrad", "maximize")}
    ours, exact = moved(optim, dtype, state_bits=8, **options), moved(torch.optim, torch.float64, **torch_options)
    assert (ours - exact).norm() < 0.06 * exact.norm() and (ours / exact).mean().item() == pytest.approx(1, abs=0.01)


def test_an_entry_whose_gradient_is_always_zero_stays_where_it_is(backend):
    parameter = zeros(backend.device, 40)
    optimizer = optim.AdamW([parameter], weight_decay=0, state_bits=8)
    for _ in range(500):
        parameter.grad = 1 + 0.1 * torch.randn_like(parameter)
        parameter.grad[5] = 0
        optimizer.step()
    assert parameter[5] == 0 and parameter[6] < -0.4
    assert [moment(optimizer, parameter, key)[5] for key in MOMENTS[:2]] == [0, 0]


def test_a_second_moment_that_underflows_does_not_blow_up_the_step(backend):
    parameter = zeros(backend.device, 64, 16)
    optimizer = optim.Adam([parameter], lr=1.0, eps=1e-30, state_bits=8)
    parameter.grad = torch.logspace(-4, -7, 64, device=backend.device)[:, None].repeat(1, 16)
    parameter.grad[:, 0] = 1
    optimizer.step()
    parameter.grad.zero_()
    optimizer.step()
    assert parameter.abs().max() < 4


def test_a_second_moment_decays_beside_one_that_does_not(backend):
    """Rounded to nearest, a thousandth would never change its code."""
    parameter = zeros(backend.device, 256, 16)
    optimizer = optim.Adam([parameter], state_bits=8)
    parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    parameter.grad[:, 1:] = 0
    for _ in range(200):
        optimizer.step()
    assert moment(optimizer, parameter, "exp_avg_sq")[:, 1:].mean().item() == pytest.approx(1e-3 * 0.999**200, rel=0.01)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd_one", ["parameter", "gradient"])
def test_any_strides(backend, layout, odd_one):
    ours, theirs = make_parameters(backend.device), make_parameters(backend.device)
    if odd_one == "parameter":
        ours = [layout(parameter.detach()).requires_grad_() for parameter in ours]
    optimizer, peer = optim.AdamW(ours, state_bits=8), torch.optim.AdamW(theirs)
    run(optimizer, [0], lay_out=layout if odd_one == "gradient" else torch.clone), run(peer, [0])
    torch.testing.assert_close(ours, theirs)
    for mine, other in zip(ours, theirs, strict=True):
        for key in MOMENTS[:2]:
            torch.testing.assert_close(moment(optimizer, mine, key), peer.state[other][key], rtol=CODE_STEP, atol=0)


def test_a_gpt_s_state_takes_under_2_2_bytes_for_each_parameter(device):
    model = fastops.models.GPT(fastops.models.GPTConfig(65, 16, 2, 64, 2)).to(device, torch.bfloat16)
    optimizer = optim.AdamW(model.parameters(), stochastic_rounding=True, state_bits=8)
    size = len(flattened(run(optimizer, [0])))
    assert 2 * size < sum(x.nbytes for state in optimizer.state.values() for x in state.values()) < 2.14 * size


def test_a_scaler_and_clipping(backend):
    def trained(scale, overflows):
        parameters = make_parameters(backend.device, torch.bfloat16, [(33, 7)])
        optimizer = optim.AdamW(parameters, lr=0.1, stochastic_rounding=True, state_bits=8, max_grad_norm=0.5)
        for step, factor in enumerate([1, math.inf, 1] if overflows else [1, 1]):
            optimizer.grad_scale = torch.tensor(scale, device=backend.device)
            optimizer.found_inf = torch.tensor(float(factor > 1), device=backend.device)
            parameters[0].grad = parameters[0].detach() * scale * factor
            optimizer.step()
            if step == 0:
                assert moment(optimizer, parameters[0], "exp_avg").norm().item() == pytest.approx(0.05, rel=0.03)
        return parameters, optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(1024.0, True), trained(1.0, False), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("option", ["stochastic_rounding", "master_weights"])
def test_a_resumed_run_is_exact(device, tmp_path, option):
    parameters = make_parameters(device, torch.bfloat16, [(3,), (0, 4), (4, 5, 3, 3)])
    parameters[2].data = parameters[2].data.contiguous(memory_format=torch.channels_last)
    whole = optim.AdamW(parameters, amsgrad=True, state_bits=8, **{option: True})
    run(whole, range(3))
    copies = [resume(whole, optim, "AdamW", state_bits=8), copy.deepcopy(whole)]
    copies.append(optim.AdamW(copy.deepcopy(parameters), state_bits=8))
    fastops.checkpoint.save(tmp_path / "run.npz", step=3, optimizer=whole)
    fastops.checkpoint.load(tmp_path / "run.npz", optimizer=copies[-1])
    expected = run(whole, range(3, 5)), whole.state_dict()["state"]
    for optimizer in copies:
        results = run(optimizer, range(3, 5)), optimizer.state_dict()["state"]
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("module", [optim, torch.optim])
def test_full_precision_state_converts_there_and_back(device, module):
    full = module.AdamW(make_parameters(device), amsgrad=True)
    run(full, range(3))
    saved, small = copy.deepcopy(full.state_dict()), resume(full, optim, "AdamW", state_bits=8)
    assert all(state.keys() == {"step", *(key + "_8bit" for key in MOMENTS)} for state in small.state.values())
    back = resume(resume(small, optim, "AdamW"), torch.optim, "AdamW")
    torch.testing.assert_close(
        back.state_dict()["state"], saved["state"], rtol=CODE_STEP / 2, atol=1e-5, check_device=False
    )
    expected = run(full, [3])
    for optimizer in (small, back):
        torch.testing.assert_close(run(optimizer, [3]), expected, rtol=0, atol=1e-4)


def test_float32_moments_do_not_pass_through_float16(device):
    (parameter,) = make_parameters(device, torch.float16, [(16,)])
    parameter.grad, full = torch.full_like(parameter, 1e-4), optim.AdamW([parameter], master_weights=True)
    full.step()
    saved, small = full.state_dict(), optim.AdamW([parameter], state_bits=8)
    saved["param_groups"][0]["master_weights"] = False
    small.load_state_dict(saved)
    assert moment(small, parameter, "exp_avg_sq").tolist() == pytest.approx([1e-11] * 16, rel=CODE_STEP, abs=0)


@pytest.mark.parametrize("bits", [(None, 8), (8, None)])
def test_the_option_may_change_in_training(device, bits):
    optimizer = optim.AdamW(make_parameters(device), state_bits=bits[0])
    run(optimizer, range(2))
    optimizer.param_groups[0]["state_bits"] = bits[1]
    expected = run(torch.optim.AdamW(make_parameters(device)), range(3))
    torch.testing.assert_close(run(optimizer, [2]), expected, rtol=0, atol=3e-4)
    assert all(len(state) == 3 and ("exp_avg" in state) != bool(bits[1]) for state in optimizer.state.values())


@pytest.mark.parametrize("to_channels_last", [False, True])
@pytest.mark.parametrize("by_loading", [False, True])
def test_moments_follow_a_parameter_into_another_layout(device, to_channels_last, by_loading):
    first, second = [torch.channels_last, torch.contiguous_format][:: -1 if to_channels_last else 1]
    (parameter,) = make_parameters(device, shapes=[(4, 5, 3, 3)])
    parameter.data = parameter.data.contiguous(memory_format=first)
    optimizer = optim.AdamW([parameter], betas=(0.5, 0.5), state_bits=8)
    run(optimizer, [0])
    before = [moment(optimizer, parameter, key) for key in MOMENTS[:2]]
    parameter.data = parameter.data.contiguous(memory_format=second)
    if by_loading:
        optimizer.load_state_dict(optimizer.state_dict())
    parameter.grad.zero_()
    optimizer.step()
    assert all(torch.equal(2 * moment(optimizer, parameter, key), x) for key, x in zip(MOMENTS, before, strict=False))


def test_state_of_another_size_is_refused_and_nothing_is_lost(device):
    first, second = (optim.AdamW(make_parameters(device, shapes=[(size,)]), state_bits=8) for size in (40, 70))
    run(first, [0]), run(second, [0])
    before = copy.deepcopy(second.state_dict())
    with pytest.raises(ValueError, match=r"the saved exp_avg\w*_8bit is .* only a parameter of the same size"):
        second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_bad_options():
    with pytest.raises(ValueError, match=r"fastops\.optim\.AdamW: state_bits is 4; expected one of None, 8"):
        optim.AdamW(make_parameters("cpu"), state_bits=4)
    with pytest.raises(ValueError, match=r"fastops\.optim\.SGD: state_bits is 8"):
        optim.SGD([{"params": make_parameters("cpu"), "state_bits": 8}])
