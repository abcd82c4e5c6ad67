"""The narrow MLP, volume rendering and the sparse product."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from benchmarks.harness import Deferred, Race, compiled, random, work_of
from benchmarks.report import OURS
from fastops import functional as F

ROWS, RAYS, SAMPLES, NODES, DEGREE = 1 << 20, 65536, 192, 1_000_000, 16

Contest = tuple[dict[str, Callable[..., Sequence[Tensor]]], list[Tensor]]


def layers(x: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    for place in range(0, len(parameters), 2):
        x = linear(x.relu() if place else x, *parameters[place : place + 2])
    return [x]


def narrow_mlp(width: int, has_bias: bool) -> Contest:
    def on_tensors(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        return function if has_bias else lambda x, *weights: function(x, *[p for w in weights for p in (w, None)])

    shapes = [(width, width), (width,)][: 1 + has_bias] * 4
    functions = {OURS: lambda *inputs: [F.narrow_mlp(*inputs)], "eager": layers, "compile": compiled(layers)}
    inputs = [random(ROWS, width), *[random(*shape, scale=(2 / width) ** 0.5) for shape in shapes]]
    return {who: on_tensors(function) for who, function in functions.items()}, inputs


def blend(density: Tensor, color: Tensor, step: Tensor) -> tuple[Tensor, ...]:
    thickness = density * step
    weights = torch.exp(-pad(thickness[:, :-1], (1, 0)).cumsum(1)) * -torch.expm1(-thickness)
    distance = step.cumsum(1).sub(step, alpha=0.5)
    return (weights[..., None] * color).sum(1), (weights * distance).sum(1), weights.sum(1), weights


def rendering() -> Contest:
    density, color, step = (random(RAYS, SAMPLES, *tail, dtype=torch.float32).detach() for tail in ((), (3,), ()))
    inputs = [density.abs().requires_grad_(), color.requires_grad_(), step.abs() * 3 / SAMPLES]
    return {OURS: F.volume_render, "eager": blend, "compile": compiled(blend)}, inputs


def graph_product(skew: int, index: torch.dtype) -> Contest:
    """Both ends of a link are uniform to the power `skew`. At 3, the largest hub has a hundredth of all the links."""
    dense = random(NODES, 128, dtype=torch.float32)
    ends = (torch.rand(2, NODES * DEGREE, dtype=torch.float64, device=dense.device) ** skew * NODES).long()
    rows, columns = torch.randperm(NODES, device=dense.device)[ends]
    places = (rows * NODES + columns).unique()
    offsets = pad((places // NODES).bincount(minlength=NODES).cumsum(0), (1, 0))
    values = torch.randn(len(places), device=dense.device)
    matrix = torch.sparse_csr_tensor(
        offsets.to(index), (places % NODES).to(index), values, (NODES, NODES), check_invariants=True
    )
    functions = {OURS: F.sparse_mm, "torch.sparse": torch.sparse.mm}
    return {who: lambda dense, mm=mm: [mm(matrix, dense)] for who, mm in functions.items()}, [dense]


def race(contest: Callable[[], Contest], unit: str, with_backward: bool, name: str) -> Race:
    functions, inputs = contest()
    wanted = [x for x in inputs if x.requires_grad]
    upstream = [torch.randn_like(output) for output in functions[OURS](*inputs)]

    def run(function: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        with torch.set_grad_enabled(with_backward):
            outputs = function(*inputs)
        return (*outputs, *torch.autograd.grad(outputs, wanted, upstream)) if with_backward else outputs

    runners = {who: partial(run, function) for who, function in functions.items()}
    # Inductor rounds before it adds a bias. That moves ReLU's kinks, and so the gradients by 6%.
    tolerances = {"compile": 0.12} if with_backward and "biases" in name else {}
    return Race(name, runners, tolerances=tolerances, **{unit: work_of(runners[OURS], unit)})


def races() -> Iterator[Deferred]:
    contests = {
        "narrow MLP 4x64": (partial(narrow_mlp, 64, False), "flops"),
        "narrow MLP 4x64 with biases": (partial(narrow_mlp, 64, True), "flops"),
        "narrow MLP 4x128": (partial(narrow_mlp, 128, False), "flops"),
        "volume rendering": (rendering, "bytes"),
        "sparse uniform": (partial(graph_product, 1, torch.int64), "bytes"),
        "sparse uniform, int32": (partial(graph_product, 1, torch.int32), "bytes"),
        "sparse power-law": (partial(graph_product, 3, torch.int64), "bytes"),
    }
    for name, (contest, unit) in contests.items():
        yield Deferred(f"{name} forward", partial(race, contest, unit, False))
        yield Deferred(f"{name} and backward", partial(race, contest, unit, True))
