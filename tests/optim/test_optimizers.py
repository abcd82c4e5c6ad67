import math

import pytest
import torch
from torch.optim import lr_scheduler

from fastops import optim
from tests.ops.comparison import DTYPES, LAYOUTS, dtype_name
from tests.optim.training import (
    FULL_OPTIONS,
    every_rule,
    flattened,
    make_optimizer,
    make_parameters,
    run,
    set_gradients,
)
from tests.tolerance import assert_as_accurate

VARIANTS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.03, "amsgrad": True, "maximize": True}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"maximize": True, "momentum": 0.9, "eps": 0.1}),
    *FULL_OPTIONS.items(),
]
every_variant = pytest.mark.parametrize(
    ("name", "options"), VARIANTS, ids=lambda x: x if isinstance(x, str) else "+".join(x)
)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@every_variant
def test_tracks_torch(backend, name, options, dtype):
    def trained(module, precision):
        optimizer = getattr(module, name)(make_parameters(backend.device, precision), lr=0.05, **options)
        return flattened(run(optimizer, range(100 if dtype == torch.float32 else 12)))

    assert_as_accurate(trained(optim, dtype), trained(torch.optim, dtype), trained(torch.optim, torch.float64))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.8}), ("Adam", {}), ("AdamW", {"amsgrad": True, "weight_decay": 0}), ("RMSprop", {})],
)
def test_fits_a_linear_function(backend, name, options):
    x, truth = torch.randn(64, 3, device=backend.device), torch.tensor([2.0, -3.0, 0.5, 1.0], device=backend.device)
    fitted = torch.zeros_like(truth, requires_grad=True)
    optimizer = getattr(optim, name)([fitted], lr=0.1, **options)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 200)

    def closure():
        optimizer.zero_grad()
        (loss := (x @ (fitted - truth)[:3] + (fitted - truth)[3]).square().mean()).backward()
        return loss

    for _ in range(200):
        loss = optimizer.step(closure)
        scheduler.step()
    assert loss < 1e-5
    torch.testing.assert_close(fitted, truth, rtol=0, atol=3e-3)


def test_groups_mixed_dtypes_and_more_tensors_than_one_launch_holds(backend):
    def trained(optimizer_class):
        many, wide = (
            make_parameters(backend.device, shapes=[(5,)] * 300),
            make_parameters(backend.device, torch.float64),
        )
        return run(
            optimizer_class([{"params": many + wide[:2]}, {"params": wide[2:], "lr": 0.1, "weight_decay": 0}]), range(2)
        )

    torch.testing.assert_close(trained(optim.AdamW), trained(torch.optim.AdamW))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd_one", ["parameter", "gradient"])
def test_any_strides(backend, layout, odd_one):
    ours, theirs = make_parameters(backend.device), make_parameters(backend.device)
    if odd_one == "parameter":
        ours = [layout(parameter.detach()).requires_grad_() for parameter in ours]
    run(optim.AdamW(ours, lr=0.1), range(3), lay_out=layout if odd_one == "gradient" else torch.clone)
    torch.testing.assert_close(ours, run(torch.optim.AdamW(theirs, lr=0.1), range(3)))


def test_a_parameter_without_a_gradient_keeps_its_own_step_count(backend):
    def trained(optimizer_class):
        parameters = make_parameters(backend.device)
        optimizer = optimizer_class(parameters, lr=0.1)
        set_gradients(parameters[1:], 0)
        optimizer.step()
        return run(optimizer, range(1, 3))

    torch.testing.assert_close(trained(optim.AdamW), trained(torch.optim.AdamW))


SCHEDULERS = {
    "StepLR": {"step_size": 3},
    "MultiStepLR": {"milestones": [2, 7]},
    "ExponentialLR": {"gamma": 0.8},
    "LinearLR": {"total_iters": 12},
    "CosineAnnealingLR": {"T_max": 10},
    "OneCycleLR": {"max_lr": 0.2, "total_steps": 11},  # It cycles the momentum too.
    "ReduceLROnPlateau": {"patience": 1},
}


def make_schedule(optimizer, kind):
    scheduler = getattr(lr_scheduler, kind)(optimizer, **SCHEDULERS[kind])
    return (lambda: scheduler.step(1.0)) if kind == "ReduceLROnPlateau" else scheduler.step


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("lr_is_tensor", [False, True])
@pytest.mark.parametrize("kind", SCHEDULERS)
@every_rule
def test_schedulers(backend, name, kind, lr_is_tensor):
    def trained(module, lr):
        optimizer = make_optimizer(module, name, make_parameters(backend.device, torch.float64, [(9,)]), lr=lr)
        advance = make_schedule(optimizer, kind)
        for step in range(10):
            parameters = run(optimizer, [step])
            advance()
        assert optimizer.param_groups[0]["lr"] != 0.05
        return parameters

    lr = torch.tensor(0.05, dtype=torch.float64, device=backend.device) if lr_is_tensor else 0.05
    torch.testing.assert_close(trained(optim, lr), trained(torch.optim, 0.05))


