"""Master weights, and state that passes through checkpoints."""

import copy
import io

import pytest
import torch

from fastops import optim
from tests.ops.comparison import HALF_DTYPES, LAYOUTS, dtype_name
from tests.optim.training import every_rule, flattened, make_optimizer, make_parameters, run
from tests.tolerance import assert_as_accurate


def resume(optimizer, module, name, **options):
    """Another optimizer, on a copy of the parameters, from a checkpoint that is loaded through the CPU."""
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = getattr(module, name)(copy.deepcopy(optimizer.param_groups[0]["params"]), **options)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    return resumed


def masters(optimizer):
    return flattened(state["master_weight"] for state in optimizer.state.values())


@pytest.mark.parametrize(("first", "second"), [(optim, optim), (optim, torch.optim), (torch.optim, optim)])
@every_rule
def test_resumes_from_a_checkpoint(device, name, first, second):
    interrupted, whole = (make_optimizer(m, name, make_parameters(device, torch.float64)) for m in (first, torch.optim))
    run(interrupted, range(3))
    torch.testing.assert_close(run(resume(interrupted, second, name), range(3, 6)), run(whole, range(6)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {}),
        ("AdamW", {"amsgrad": True}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_the_stored_state_is_torch_s(device, name, options):
    ours, theirs = (getattr(m, name)(make_parameters(device), **options) for m in (optim, torch.optim))
    run(ours, range(2)), run(theirs, range(2))
    ours, theirs = ours.state_dict(), theirs.state_dict()
    torch.testing.assert_close(ours["state"], theirs["state"], check_device=False)
    extras = {"master_weights": False, "max_grad_norm": None, "stochastic_rounding": False}
    extras |= {"state_bits": None} if "Adam" in name else {}
    assert ours["param_groups"] == [{**theirs["param_groups"][0], **extras}]


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)
@every_rule
def test_master_weights_follow_float32_training(backend, name, dtype):
    def trained(precision):
        return flattened(
            run(make_optimizer(torch.optim, name, make_parameters(backend.device, precision), lr=1e-4), range(12))
        )

    optimizer = make_optimizer(optim, name, make_parameters(backend.device, dtype), lr=1e-4, master_weights=True)
    rounded = flattened(run(optimizer, range(12)))
    assert_as_accurate(masters(optimizer), trained(torch.float32), trained(torch.float64))
    assert torch.equal(rounded, masters(optimizer).to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_master_weights_with_any_strides_beside_float32_parameters(backend, layout):
    ours = [layout(p.detach()).requires_grad_() for p in make_parameters(backend.device, torch.bfloat16)]
    ours[0], theirs = ours[0].detach().float().requires_grad_(), make_parameters(backend.device)
    optimizer = optim.AdamW(ours, lr=0.1, master_weights=True)
    run(optimizer, range(3)), run(torch.optim.AdamW(theirs, lr=0.1), range(3))
    assert "master_weight" not in optimizer.state[ours[0]]
    torch.testing.assert_close([ours[0], *[optimizer.state[p]["master_weight"] for p in ours[1:]]], theirs)


def test_a_parameter_set_from_outside_overrules_its_master(backend):
    parameter = torch.ones(2, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    parameter.grad = -torch.ones_like(parameter)
    optimizer = optim.SGD([parameter], lr=0.001, master_weights=True)
    optimizer.step()
    parameter.data[1] = 5
    optimizer.step()
    assert masters(optimizer).tolist() == pytest.approx([1.002, 5.001], abs=1e-6)


@every_rule
def test_master_weights_survive_a_checkpoint(device, name):
    whole = make_optimizer(optim, name, make_parameters(device, torch.bfloat16), master_weights=True)
    run(whole, range(3))
    copies = [resume(whole, optim, name), copy.deepcopy(whole)]
    run(whole, range(3, 5))
    for optimizer in copies:
        run(optimizer, range(3, 5))
        torch.testing.assert_close(optimizer.state_dict()["state"], whole.state_dict()["state"], rtol=0, atol=0)


def test_a_master_weight_keeps_what_its_parameter_cannot_hold(device):
    parameter = torch.ones(2, dtype=torch.bfloat16, device=device, requires_grad=True)
    parameter.grad = -torch.ones_like(parameter)
    optimizer = optim.SGD([parameter], lr=0.001, master_weights=True)
    optimizer.step()
    assert masters(resume(optimizer, optim, "SGD")).tolist() == pytest.approx([1.001] * 2, abs=1e-6)
    assert parameter.eq(1).all()


def test_a_checkpoint_of_torch_s_keeps_our_own_options(device):
    theirs = torch.optim.AdamW(make_parameters(device, torch.bfloat16), lr=0.25)
    run(theirs, range(2))
    lr = torch.tensor(1.0, device=device)
    ours = resume(theirs, optim, "AdamW", lr=lr, master_weights=True, max_grad_norm=1e6)
    run(ours, [2])
    assert ours.param_groups[0]["lr"] == 0.25 and ours.param_groups[0]["lr"].device == lr.device and ours.grad_norm > 0
    assert {value.dtype for state in ours.state.values() for value in state.values()} == {torch.float32}
    torch.testing.assert_close(masters(ours), flattened(run(theirs, [2])).float(), rtol=0.02, atol=0.01)


@every_rule
def test_groups_from_before_the_newer_options_still_work(device, name):
    old, whole = (make_optimizer(optim, name, make_parameters(device, torch.bfloat16)) for _ in range(2))
    for option in ("stochastic_rounding", "state_bits"):
        old.defaults.pop(option, None), old.param_groups[0].pop(option, None)
    run(old, range(2))
    assert resume(old, optim, name, stochastic_rounding=True).param_groups[0]["stochastic_rounding"]
    expected = flattened(run(whole, range(4)))
    for optimizer in (resume(old, optim, name), copy.deepcopy(old)):
        assert torch.equal(flattened(run(optimizer, range(2, 4))), expected)


def test_master_weights_can_be_switched_on_in_training(device):
    optimizer = optim.AdamW(make_parameters(device, torch.bfloat16), lr=0.25)
    run(optimizer, range(2))
    optimizer.param_groups[0]["master_weights"] = True
    run(optimizer, [2])
    expected = flattened(run(torch.optim.AdamW(make_parameters(device), lr=0.25), range(3)))
    torch.testing.assert_close(masters(optimizer), expected, rtol=0.02, atol=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_masters", [False, True])
def test_float32_state_loads_for_half_parameters_without_a_warning(device, has_masters):
    def optimizer(master_weights):
        return optim.AdamW([parameter], master_weights=master_weights)

    parameter = torch.ones(4, device=device, dtype=torch.bfloat16, requires_grad=True)
    parameter.grad, first = torch.full_like(parameter, 0.3), optimizer(True)
    first.step()
    saved, second = copy.deepcopy(first.state_dict()), optimizer(has_masters)
    saved["param_groups"][0]["master_weights"] = has_masters
    second.load_state_dict(saved)
    expected = first.state[parameter]["exp_avg"].to(torch.float32 if has_masters else torch.bfloat16)
    torch.testing.assert_close(second.state[parameter]["exp_avg"], expected, rtol=0, atol=0)
    assert saved["state"][0]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_state_that_was_offloaded_may_come_back_without_its_counts(gpu, name):
    results = []
    for is_offloaded in (False, True):
        parameter = torch.ones(4, device="cuda", requires_grad=True)
        parameter.grad, optimizer = torch.arange(4.0, device="cuda"), getattr(optim, name)([parameter])
        for _ in range(3):
            optimizer.step()
            if is_offloaded:
                state = optimizer.state[parameter]
                state.update(
                    {key: value.cpu() if key == "step" else value.cpu().cuda() for key, value in state.items()}
                )
        results.append(parameter)
    assert torch.equal(*results)


def test_only_lightning_is_told_that_it_must_unscale():
    """It refuses to clip for an optimizer that unscales by itself."""
    names = {"optimizer": optim.AdamW([torch.ones(1, requires_grad=True)], fused=True)}
    for asker in ("torch.amp.grad_scaler", "lightning.fabric.plugins.precision.amp", "lightning_fabric.plugins"):
        answer = eval("getattr(optimizer, '_step_supports_amp_scaling', False)", {**names, "__name__": asker})
        assert answer == asker.startswith("torch")
