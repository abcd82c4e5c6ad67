"""Graphs that look like a pattern, and that have misled a compiler elsewhere."""

import math

import pytest
import torch
import torch.nn.functional as T
from torch.utils.checkpoint import checkpoint

from tests.backend.running import assert_alike, check, compiled, normal, observe, reasons, rewrites, traced

pytestmark = pytest.mark.cpu
both_ways = pytest.mark.parametrize("how", [compiled, traced])


def test_addmm_keeps_its_factors():
    def run(b, x, w):
        return torch.addmm(b, x, w, alpha=0.5, beta=0.5).relu()

    assert compiled(run)(torch.ones(2), torch.ones(2, 3), torch.ones(3, 2)).tolist() == [[2, 2], [2, 2]]
    assert "addmm" in reasons()


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -2])
def test_only_a_softmax_over_the_keys_is_attention(dim):
    found = check(
        lambda q, k, v: (q @ k.mT / 8).softmax(dim) @ v, normal(4, 4, 2, 8), normal(4, 4, 3, 8), normal(4, 4, 3, 8)
    )
    assert ("attention" in found) == (dim in (3, -1))


@both_ways
@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda x, y: x[1:].mul_(y[1:]), lambda x, y: x.data.add_(1)])
def test_no_fusion_crosses_a_write(write, how):
    def run(x, w, y):
        a = T.linear(x, w)
        write(x, y)
        return a + x, T.linear(x, w)

    check(run, *[normal(4, 4, grad=False) for _ in range(3)], how=how)


def test_a_write_that_only_a_version_counter_shows():
    @torch.compiler.allow_in_graph
    def double(x):
        return x.mul_(2).sum()

    def run(x, w1, w2):
        hidden = T.linear(x, w1)
        return double(hidden), T.linear(hidden.relu(), w2)

    assert "mlp" not in check(run, normal(4, 4), normal(4, 4), normal(4, 4))


def test_an_embedding_that_renormalises_its_table_writes_it():
    def run(x, table, w, ids):
        hidden = T.linear(x, table)
        return T.embedding(ids, table, max_norm=0.1), T.linear(hidden.relu(), w)

    check(run, *[normal(4, 4, grad=False) for _ in range(3)], torch.arange(4))


@both_ways
@pytest.mark.parametrize("slope", [1.702, 1])
def test_an_intermediate_keeps_its_value_and_its_gradient(slope, how):
    def run(x, w):
        h = T.linear(x, w)
        s = torch.sigmoid(slope * h)
        return h * s, s

    check(run, normal(3, 4), normal(4, 4), how=how)


@both_ways
def test_results_keep_their_own_memory(how):
    def run(x, w1, w2):
        first, second = T.linear(x, w1), T.linear(x, w2)
        return first, second, x * 1, first.clone(), first + 0, first + 0

    inputs = [normal(1, 4, grad=False), normal(4, 4, grad=False), normal(4, 4, grad=False)]
    results = how(run)(*inputs)
    assert len({x.untyped_storage().data_ptr() for x in (*results, inputs[0])}) >= (7 if how is compiled else 6)
    assert check(run, *inputs, how=how) == {"stacked": 1}


def test_results_that_share_memory_still_do():
    whole, row = compiled(lambda x, w: ((y := T.conv2d(x, w)), y[0]))(torch.ones(2, 2, 2, 2), torch.ones(2, 2, 1, 1))
    row.zero_()
    assert whole.flatten(1).sum(1).tolist() == [0, 16] and "sharing memory" in reasons()


@both_ways
@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.view(2, -1),
        lambda y: y.as_strided((5,), (3,), 1) + 0,
        lambda y: torch.view_as_real(torch.view_as_complex(y.view(2, 4, 4, 2, 2)).exp()),
        lambda y: T.local_response_norm(y, 2),
        lambda y: y.view(torch.int64).remainder(1) + y,
        lambda y: y[:, :1].expand(2, 3, 4, 4),
    ],
)
def test_a_call_that_reads_strides_gets_the_eager_ones(read, how):
    def run(x, w):
        return read(T.conv2d(T.conv2d(x, w), w).sin())

    assert check(run, normal(2, 4, 4, 4), normal(4, 4, 1, 1), how=how) == {"conv": 2}


def test_a_change_of_shape_in_place():
    def run(x, w):
        y = T.linear(x, w).flatten()
        first = y.unsqueeze(1) * 2
        return first, y.clone().unsqueeze_(0).t_()

    check(run, normal(2, 4), normal(3, 4))


def test_a_layer_without_autograd_is_not_fused_with_one_that_has_it():
    def run(x, w1, w2):
        with torch.no_grad():
            hidden = T.linear(x, w1)
        return T.linear(hidden.relu(), w2) + T.linear(x, w2)

    assert check(run, normal(4, 4), normal(4, 4), normal(4, 4)).keys() == {"linear"}


def test_layers_in_and_out_of_autocast_keep_their_dtypes():
    def run(x, w1, w2):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = T.linear(x, w1).relu()
            with torch.autocast("cpu", enabled=False):
                return hidden, T.linear(x, w2), T.linear(hidden.float(), w2)

    # Whole numbers this small are exact in bfloat16, and the second weight is not.
    x, w1 = (torch.randint(-3, 3, (4, 4)).float() for _ in range(2))
    assert check(run, x, w1, torch.randn(4, 4), tolerance=1e-6) == {"linear": 3}


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float64).min])
def test_a_query_that_sees_only_a_finite_fill_weighs_all_keys_alike(fill):
    def run(q, k, v, padding):
        keep = torch.ones(5, 5, dtype=torch.bool).tril() & padding[:, None, None, :]
        return (q @ k.mT).masked_fill(~keep, fill).softmax(-1) @ v

    padding = torch.tensor([[False, False, True, True, True], [False] * 5])
    assert check(run, normal(2, 3, 5, 4), normal(2, 3, 5, 4), normal(2, 3, 5, 4), padding) == {"attention": 1}


