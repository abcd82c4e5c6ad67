"""linear_cross_entropy: each strategy on each kernel path, and the inputs that would break a shortcut."""

import math
from functools import partial

import pytest
import torch

from fastops import functional as F
from fastops.ops.loss import linear_cross_entropy as op_module
from fastops.ops.loss import linear_loss_plan as plan
from tests.cases.linear_loss import head, reference
from tests.cases.loss import class_weights, every_option
from tests.cases.spec import Random
from tests.ops.comparison import HALF_DTYPES, LAYOUTS, assert_matches_reference, dtype_name, leaves, saved_in, to_double

# Two tiles of tokens and three of classes, the last of each ragged.
TOKENS, WIDTH, CLASSES = 150, 24, 401
STRATEGIES = [plan.KEEP, plan.EARLY, plan.KEEP_SOME, plan.RECOMPUTE]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
# Without smoothing, bfloat16 takes the fused path.
both_paths = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)


@pytest.fixture
def fused_loss(monkeypatch, strategy):
    """The op, held to one strategy, in a workspace that makes it take several chunks."""
    monkeypatch.setattr(op_module, "choose_strategy", lambda *_: strategy)

    def run(x, weight, target, /, **options):
        elements = len(x) * len(weight) * 2 // 3
        workspace = elements * x.element_size() + (
            weight.numel() * max(x.element_size(), 4) if strategy == plan.EARLY else 0
        )
        return F.linear_cross_entropy(x, weight, target, **{"workspace_bytes": workspace, **options})

    return run


def check(op, sample, dtype, device):
    tensors, call = sample.make(dtype, device)
    assert_matches_reference(partial(call, op), partial(call, reference), tensors)


def make(dtype, device, classes=CLASSES):
    return head((40,), WIDTH, classes, linear_bias=Random(classes)).make(dtype, device)[0]


def with_bias(op, **options):
    return lambda x, weight, target, bias: op(x, weight, target, linear_bias=bias, **options)


def results(op, tensors):
    loss = op(*tensors)
    return loss, *torch.autograd.grad(loss.sum(), [x for x in tensors if x.requires_grad])


def assert_near_float64(op, tensors, tolerance, **options):
    """Far stricter than PyTorch in the same dtype would be, where its logits have lost their fractions."""
    if tensors[0].is_cuda and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the logits stay in float32 only on the fused path")
    exact = results(with_bias(reference, **options), leaves(tensors, to_double))
    for mine, truth in zip(results(with_bias(op, **options), tensors), exact, strict=True):
        assert (mine - truth).norm() <= tolerance * truth.norm()


@every_strategy
@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"linear_bias": Random(CLASSES, scale=5), "weight": class_weights(CLASSES), "softcap": 5.0, "z_loss": 0.01},
        {"linear_bias": Random(CLASSES), "reduction": "sum", **every_option(CLASSES)},
    ],
    ids=["plain", "no_smoothing", "every_option"],
)
def test_options(backend, fused_loss, options, dtype):
    check(fused_loss, head((TOKENS,), WIDTH, CLASSES, **options), dtype, backend.device)


@pytest.mark.parametrize("strategy", [plan.KEEP, plan.KEEP_SOME, plan.RECOMPUTE])
@both_paths
def test_a_gradient_for_each_token(backend, fused_loss, dtype):
    check(fused_loss, head((70,), WIDTH, CLASSES, linear_bias=Random(CLASSES), reduction="none"), dtype, backend.device)


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float64], ids=dtype_name)
def test_a_workspace_too_small_for_all_the_tokens_of_one_class_block(backend, dtype):
    size = 50 * dtype.itemsize
    check(F.linear_cross_entropy, head((45,), 8, 9, linear_bias=Random(9), workspace_bytes=size), dtype, backend.device)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("tokens", "width", "classes"), [(5, 8, 9001), (290, 267, 70)], ids=["classes", "width"])
def test_more_than_one_pass_of_each_loop(kernels, tokens, width, classes, smoothing):
    check(
        F.linear_cross_entropy,
        head((tokens,), width, classes, label_smoothing=smoothing),
        torch.bfloat16,
        kernels.device,
    )


