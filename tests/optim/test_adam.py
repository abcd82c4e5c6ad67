import copy
import io

import pytest
import torch

from fastops import optim
from tests.ops.comparison import DTYPES, LAYOUTS, dtype_name
from tests.tolerance import assert_as_accurate

SHAPES = [(3,), (), (33, 7), (0, 4), (8200,)]


def make_parameters(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(device, dtype).requires_grad_() for shape in shapes]


def set_gradients(parameters, step, lay_out=lambda x: x):
    generator = torch.Generator().manual_seed(step)
    for parameter in parameters:
        parameter.grad = lay_out(
            (torch.rand(parameter.shape, generator=generator) + 0.25).bfloat16().to(parameter) * (-1) ** (step // 2)
        )


def run(optimizer, steps, **options):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in steps:
        set_gradients(parameters, step, **options)
        optimizer.step()
    return parameters


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.03, "amsgrad": True, "maximize": True, "betas": (0.8, 0.9)}]
)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_tracks_torch(backend, name, options, dtype):
    def trained(module, dtype):
        return run(getattr(module, name)(make_parameters(backend.device, dtype), lr=0.05, **options), range(12))

    results = trained(optim, dtype), trained(torch.optim, dtype), trained(torch.optim, torch.float64)
    assert_as_accurate(*(torch.cat([parameter.flatten() for parameter in result]) for result in results))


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


@pytest.mark.parametrize(("first", "second"), [(optim, optim), (optim, torch.optim), (torch.optim, optim)])
def test_resumes_from_a_checkpoint_loaded_through_the_cpu(device, first, second):
    interrupted = first.AdamW(make_parameters(device), lr=0.1)
    parameters = copy.deepcopy(run(interrupted, range(3)))
    torch.save(interrupted.state_dict(), file := io.BytesIO())
    resumed = second.AdamW(parameters)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    torch.testing.assert_close(
        run(resumed, range(3, 6)), run(torch.optim.AdamW(make_parameters(device), lr=0.1), range(6))
    )


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_skips_a_step_that_overflowed(backend, unscale_first):
    def trained(optimizer_class):
        parameters = make_parameters(backend.device)
        optimizer, scaler = optimizer_class(parameters, lr=0.1, eps=0.5), torch.amp.GradScaler(backend.device)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(
                sum(parameter.square().sum() for parameter in parameters) * (torch.inf if step == 1 else 1)
            ).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[parameters[0]]["step"] == 3
        return parameters

    torch.testing.assert_close(trained(optim.AdamW), trained(torch.optim.AdamW))


def test_a_captured_step_follows_a_learning_rate_tensor(gpu):
    lr, ours, theirs = torch.tensor(0.1, device="cuda"), make_parameters("cuda"), make_parameters("cuda")
    optimizer, reference = optim.AdamW(ours, lr=lr), torch.optim.AdamW(theirs, lr=0.1)
    run(optimizer, [0]), run(reference, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for rate in (0.2, 0.05, 0.3):
        lr.fill_(rate)
        reference.param_groups[0]["lr"] = rate
        graph.replay()
        reference.step()
    torch.testing.assert_close(ours, theirs)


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


def test_closure_and_scheduler(device):
    (x,) = make_parameters(device, shapes=[(4,)])
    optimizer = optim.Adam([x], lr=0.3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)

    def closure():
        optimizer.zero_grad()
        (loss := (x - 2).square().sum()).backward()
        return loss

    for _ in range(150):
        loss = optimizer.step(closure)
        scheduler.step()
    assert loss < 1e-3