def test_a_query_that_sees_only_minus_infinity_gives_zeros_as_in_sdpa():
    def run(q, keep):
        return (q @ q.mT).masked_fill(~keep, -math.inf).softmax(-1) @ q

    assert compiled(run)(torch.ones(1, 1, 2, 4), torch.tensor([[True], [False]]))[0, 0].tolist() == [[1] * 4, [0] * 4]


def test_a_size_that_depends_on_data():
    def run(x, w):
        return T.linear(T.linear(x, w)[x[:, 0] > 0], w)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert check(run, normal(6, 4), normal(4, 4)) == {"linear": 1}
    assert "depends on data" in reasons()


def test_a_tensor_subclass_stays_pytorch_s():
    from torch.testing._internal.two_tensor import TwoTensor

    x, w = torch.randn(2, 4), torch.randn(3, 4)
    result = compiled(lambda x, w: T.linear(x, w).relu())(TwoTensor(x, -x), w)
    assert torch.equal(result.b, T.linear(-x, w).relu()) and "subclass" in reasons()


def test_torch_func():
    def run(x, w):
        return torch.func.vmap(torch.func.grad(lambda row: T.linear(row, w).relu().sum()))(x) @ w

    check(run, normal(3, 4, grad=False), normal(4, 4, grad=False))


@both_ways
@pytest.mark.parametrize("copy", [torch.clone, torch.Tensor.contiguous, lambda y: y.reshape(-1).view(y.shape)])
def test_a_copy_without_autograd_still_cuts_the_gradient(copy, how):
    def run(x, w):
        y = T.conv2d(x, w).permute(0, 2, 3, 1)
        with torch.no_grad():
            constant = copy(y)
        return constant * y

    check(run, normal(2, 4, 3, 3), normal(4, 4, 1, 1), how=how)


@both_ways
def test_a_norm_whose_result_is_unused_still_updates_its_statistics(how):
    def run(x, mean, variance):
        T.batch_norm(x, mean, variance, training=True)
        return x + 1

    assert check(run, normal(4, 3), normal(3, grad=False), normal(3, grad=False), how=how) == {"batch_norm": 1}


def test_a_bias_that_is_one_value():
    def run(x, w1, bias, w2):
        gate, up = T.linear(x, w1, bias).chunk(2, -1)
        return T.linear(T.silu(gate) * up, w2)

    assert check(run, normal(3, 4), normal(8, 4), normal(1), normal(4, 4)) == {"linear": 1}


@both_ways
def test_a_hook_also_sees_the_gradient_of_an_earlier_use(how):
    def run(x, w):
        y = T.conv2d(x, w)
        earlier = y.sin()
        y.register_hook(lambda gradient: gradient * 2)
        return earlier + y

    inputs = normal(2, 3, 2, 2), normal(3, 3, 1, 1)
    if torch._dynamo.explain(run)(*inputs).graph_break_count:
        pytest.skip("this Dynamo ends the graph at a hook")
    check(run, *inputs, how=how)


@pytest.mark.parametrize("copy", [torch.clone, lambda x: x.detach().t().clone().t(), lambda x: x * 1, lambda x: 0 + x])
def test_an_input_that_was_copied_may_be_overwritten_before_backward(copy):
    x, queue = normal(3, 4), torch.ones(4, 5, dtype=torch.float64)
    loss = compiled(lambda x, queue: (x @ copy(queue)).sum())(x, queue)
    queue.zero_()
    loss.backward()
    assert x.grad.unique().tolist() == [5]


@both_ways
@pytest.mark.parametrize("rounding", [int, math.floor, math.ceil, round])
def test_dynamic_sizes_that_are_rounded(rounding, how):
    def run(x, w):
        y = T.interpolate(T.conv2d(x, w, stride=2), scale_factor=1.5)
        return T.conv2d(y[:, :, : rounding(y.shape[2] * 2 / 3)], w).flatten(1)

    ours, w = how(run, dynamic=True, fullgraph=True), normal(3, 3, 2, 2)
    for x in (normal(2, 3, 9, 11), normal(4, 3, 15, 7)):
        assert_alike(observe(ours, (x, w)), observe(run, (x, w)))
    assert rewrites()["conv"] >= 2 and not reasons()


@pytest.mark.parametrize(("how", "updates"), [(compiled, 2), (traced, 1)])
def test_a_checkpointed_batch_norm(how, updates):
    """Eager mode updates the statistics again as it recomputes, and a compiler does not."""
    ours, theirs = (torch.nn.BatchNorm2d(3, dtype=torch.float64) for _ in range(2))
    inputs = normal(2, 3, 2, 2), normal(3, 3, 1, 1)

    def run(x, w):
        return checkpoint(lambda x: ours(T.conv2d(x, w)).relu(), x, use_reentrant=False)

    found = observe(how(run, fullgraph=True), inputs)
    for _ in range(updates):
        expected = observe(lambda x, w: theirs(T.conv2d(x, w)).relu(), inputs)
    assert_alike(found, expected)
    assert_alike(ours.state_dict(), theirs.state_dict())
    assert ("batch_norm" in rewrites()) == (how is compiled)