@every_strategy
@pytest.mark.parametrize("wanted", [0, 1, 3], ids=["input", "weight", "bias"])
def test_frozen_operands(backend, fused_loss, wanted):
    tensors = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(make(torch.bfloat16, backend.device))]
    assert_matches_reference(with_bias(fused_loss), with_bias(reference), tensors)


@every_strategy
def test_float32_parameters_under_autocast(backend, fused_loss):
    tensors = leaves(make(torch.bfloat16, backend.device), lambda x: x.float() if x.is_floating_point() else x)

    def under_autocast(*arguments, **options):
        with torch.autocast(backend.device, torch.bfloat16):
            return fused_loss(*arguments, **options)

    assert_near_float64(under_autocast, tensors, 0.005)


@pytest.mark.parametrize("has_bias", [False, True])
@both_paths
def test_any_mix_of_dtypes_under_autocast(backend, dtype, has_bias):
    options = {"linear_bias": Random(101, scale=5)} if has_bias else {}
    tensors, call = head((8,), 32, 101, **options).make(torch.bfloat16, backend.device)
    tensors = leaves(tensors[:1], lambda x: x.to(dtype)) + leaves(
        tensors[1:], lambda x: x.float() if x.is_floating_point() else x
    )
    ours = results(torch.autocast(backend.device, torch.bfloat16)(partial(call, F.linear_cross_entropy)), tensors)
    assert [y.dtype for y in ours] == [torch.float32, dtype, *[torch.float32] * (1 + has_bias)]
    for mine, truth in zip(ours, results(partial(call, reference), leaves(tensors, to_double)), strict=True):
        assert (mine - truth).norm() <= 4 * torch.finfo(torch.bfloat16).eps * truth.norm()


@both_paths
def test_a_bias_that_outweighs_the_product(backend, dtype):
    sample = head((16,), 32, 101, linear_bias=Random(101, scale=5), reduction="none")
    check(F.linear_cross_entropy, sample, dtype, backend.device)
    tensors, call = sample.make(dtype, backend.device)
    assert call(F.linear_cross_entropy, *tensors).ge(0).all()


@every_strategy
@both_paths
def test_backward_leaves_what_forward_saved(backend, fused_loss, dtype):
    x, weight, target, _ = make(dtype, backend.device, 50)
    loss = fused_loss(x, weight, target)
    once = torch.autograd.grad(loss, (x, weight), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss * 2, (x, weight)), [2 * g for g in once], rtol=0, atol=0)


@every_strategy
@pytest.mark.parametrize("gap", [40, 60, 200, 5000])
def test_a_target_far_below_the_largest_logit(backend, fused_loss, gap):
    """The fused path exponentiates against the target's logit, which would overflow here."""
    x, weight, target, bias = make(torch.bfloat16, backend.device)
    bias.detach()[target[2]] = -gap
    assert_near_float64(fused_loss, [x, weight, target, bias], 0.01)


@every_strategy
def test_confident_tokens_keep_their_relative_accuracy(backend, fused_loss):
    x, weight, target, bias = make(torch.bfloat16, backend.device)
    target[:], bias.detach()[7] = 7, 30
    assert_near_float64(fused_loss, [x, weight, target, bias], 0.01)


@every_strategy
def test_a_common_offset_does_not_cost_the_logits_their_fractions(backend, fused_loss):
    x, weight, target, bias = make(torch.bfloat16, backend.device)
    bias.detach().fill_(-300)
    assert_near_float64(fused_loss, [x, weight, target, bias], 0.01)


@every_strategy
@both_paths
def test_classes_masked_by_the_bias(backend, fused_loss, dtype):
    x, weight, target, bias = make(dtype, backend.device)
    bias.detach()[:250] = -math.inf
    assert_matches_reference(with_bias(fused_loss), with_bias(reference), [x, weight, target.clamp(min=250), bias])


@pytest.mark.parametrize("strategy", [plan.KEEP, plan.RECOMPUTE])
@both_paths
def test_non_finite_values_stay_with_their_token(backend, fused_loss, dtype):
    x, weight, target, bias = make(dtype, backend.device)
    target[:4] = torch.tensor([5, -100, 6, 7])
    x.detach()[0, 3], bias.detach()[6] = math.nan, -math.inf
    losses = fused_loss(x, weight, target, linear_bias=bias, reduction="none")
    assert losses[0].isnan() and losses[1] == 0 and losses[2] == math.inf and losses[3].isfinite()
    (grad,) = torch.autograd.grad(losses, x, torch.where(target == -100, math.nan, 1.0).to(dtype))
    assert grad[0].isnan().all() and grad[1].eq(0).all() and grad[2:].isfinite().all()


