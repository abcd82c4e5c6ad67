"""Second derivatives, forward mode and torch.func, which take the ops' plain implementations."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from fastops import functional as F
from fastops import nn
from fastops.models import GPT, GPTConfig, ResNet
from fastops.ops.core.registry import Operator
from tests.cases import CASES
from tests.ops.comparison import as_tuple, gradients, upstream_for

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using a target size", "ignore:.* are broadcast", "ignore:There is a performance drop"
)
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def of_its_variables(case, device):
    """The op as a function of the tensors that have gradients, giving the results that have them; and those tensors."""
    tensors, call = case.small.make(torch.float64, device)
    places = [place for place, x in enumerate(tensors) if x.requires_grad]
    kept = [y.requires_grad for y in as_tuple(call(case.op, *tensors))]

    def function(*variables):
        given = dict(zip(places, variables, strict=True))
        results = as_tuple(call(case.op, *[given.get(place, x) for place, x in enumerate(tensors)]))
        return tuple(y for y, is_kept in zip(results, kept, strict=True) if is_kept)

    return function, tuple(tensors[place] for place in places)


def inner(first, second):
    return sum((a.double() * b.double()).sum() for a, b in zip(first, second, strict=True))


@pytest.mark.filterwarnings("ignore:Input #. requires gradient and is not a double")
@every_case
def test_gradgradcheck(backend, case):
    function, variables = of_its_variables(case, backend.device)
    eps = 2**-4 if case.op is F.cast else 1e-6
    torch.autograd.gradgradcheck(function, variables, eps=eps, fast_mode=True, nondet_tol=1e-12)


@every_case
def test_a_first_derivative_is_the_same_with_its_graph(backend, case):
    function, variables = of_its_variables(case, backend.device)
    upstream = upstream_for(function(*variables))
    with_graph = torch.autograd.grad(function(*variables), variables, upstream, create_graph=True)
    torch.testing.assert_close(with_graph, torch.autograd.grad(function(*variables), variables, upstream))


# Their backward writes into a workspace, or takes a list, and torch cannot batch such ops.
UNBATCHED = (F.linear_cross_entropy, F.linear_log_probs, F.linear_divergence, F.narrow_mlp)


@every_case
def test_a_batch_of_gradients_is_each_one_s_gradient(backend, case):
    function, variables = of_its_variables(case, backend.device)
    outputs = function(*variables)
    batch = [torch.randn(2, *y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    backward = partial(torch.autograd.grad, outputs, variables, retain_graph=True)
    one_by_one = zip(*[backward(upstream) for upstream in zip(*batch, strict=True)], strict=True)
    with pytest.raises(RuntimeError, match="Batching rule") if case.op in UNBATCHED else nullcontext():
        torch.testing.assert_close(backward(batch, is_grads_batched=True), [torch.stack(each) for each in one_by_one])


@pytest.mark.parametrize("how", ["dual", "func"])
@every_case
def test_forward_mode_is_the_transpose_of_backward(backend, case, how):
    function, variables = of_its_variables(case, backend.device)
    tangents, outputs = tuple(torch.randn_like(x) for x in variables), function(*variables)
    if how == "func":
        values, pushed = torch.func.jvp(function, variables, tangents)
    else:
        with forward_ad.dual_level(), torch.no_grad():
            duals = function(*map(forward_ad.make_dual, variables, tangents))
            values, pushed = zip(*map(forward_ad.unpack_dual, duals), strict=True)
    torch.testing.assert_close(values, outputs)
    upstream = upstream_for(outputs)
    pulled = torch.autograd.grad(outputs, variables, upstream)
    torch.testing.assert_close(inner(pushed, upstream), inner(tangents, pulled), rtol=1e-6, atol=1e-9)


@every_case
def test_gradients_for_each_sample(backend, case):
    function, variables = of_its_variables(case, backend.device)
    upstream = upstream_for(function(*variables))
    batches = [torch.stack([x, x * 0.9]).detach() for x in variables]
    gradient = torch.func.grad(lambda *xs: inner(function(*xs), upstream), tuple(range(len(variables))))
    together = torch.func.vmap(gradient)(*batches)
    for index in range(2):
        sample = [batch[index].clone().requires_grad_() for batch in batches]
        expected = gradients(function(*sample), sample, upstream)
        torch.testing.assert_close([each[index] for each in together], list(expected))


CURVES = ["relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "sigmoid", "tanh", "hardswish"]


@pytest.mark.parametrize("name", [*CURVES, "binary_cross_entropy_with_logits"])
def test_at_kinks_and_far_out(name):
    x = torch.tensor([-200.0, -3.5, 0, 0.5, 6, 200])
    rest = () if name in CURVES else (torch.full_like(x, 0.25),)

    def derivatives(functional, x):
        def total(x):
            return getattr(functional, name)(x, *[each.to(x.dtype) for each in rest]).sum()

        first = torch.func.grad(total)
        return first(x), torch.func.grad(lambda x: first(x).sum())(x)

    expected = [each.float() for each in derivatives(torch.nn.functional, x.double())]
    torch.testing.assert_close(derivatives(F, x), expected)


def small_gpt(style, device, **options):
    model = GPT(GPTConfig(11, 6, 2, 16, 2, style=style, **options)).to(device, torch.float64)
    return model, partial(model, *torch.randint(11, (2, 2, 6), device=device))


def small_resnet(device):
    model = ResNet((1, 2, 1, 1), bottleneck=False, num_classes=3, width=4).to(device, torch.float64)
    images = torch.randn(6, 3, 16, 16, dtype=torch.float64, device=device).contiguous(memory_format=torch.channels_last)
    return model, lambda: model(images).square().sum()


MODELS = {
    "gpt2": partial(small_gpt, "gpt2"),
    "llama with dropout": partial(small_gpt, "llama", dropout=0.2),
    "resnet": small_resnet,
}


@pytest.mark.parametrize("frozen", [0, 5])
@pytest.mark.parametrize("name", MODELS)
def test_a_hessian_vector_product_through_the_blocks(backend, any_block_size, name, frozen):
    model, forward = MODELS[name](backend.device)
    for parameter in list(model.parameters())[:frozen]:
        parameter.requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    direction = [torch.randn_like(parameter) for parameter in parameters]

    def gradient(step=0.0, **options):
        with torch.no_grad():
            torch._foreach_add_(parameters, direction, alpha=step)
        torch.manual_seed(1)
        return torch.autograd.grad(forward(), parameters, **options)

    first = gradient(create_graph=True)
    buffers = [buffer.clone() for buffer in model.buffers()]
    product = torch.autograd.grad(inner(first, direction), parameters, materialize_grads=True)
    torch.testing.assert_close(list(model.buffers()), buffers, rtol=0, atol=0)
    ahead, behind = gradient(1e-8), gradient(-2e-8)
    for ours, high, low in zip(product, ahead, behind, strict=True):
        torch.testing.assert_close(ours, (high - low) / 2e-8, rtol=1e-4, atol=1e-4 * ours.abs().max().item() + 1e-5)


def test_a_second_derivative_under_autocast(backend):
    model, forward = small_gpt("gpt2", backend.device)
    parameters, results = list(model.parameters()), []
    for is_cast in (False, True):
        model.float()
        with torch.autocast(backend.device, torch.bfloat16, enabled=is_cast):
            loss = forward()
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        second = torch.autograd.grad(inner(first, first), parameters)
        results.append(torch.cat([each.flatten() for each in second]))
    assert (results[1] - results[0]).norm() < 0.1 * results[0].norm()


@pytest.mark.parametrize("op", [F.linear, lambda x, w: F.linear_cross_entropy(x, w, torch.zeros(2, dtype=torch.int64))])
def test_a_weight_that_changed_after_its_cast_stops_only_a_second_derivative(op):
    x, weight = torch.randn(2, 8, requires_grad=True), torch.nn.Parameter(torch.randn(4, 8))
    with torch.autocast("cpu", torch.bfloat16):
        y = op(x, weight).sum()
    with torch.no_grad():
        weight += 1
    y.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="a weight is modified by an inplace operation"):
        torch.autograd.grad(y, x, create_graph=True)


@pytest.mark.parametrize("name", MODELS)
def test_ordinary_training_never_runs_a_plain_implementation(kernels, monkeypatch, name):
    _, forward = MODELS[name](kernels.device)
    monkeypatch.setattr(Operator, "plain", lambda op, *_: pytest.fail(f"{op.name} ran its plain implementation"))
    for _ in range(2):
        forward().backward()


def test_the_plain_average_of_channels_last_images_with_unequal_paddings(device):
    x = torch.randn(2, 3, 6, 5, dtype=torch.float64)

    def gradient(functional, x):
        return torch.func.grad(lambda x: functional.avg_pool2d(x, (3, 2), (2, 1), (1, 0)).square().sum())(x).cpu()

    ours = gradient(F, x.to(device, memory_format=torch.channels_last))
    torch.testing.assert_close(ours, gradient(torch.nn.functional, x))


def layers_with_optional_results(device):
    layers = [nn.ConvBatchNorm2d(2, 2, 1), torch.nn.Flatten(), nn.Linear(8, 8), nn.LayerNorm(8), nn.MLP(8, 4)]
    return torch.nn.Sequential(*layers).to(device, torch.float64), torch.randn(3, 2, 2, 2).to(device, torch.float64)


def test_a_vectorised_jacobian(device):
    model, x = layers_with_optional_results(device)
    torch.testing.assert_close(
        *[torch.autograd.functional.jacobian(model, x, vectorize=each) for each in (True, False)]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_traced_model_trains(device):
    model, x = layers_with_optional_results(device)
    traced, other = torch.jit.trace(model, x, check_trace=False), x.sin()
    grads = [torch.autograd.grad(each(other).square().sum(), list(model.parameters())) for each in (traced, model)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("op", ["linear", "conv1d"])
def test_second_derivatives_pass_through_the_cast_of_autocast(device, op):
    shape = (4, 4) if op == "linear" else (4, 4, 1)
    x, weight = (torch.randn(size, device=device, requires_grad=True) for size in ((3, 4, 4), shape))

    def derivatives(function, is_autocast):
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            y = function(x, weight).float()
        first = torch.autograd.grad(y.square().sum(), (x, weight), create_graph=True)
        return first + torch.autograd.grad(first[1].square().sum(), (x, weight))

    stock = getattr(torch.nn.functional, op)
    for ours, exact in zip(derivatives(getattr(F, op), True), derivatives(stock, False), strict=True):
        assert ours.dtype == torch.float32 and (ours - exact).norm() < 2**-5 * exact.norm()
