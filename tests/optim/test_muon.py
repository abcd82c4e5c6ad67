"""Muon against torch's, and against the same iteration in float64."""

import copy
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastops import optim
from fastops.monitor.recording import recorded_work
from fastops.ops.muon import COEFFICIENTS, gram_runs
from tests.ops.comparison import DTYPES, LAYOUTS, dtype_name
from tests.optim.test_state import resume
from tests.optim.training import flattened, make_parameters, run

SHAPES = [(8, 5), (24, 40), (1, 9), (24, 40), (33, 7)]
FACTORS = {
    None: lambda rows, cols: max(1, rows / cols) ** 0.5,
    "match_rms_adamw": lambda rows, cols: 0.2 * max(rows, cols) ** 0.5,
    "spectral_unclamped": lambda rows, cols: (rows / cols) ** 0.5,
}


class ExactMuon(torch.optim.Optimizer):
    """On float64 parameters. It iterates on the singular values, so it shares no step with either contestant."""

    def __init__(self, params, **options):
        super().__init__(params, {**torch.optim.Muon([torch.ones(1, 1)]).defaults, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            mu, (a, b, c) = group["momentum"], group["ns_coefficients"]
            for p in group["params"]:
                mean = self.state[p]["mean"] = mu * self.state[p].get("mean", 0) + (1 - mu) * p.grad
                x = ((1 - mu) * p.grad + mu * mean if group["nesterov"] else mean).flatten(1)
                u, s, v = torch.linalg.svd(x / x.norm().clamp(min=group["eps"]), full_matrices=False)
                for _ in range(group["ns_steps"]):
                    s = a * s + b * s**3 + c * s**5
                p *= 1 - group["lr"] * group["weight_decay"]
                p -= group["lr"] * FACTORS[group["adjust_lr_fn"]](*x.shape) * (u * s @ v).view(p.shape)


class Float32Products(TorchDispatchMode):
    """Multiplies bfloat16 as a GPU does, with float32 sums and one rounding. A CPU's own way is far slower."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm") and args[0].is_cpu:
            return func(*[x.float() for x in args], **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class TorchMuon(torch.optim.Muon):
    def step(self):
        with Float32Products():
            super().step()


def assert_within_twice_torch_s_error(ours, theirs, exact):
    for mine, other, truth in zip(ours, theirs, exact, strict=True):
        error, peer_error = (float((x.detach().double() - truth.detach()).norm()) for x in (mine, other))
        assert error <= 2 * peer_error, f"{tuple(mine.shape)} is off by {error:.3g}; torch's, by {peer_error:.3g}"


def train(optimizer_class, parameters, steps=3, lay_out=torch.clone, **options):
    optimizer = optimizer_class(parameters, **{"lr": 0.5, **options})
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for p in parameters:
            p.grad = lay_out(torch.randn(p.shape, generator=generator).bfloat16().to(p))
        optimizer.step()
    return parameters


def compare(device, dtype=torch.float32, shapes=SHAPES, **options):
    contestants = ((optim.Muon, dtype), (TorchMuon, dtype), (ExactMuon, torch.float64))
    assert_within_twice_torch_s_error(
        *(train(cls, make_parameters(device, precision, shapes), **options) for cls, precision in contestants)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_tracks_torch(backend, dtype):
    compare(backend.device, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False, "momentum": 0.5},
        {"momentum": 0, "weight_decay": 1.0},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 0},
        {"ns_steps": 2, "eps": 100.0},
        {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 8},
    ],
    ids="+".join,
)
def test_options(backend, options):
    compare(backend.device, **options)


def test_spectral_unclamped(device):
    """torch 2.11 lacks it, so it is set in the group."""
    moved = []
    for rule in (None, "spectral_unclamped"):
        parameters = [torch.zeros(8, 32, device=device, requires_grad=True)]
        moved += train(lambda p, rule=rule, **kw: optim.Muon([{"params": p, "adjust_lr_fn": rule}], **kw), parameters)
    torch.testing.assert_close(moved[0], 2 * moved[1])


def gradient_with(spectrum, rows, cols):
    n = min(rows, cols)
    if spectrum == "rows":
        return torch.randn(rows, cols) * torch.logspace(0, -4, rows)[:, None]
    if spectrum in ("tiny", "huge"):
        return torch.randn(rows, cols) * (1e-11 if spectrum == "tiny" else 1e12)
    values = {
        "1e2": torch.logspace(0, -2, n),
        "1e6": torch.logspace(0, -6, n),
        "power law": 1 / torch.arange(1, n + 1),
        "spike": (torch.arange(n) == 0) + 0.01,
        "rank 1": (torch.arange(n) < 1) * 1.0,
        "rank 4": (torch.arange(n) < 4) * 1.0,
    }[spectrum]
    return torch.linalg.qr(torch.randn(rows, n))[0] * values @ torch.linalg.qr(torch.randn(cols, n))[0].T


def compare_on(device, gradients, **options):
    def update(optimizer_class, dtype):
        parameters = [torch.zeros(g.shape, device=device, dtype=dtype) for g in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.to(parameter)
        optimizer_class(parameters, lr=1.0, **options).step()
        return parameters

    assert_within_twice_torch_s_error(
        update(optim.Muon, torch.float32), update(TorchMuon, torch.float32), update(ExactMuon, torch.float64)
    )


SPECTRA = ["1e2", "1e6", "power law", "spike", "rank 1", "rank 4", "rows", "tiny", "huge"]


@pytest.mark.parametrize("path", ["sm90", "sm80", "simt"])
def test_ill_conditioned_gradients_in_the_direct_form(backend, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    compare_on(backend.device, [gradient_with(kind, 48, 70) for kind in SPECTRA])


@pytest.mark.parametrize(
    ("kinds", "shape"), [(SPECTRA[:5], (256, 384)), (SPECTRA[5:], (400, 260))], ids=["wide", "tall"]
)
def test_ill_conditioned_gradients_in_the_gram_form(backend, kinds, shape):
    assert gram_runs(shape, COEFFICIENTS, 5) == [3, 2]
    compare_on(backend.device, [gradient_with(kind, *shape) for kind in kinds])


@pytest.mark.parametrize("steps", [2, 4, 6, 11])
def test_the_gram_form_restarts_often_enough_for_any_number_of_steps(device, steps):
    assert sum(gram_runs((256, 384), COEFFICIENTS, steps)) == steps
    compare_on(device, [gradient_with(kind, 256, 384) for kind in SPECTRA[:5]], ns_steps=steps)


@pytest.mark.parametrize("path", ["sm90", "sm80"])
@pytest.mark.parametrize("shape", [(768, 768), (2304, 768), (512, 2048), (2048, 8192)], ids=str)
def test_ill_conditioned_gradients_of_real_sizes(gpu, monkeypatch, path, shape):
    monkeypatch.setenv("FASTOPS_PATH", path)
    compare_on("cuda", [gradient_with(kind, *shape) for kind in SPECTRA[:5]])


def test_the_buffer_is_not_normalised_in_place(backend):
    """torch's is, for bfloat16 without Nesterov, which leaves 0.158."""
    parameter = torch.zeros(8, 5, dtype=torch.bfloat16, device=backend.device)
    parameter.grad, optimizer = torch.ones_like(parameter), optim.Muon([parameter], momentum=0.9, nesterov=False)
    optimizer.step()
    assert torch.equal(optimizer.state[parameter]["momentum_buffer"], torch.full_like(parameter, 0.1))
    assert parameter.grad.eq(1).all()


def test_the_decay_takes_the_rate_before_it_is_adjusted_for_the_shape(backend):
    parameter = torch.ones(32, 2, device=backend.device)
    parameter.grad = torch.zeros_like(parameter)
    optim.Muon([parameter], lr=0.01, weight_decay=10).step()
    torch.testing.assert_close(parameter, torch.full_like(parameter, 0.9))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd_one", ["parameter", "gradient"])
def test_any_strides(backend, layout, odd_one):
    ours, shapes = make_parameters(backend.device, shapes=SHAPES[:2]), SHAPES[:2]
    if odd_one == "parameter":
        ours = [layout(parameter.detach()).requires_grad_() for parameter in ours]
    train(optim.Muon, ours, 2, layout if odd_one == "gradient" else torch.clone)
    assert torch.equal(flattened(ours), flattened(train(optim.Muon, make_parameters(backend.device, shapes=shapes), 2)))


def test_a_batch_keeps_its_matrices_apart(backend):
    """More than one launch holds, each with a norm of its own. One is empty, one has no gradient, and one a NaN."""
    parameters = [torch.zeros(shape, device=backend.device) for shape in [(1, 3)] * 260 + [(4, 0), (1, 3)]]
    for index, parameter in enumerate(parameters[:-1]):
        parameter.grad = torch.full_like(parameter, (index + 1) * (-1) ** index if index else math.nan)
    optim.Muon(parameters, lr=1.0, ns_steps=0).step()
    expected = torch.tensor([math.nan] + [(-1) ** (index + 1) / 3**0.5 for index in range(1, 260)] + [0])
    torch.testing.assert_close(
        flattened(parameters).cpu(), expected.repeat_interleave(3), rtol=5e-3, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("workspace_bytes", "batches"), [(1, 7), (3 * 6656, 3), (2**30, 1)])
def test_the_workspace_sets_the_size_of_a_batch(device, workspace_bytes, batches):
    with recorded_work() as calls:
        ours = train(optim.Muon, make_parameters(device, shapes=[(16, 64)] * 7), 1, workspace_bytes=workspace_bytes)
    assert len(calls["muon_momentum"]) == batches
    expected = train(optim.Muon, make_parameters(device, shapes=[(16, 64)] * 7), 1)
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("shape", [(1024, 1024), (1024, 1536), (512, 4096)], ids=str)
def test_scratch_memory_is_bounded(gpu, shape):
    optimizer = optim.Muon(make_parameters("cuda", shapes=[shape] * 24), workspace_bytes=64 << 20)
    run(optimizer, [0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= 70 << 20  # The allocator rounds its blocks up.


def test_torch_computes_nothing(kernels):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "aten" and not func.is_view:
                computed.append(func)
            return func(*args, **(kwargs or {}))

    optimizer, computed = optim.Muon(make_parameters(kernels.device, shapes=SHAPES), max_grad_norm=1.0), []
    run(optimizer, [0])
    with Recorder():
        optimizer.step()
    assert computed == []


@pytest.mark.parametrize("option", ["master_weights", "stochastic_rounding"])
def test_small_updates_of_bfloat16_add_up(backend, option):
    def trained(optimizer_class, dtype, **options):
        parameter = torch.ones(32, 64, device=backend.device, dtype=dtype)
        parameter.grad = torch.eye(32).repeat(1, 2).to(parameter)
        optimizer = optimizer_class([parameter], lr=1e-3, weight_decay=1.0, **options)
        for _ in range(10):
            optimizer.step()
        return 1 - parameter.double().mean().item()

    assert trained(optim.Muon, torch.bfloat16) == 0
    assert trained(optim.Muon, torch.bfloat16, **{option: True}) == pytest.approx(
        trained(ExactMuon, torch.float64), rel=0.2
    )


def test_a_scaler_and_clipping(backend):
    def trained(module, **options):
        parameters = make_parameters(backend.device, shapes=SHAPES[:2])
        optimizer, scaler = module.Muon(parameters, lr=0.1, **options), torch.amp.GradScaler(backend.device)
        for factor in (math.inf, 1, 100, math.inf, 1):
            optimizer.zero_grad()
            scaler.scale(sum((p * w).sum() for p, w in zip(parameters, weights, strict=True)) * factor).backward()
            if not options:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(parameters, 50.0)
            scaler.step(optimizer)
            scaler.update()
        return parameters, optimizer.state_dict()["state"]

    weights = [torch.randn(shape, device=backend.device) for shape in SHAPES[:2]]
    ours, theirs = trained(optim, max_grad_norm=50.0), trained(torch.optim)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0.02)
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.mark.parametrize(("first", "second"), [(optim, optim), (optim, torch.optim), (torch.optim, optim)])
def test_the_state_dict_is_torch_s(device, first, second):
    interrupted, whole = (m.Muon(make_parameters(device, shapes=SHAPES), momentum=0.8) for m in (first, torch.optim))
    run(interrupted, range(2)), run(whole, range(4))
    run(resumed := resume(interrupted, second, "Muon"), range(2, 4))
    torch.testing.assert_close(resumed.state_dict()["state"], whole.state_dict()["state"])
    assert whole.defaults.items() <= resumed.param_groups[0].items()


def test_a_resumed_run_with_stochastic_rounding_is_exact(device):
    whole = optim.Muon(make_parameters(device, torch.bfloat16, SHAPES), lr=0.02, stochastic_rounding=True)
    run(whole, range(2))
    copies = [resume(whole, optim, "Muon"), copy.deepcopy(whole)]
    expected = flattened(run(whole, range(2, 4)))
    assert all(torch.equal(flattened(run(optimizer, range(2, 4))), expected) for optimizer in copies)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 100}, "ns_steps is 100"),
        ({"ns_coefficients": (1, 2)}, "ns_coefficients is .* three numbers"),
        ({"adjust_lr_fn": "other"}, "adjust_lr_fn is 'other'"),
        ({"workspace_bytes": 0}, "workspace_bytes is 0"),
        ({"state_bits": 8}, "state_bits is 8"),
        ({"params": [torch.ones(3)]}, r"the shape of a parameter for Muon is \(3,\)"),
        ({"params": [torch.ones(3, 2, 2)]}, "the shape of a parameter .* expected a matrix$"),
    ],
)
def test_a_bad_group_changes_nothing(options, message):
    optimizer = optim.Muon(parameters := make_parameters("cpu", shapes=SHAPES))
    optimizer.add_param_group({"params": [torch.ones(2, 2)], **options})
    with pytest.raises(ValueError, match=f"fastops.optim.Muon: {message}"):
        run(optimizer, [0])
    assert torch.equal(flattened(parameters), flattened(make_parameters("cpu", shapes=SHAPES))) and not optimizer.state
