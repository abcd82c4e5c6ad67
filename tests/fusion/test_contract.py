"""Autograd, compile and export, and bad input."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.nn import functional as T
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import work_of
from fastops import fuse
from fastops.fusion.program import parse


@fuse
def gated(x, y, scale=2.0):
    return T.silu(x) * y * scale, x > y


def inputs_on(device, rows=4):
    return [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in ((rows, 6), (6,))]


def assert_same_results(ours, theirs, inputs, *rest):
    results = []
    for function in (ours, theirs):
        outputs = function(*inputs, *rest)
        results.append((outputs, torch.autograd.grad(outputs[0], inputs, outputs[0].detach().cos())))
    torch.testing.assert_close(*results)


def test_gradcheck(target):
    assert torch.autograd.gradcheck(lambda x, y: gated(x, y)[0], inputs_on(target, rows=2))


def test_only_wanted_gradients_are_computed_and_only_needed_inputs_saved():
    x, y, z = torch.randn(5, requires_grad=True), torch.randn(5), torch.randn(5)
    fused = fuse(lambda x, y, z: (x * y + z.exp(), z.sin()))
    first, second = fused(x, y, z)
    assert [saved is y for saved in first.grad_fn.saved_tensors] == [True] and not second.requires_grad
    source = fused.backward_source(x, y, z)
    assert source.count("at.store") == 1 and "exp(" not in source


def test_unused_outputs_and_arguments_get_no_gradient():
    x, y, unused = (torch.randn(5, requires_grad=True) for _ in range(3))
    fuse(lambda x, y, unused: (x * 2, y.log()))(x, y, unused)[0].sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2)) and y.grad is None and unused.grad is None


def test_higher_derivatives_are_right(device):
    inputs = [x.detach().double().requires_grad_() for x in inputs_on(device)]
    assert torch.autograd.gradgradcheck(gated, inputs, fast_mode=True)
    tangents = tuple(map(torch.randn_like, inputs))
    torch.testing.assert_close(*[torch.func.jvp(f, tuple(inputs), tangents) for f in (gated, gated.__wrapped__)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    x, y = inputs_on(device)
    checkpoint(gated, x, y, use_reentrant=reentrant)[0].sum().backward()
    torch.testing.assert_close((x.grad, y.grad), torch.autograd.grad(gated.__wrapped__(x, y)[0].sum(), (x, y)))


def test_common_subexpressions_are_merged():
    source = fuse(lambda x, y: (x * y).exp() + (y * x).exp())
    assert source.source(torch.ones(1), torch.ones(1)).count("exp(") == 1


def test_fused_functions_and_modules_nest():
    def outer(inner):
        return lambda x, y: (torch.nn.GELU()(inner(x, y=y)[0]),)

    assert_same_results(fuse(outer(gated)), outer(gated.__wrapped__), inputs_on("cpu"))


def test_flags_and_keywords_choose_a_trace_and_numbers_do_not():
    traces = []

    @fuse
    def function(x, bias=None, *, negate=False, scale=1):
        traces.append(negate)
        x = x if bias is None else x + bias
        return (-x if negate else x) * scale

    x = torch.randn(3)
    assert torch.equal(function(x, None, negate=True, scale=2), -2 * x)
    assert torch.equal(function(x, None, negate=True, scale=3), -3 * x)
    assert torch.equal(function(x, None, negate=False, scale=3), 3 * x)
    assert torch.equal(function(bias=x, x=x * 2), x * 3)
    assert traces == [True, False, False]


def test_compile(device):
    def model(function):
        return lambda x, y: function(x + 1, y, x.shape[0])

    compiled = torch.compile(model(gated), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_results(compiled, model(gated.__wrapped__), inputs_on(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results(compiled, model(gated.__wrapped__), inputs_on(device, rows=9))


def test_compile_with_two_functions_in_one_frame():
    def model(first, second):
        return lambda x, y: (second(first(x, y)[0].t()), second(y))

    compiled = torch.compile(model(gated, fuse(torch.sin)), fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, model(gated.__wrapped__, torch.sin), inputs_on("cpu"))


def test_compile_tells_functions_and_numbers_apart():
    def other(x, y, scale):
        return x * y - scale, y.exp()

    compiled = torch.compile(lambda f, *args: f(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    for function, scale in [(gated, 0.5), (fuse(other), 0.5), (gated, 1.5)]:
        ours = lambda *args, function=function: compiled(function, *args)  # noqa: E731
        assert_same_results(ours, function.__wrapped__, inputs_on("cpu"), scale)


class Layer(torch.nn.Module):
    def forward(self, x, y):
        return gated(x, y, 0.5)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_differentiates(strict):
    sizes = ({0: torch.export.Dim("rows")}, None)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), tuple(inputs_on("cpu")), dynamic_shapes=sizes, strict=strict), file)
    file.seek(0)
    parse.cache_clear()
    loaded = torch.export.load(file).module()
    assert_same_results(loaded, lambda x, y: gated.__wrapped__(x, y, 0.5), inputs_on("cpu", rows=7))


def test_copying_and_pickling():
    assert pickle.loads(pickle.dumps(gated)) is gated
    assert copy.deepcopy(fuse(lambda x: x + 1))(torch.zeros(())) == 1


def test_its_work_is_one_pass_over_memory():
    x = torch.randn(8, 32)
    assert work_of(lambda: fuse(lambda x, y: (x * y).sin() + x)(x, x[0]), "bytes") == 2 * x.nbytes + x[0].nbytes


def update_in_place(x):
    x += 1
    return x


ONES = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum(), "Tensor.sum is not"),
        (lambda x: torch.cumsum(x, 0), "cumsum is not"),
        (lambda x: x @ x, "matmul is not"),
        (lambda x: x[0], "getitem is not"),
        (lambda x: x / x.shape[0], "Tensor.shape is not"),
        (lambda x: x.max(0), "max along a dimension"),
        (lambda x: x.relu_(), "Tensor.relu_ is not"),
        (lambda x: T.relu(x, inplace=True), "inplace=True"),
        (update_in_place, "in-place update"),
        (lambda x: torch.exp(x, out=x), "this form of exp.*'out'"),
        (lambda x: x if x > 0 else -x, "control flow"),
        (lambda x: x * math.sqrt(x), "`math`"),
        (lambda x: x * ONES, "not an argument"),
        (lambda x: x.to("cpu"), "conversion to 'cpu'"),
        (lambda x: (x > 0) - (x < 0), "sub of bool"),
        (lambda x: x.long() % 2, "remainder in torch.int64"),
    ],
)
def test_what_is_unsupported_is_named(function, message):
    with pytest.raises(NotImplementedError, match=f"fastops.fuse: .*{message}"):
        fuse(function)(ONES)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ONES, torch.ones(4)), ValueError, r"\(4,\); expected one that broadcasts with \(3,\)"),
        ((ONES, ONES.to("meta")), ValueError, "the device of argument 1 is meta"),
        ((ONES, ONES.cfloat()), TypeError, "the dtype of argument 1 is torch.complex64"),
        ((ONES, ONES.to_sparse()), TypeError, "argument 1 is sparse"),
        ((ONES, [1]), TypeError, "argument 1 is of type list"),
        ((ONES, "2"), TypeError, "an operand is '2'"),
        ((ONES, 2**63), ValueError, "argument 1 is 9223372036854775808"),
        ((1, 2), TypeError, "number of tensor arguments"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fuse(lambda x, y: x * y)(*arguments)


def test_results_are_tensors():
    with pytest.raises(TypeError, match="a tensor, or a tuple of tensors"):
        fuse(lambda x, scale: (x, scale * 2))(ONES, 2.0)


def test_no_name_or_string_of_the_users_reaches_the_source():
    def zebra(zebra_x, zebra_mode):
        return zebra_x * len(zebra_mode)

    assert "zebra" not in fuse(zebra).source(zebra_x=ONES, zebra_mode="zebra").lower()


@pytest.mark.parametrize(
    "node", ['"zebra","float",[0],0', '"constant","float",[],"zebra"', '"neg","zebra",[0],0', '"neg","float",[1],0']
)
def test_a_damaged_program_is_refused(node):
    text = '[[["tensor","float",[],0],[NODE]],[[1,"float"]],[0]]'
    assert torch.equal(
        torch.ops.fastops.fused(text.replace("NODE", '"neg","float",[0],0'), [ONES], [], [], [])[0], -ONES
    )
    with pytest.raises(ValueError, match="damaged"):
        torch.ops.fastops.fused(text.replace("NODE", node), [ONES], [], [], [])