@every_strategy
def test_z_loss_that_cancels_the_label(backend, fused_loss):
    """With lse = -1 and z_loss = 1/2, the factor of the softmax in the gradient is exactly zero."""
    x, weight, target, bias = make(torch.bfloat16, backend.device, 8)
    x.detach().zero_(), target.fill_(3), bias.detach().fill_(-math.inf)[3].fill_(-1)
    ours = results(with_bias(fused_loss, z_loss=0.5), [x, weight, target, bias])
    assert ours[0] == 0.5 and ours[3].tolist() == pytest.approx([0, 0, 0, -1, 0, 0, 0, 0], abs=0.01)


@every_strategy
@both_paths
def test_every_label_ignored(backend, fused_loss, dtype):
    x, weight, target, bias = make(dtype, backend.device, 50)
    loss, *grads = results(with_bias(fused_loss), [x, weight, target.fill_(-100), bias])
    assert loss.isnan() and all(grad.eq(0).all() for grad in grads)


@pytest.mark.parametrize("strategy", [plan.EARLY, plan.RECOMPUTE])
def test_float16_loss_scaling_reaches_small_probabilities(backend, fused_loss):
    x, weight, target, bias = make(torch.float16, backend.device, 50)
    bias.detach()[25:] = -13
    tensors = [x, weight, target.clamp(max=24), bias]
    (exact,) = torch.autograd.grad(with_bias(reference)(*(wide := leaves(tensors, to_double))) * 4096, wide[1])
    (ours,) = torch.autograd.grad(with_bias(fused_loss)(*tensors) * 4096, weight)
    assert (ours - exact)[25:].norm() < 0.01 * exact[25:].norm()


@every_strategy
@pytest.mark.parametrize(("tokens", "classes"), [(0, 5), (3, 0)])
def test_no_tokens_or_no_classes(backend, fused_loss, tokens, classes):
    backend.must_launch = False
    x, weight, bias = (
        Random(*shape).make(torch.bfloat16, backend.device) for shape in ((tokens, 8), (classes, 8), (classes,))
    )
    target = torch.full((tokens,), -100, device=backend.device)
    outputs = results(with_bias(fused_loss, reduction="sum", workspace_bytes=1000), [x, weight, target, bias])
    torch.testing.assert_close(outputs, [x.new_zeros(()), *[torch.zeros_like(t) for t in (x, weight, bias)]])


@pytest.mark.parametrize("size", [None, 42000], ids=[plan.KEEP, plan.EARLY])
def test_compiles_whole_with_dynamic_shapes(device, size):
    torch.compiler.reset()
    tensors, call = head((600,), 8, 20, linear_bias=Random(20), workspace_bytes=size).make(torch.float32, device)
    op = partial(call, F.linear_cross_entropy)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, tensors), results(op, tensors), rtol=0, atol=0)


def test_compiled_with_ignored_labels_in_training_and_inference(device):
    torch.compiler.reset()
    tensors, _ = head((64,), 32, 512).make(torch.bfloat16, device)
    op = F.linear_cross_entropy
    compiled = torch.compile(op, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    torch.testing.assert_close(results(compiled, tensors), results(op, tensors), rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*tensors), op(*tensors), rtol=0, atol=0)


GPT_2, LLAMA = (16384, 768, 50257), (8192, 4096, 128256)


@pytest.mark.parametrize(
    ("shape", "mib", "needs_weight", "is_scalar", "expected"),
    [
        (GPT_2, None, True, True, plan.EARLY),
        (GPT_2, None, True, False, plan.KEEP_SOME),
        (GPT_2, 192, True, True, plan.RECOMPUTE),
        (GPT_2, 192, False, True, plan.EARLY),
        (LLAMA, None, True, False, plan.KEEP),
        (LLAMA, 192, True, True, plan.RECOMPUTE),
        (LLAMA, 1024, True, True, plan.KEEP_SOME),
    ],
)
def test_the_choice_of_strategy(shape, mib, needs_weight, is_scalar, expected):
    x, weight = (torch.empty(rows, shape[1], dtype=torch.bfloat16, device="meta") for rows in shape[::2])
    workspace = mib << 20 if mib else plan.default_workspace(x, weight)
    assert plan.choose_strategy(x, weight, [True, needs_weight, False], is_scalar, workspace) == expected