@pytest.mark.parametrize("clipping", ["none", "separate", "folded"])
@pytest.mark.parametrize("overflow_at", [0, 2])
@every_rule
def test_grad_scaler_skips_a_step_that_overflowed(backend, name, overflow_at, clipping):
    def trained(module, clip, **options):
        parameters = make_parameters(backend.device, shapes=[(3,), (33, 7)])
        optimizer, scaler = make_optimizer(module, name, parameters, **options), torch.amp.GradScaler(backend.device)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(
                sum(p.square().sum() for p in parameters) * (math.inf if step == overflow_at else 1)
            ).backward()
            if clip:
                scaler.unscale_(optimizer)
                clip(parameters, 0.5)
            scaler.step(optimizer)
            scaler.update()
        state = optimizer.state[parameters[1]]
        assert state.pop("step", 4) == 4
        return parameters, state

    clip = optim.clip_grad_norm_ if clipping == "separate" else None
    torch.testing.assert_close(
        trained(optim, clip, max_grad_norm=0.5 if clipping == "folded" else None),
        trained(torch.optim, None if clipping == "none" else torch.nn.utils.clip_grad_norm_),
    )


@pytest.mark.parametrize("limit", [1.0, 1e6])
@every_rule
def test_folded_clipping_spans_the_groups_that_have_a_limit(backend, name, limit):
    ours, theirs = (make_parameters(backend.device, torch.float64) for _ in range(2))
    groups = [{"params": ours[:1], "max_grad_norm": None}, {"params": ours[1:3]}]
    optimizer, reference = (
        make_optimizer(optim, name, groups, max_grad_norm=limit),
        make_optimizer(torch.optim, name, theirs),
    )
    optimizer.add_param_group({"params": ours[3:]})
    for step in range(3):
        set_gradients(ours, step), set_gradients(theirs, step)
        gradients, norm = flattened(p.grad for p in ours), torch.nn.utils.clip_grad_norm_(theirs[1:], limit)
        optimizer.step(), reference.step()
        torch.testing.assert_close(optimizer.grad_norm, norm)
        assert torch.equal(flattened(p.grad for p in ours), gradients)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["StepLR", "CosineAnnealingLR"])
@every_rule
def test_a_captured_step_follows_a_schedule(gpu, name, kind):
    def trained(captured):
        parameters, lr = make_parameters("cuda", torch.bfloat16), torch.tensor(0.05, device="cuda")
        optimizer = make_optimizer(optim, name, parameters, lr=lr, master_weights=True, max_grad_norm=50.0)
        advance = make_schedule(optimizer, kind)
        run(optimizer, [0])
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(5):
            advance()
            graph.replay() if captured else optimizer.step()
        return parameters, optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(captured=True), trained(captured=False), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_the_first_step_is_refused(gpu):
    optimizer = optim.AdamW(parameters := make_parameters("cuda"))
    set_gradients(parameters, 0)
    with pytest.raises(RuntimeError, match="one step before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@every_rule
def test_a_step_does_not_wait_for_the_gpu(gpu, name):
    optimizer = make_optimizer(
        optim, name, make_parameters("cuda"), lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0
    )
    run(optimizer, [0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.grad_norm > 1


def test_autograd_notices_a_step_between_forward_and_backward(backend):
    parameters = make_parameters(backend.device)
    loss = parameters[0].square().sum()
    run(optim.AdamW(parameters), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_gradient_changes_nothing(device):
    parameters = make_parameters(device)
    optimizer = optim.AdamW([{"params": parameters[:1]}, {"params": parameters[2:3]}])
    set_gradients(parameters, 0)
    parameters[2].grad = parameters[2].grad.to_sparse()
    with pytest.raises(TypeError, match="gradient is sparse"):
        optimizer.step()
    torch.testing.assert_close(parameters, make_parameters(device), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm is 0; expected None or a positive number"),
        ({"differentiable": True}, NotImplementedError, "differentiable is True"),
    ],
)
@every_rule
def test_bad_options(name, options, error, message):
    with pytest.raises(error, match=f"fastops.optim.{name}: {message}"):
        make_optimizer(optim, name, make_parameters("cpu"), **options)


def test_a_gradient_of_another_dtype_is_refused():
    (parameter,) = make_parameters("cpu", torch.bfloat16, [(3,)])
    parameter.grad_dtype = torch.float32
    parameter.grad = torch.ones(3)
    with pytest.raises(TypeError, match=r"dtype of gradient is torch\.float32"):
        optim.SGD([parameter]).step()