@pytest.mark.parametrize("tokens", [1, 1000, 16384, 10**7])
@pytest.mark.parametrize("workspace", [2, 1000, 1 << 20, 192 << 20])
def test_a_recomputed_block_fits_whatever_the_token_count(tokens, workspace):
    x, weight = (torch.empty(rows, 64, dtype=torch.bfloat16, device="meta") for rows in (tokens, 50257))
    assert 0 < 2 * math.prod(plan.recomputed_block(x, weight, workspace)) <= workspace


@pytest.mark.parametrize(("reduction", "mib"), [("mean", 48), ("mean", 16), ("none", 48)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_peak_memory_follows_the_workspace(gpu, reduction, mib, smoothing):
    tensors, call = head(
        (16384,), 64, 32768, reduction=reduction, label_smoothing=smoothing, workspace_bytes=mib << 20
    ).make(torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(partial(call, F.linear_cross_entropy), tensors)
    assert torch.cuda.max_memory_allocated() - before < (mib + 32) << 20  # All the logits would take 1024 MiB.


@pytest.mark.parametrize("workspace", [None, 1 << 14])
def test_tf32_transposes_the_logits_in_parts(kernels, monkeypatch, workspace):
    tensors, call = head((40,), 16, 100, workspace_bytes=workspace).make(torch.float32, kernels.device)
    exact = results(partial(call, F.linear_cross_entropy), tensors)
    monkeypatch.setattr("fastops.ops.loss.linear_loss_strategies.allows_tf32", lambda: True)
    monkeypatch.setattr(plan, "_TRANSPOSED_BYTES", 40 * 4 * 32)
    assert plan.transposed_classes(torch.empty(40, 100)) == 25
    for ours, theirs in zip(results(partial(call, F.linear_cross_entropy), tensors), exact, strict=True):
        assert (ours - theirs).norm() < 2**-9 * theirs.norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_probabilities_and_no_ignore_index(backend, reduction):
    x, weight, shares = (
        torch.randn(shape, device=backend.device, requires_grad=True) for shape in ((6, 8), (5, 8), (6, 5))
    )
    for target in (shares.softmax(1), torch.tensor([0, 4, -100, 2, 1, 1], device=backend.device)):
        assert_matches_reference(
            partial(F.linear_cross_entropy, reduction=reduction, ignore_index=None),
            lambda x, weight, target: torch.nn.functional.cross_entropy(x @ weight.T, target, reduction=reduction),
            [x, weight, target],
        )


@every_strategy
@both_paths
@pytest.mark.parametrize("layout", LAYOUTS)
def test_saved_tensors_may_come_back_with_other_strides(backend, fused_loss, dtype, layout):
    def op(*tensors):
        with saved_in(layout):
            return with_bias(fused_loss)(*tensors)

    assert_matches_reference(op, with_bias(reference), make(dtype, backend.device))


@pytest.mark.parametrize("class_weight", [None, 0.05, 1.0])
def test_float16_keeps_the_rows_of_unlikely_classes(backend, class_weight):
    """With 256k classes every probability is subnormal in float16, until a loss scale lifts it. A bias stands in."""
    x, weight, target, bias = make(torch.float16, backend.device)
    target.clamp_(max=99), bias.detach()[100:].fill_(-13)
    weights = class_weight and torch.full_like(bias, class_weight)

    def scaled(op):
        return lambda *tensors: (
            with_bias(op, weight=weights if weights is None else weights.to(tensors[0].dtype))(*tensors).float() * 2**15
        )

    ours, peer = (results(scaled(op), [x, weight, target, bias])[2][100:] for op in (F.linear_cross_entropy, reference))
    exact = results(scaled(reference), leaves([x, weight, target, bias], to_double))[2][100:]
    assert (ours - exact).norm() <= 3 * (peer - exact).norm()
