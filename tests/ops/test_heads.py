"""linear_log_probs and linear_divergence: each strategy on each kernel path, and inputs that would break a shortcut."""

import math
from functools import partial

import pytest
import torch

from fastops import functional as F
from fastops.ops.loss import linear_loss_plan as plan
from fastops.ops.loss import log_prob_kernels as columns
from fastops.ops.loss.linear_log_probs import token_statistics
from tests.cases import heads
from tests.ops.comparison import assert_matches_reference, dtype_name, leaves, reversed_strides, saved_in, to_double

# Two tiles of tokens and three of classes, the last of each ragged.
TOKENS, WIDTH, CLASSES = 150, 24, 401
# bfloat16 takes the fused path.
both_paths = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)


def check(op, reference, sample, dtype, device):
    tensors, call = sample.make(dtype, device)
    assert_matches_reference(partial(call, op), partial(call, reference), tensors)


def entropy_only(op):
    return lambda *args, **kwargs: op(*args, **kwargs, return_entropy=True)[1]


@both_paths
@pytest.mark.parametrize("share", [2, 0.9, 0.02], ids=["all kept", "some kept", "none kept"])
@pytest.mark.parametrize("results", ["log_probs", "entropy", "both"])
@pytest.mark.parametrize("is_curved", [False, True])
def test_each_share_of_kept_classes(kernels, dtype, share, results, is_curved):
    workspace = int(share * TOKENS * CLASSES * dtype.itemsize)
    kept = plan.kept_classes(torch.empty(TOKENS, 1, dtype=dtype), torch.empty(CLASSES, 1), workspace)
    assert (kept == CLASSES, kept == 0) == (share == 2, share == 0.02)
    options = heads.curve(CLASSES) if is_curved else {}
    options |= {"return_entropy": True} if results == "both" else {}
    sample = heads.scored((TOKENS,), WIDTH, CLASSES, workspace_bytes=workspace, **options)
    wrap = entropy_only if results == "entropy" else lambda op: op
    check(wrap(F.linear_log_probs), wrap(heads.log_probs_reference), sample, dtype, kernels.device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("return_entropy", [False, True])
def test_a_frozen_layer(kernels, dtype, return_entropy):
    options = {"temperature": 0.7, "softcap": 5.0, "return_entropy": return_entropy, "workspace_bytes": 50000}
    with saved_in(reversed_strides):
        sample = heads.scored((TOKENS,), WIDTH, CLASSES, frozen=True, **options)
        check(F.linear_log_probs, heads.log_probs_reference, sample, dtype, kernels.device)


@both_paths
@pytest.mark.parametrize("spread", [1, 30], ids=["usual", "far beyond the target"])
def test_every_statistic(backend, dtype, spread):
    x, weight, target = heads.scored((TOKENS,), WIDTH, CLASSES).make(dtype, backend.device)[0]
    z = spread * x.detach().double() @ weight.detach().double().T
    target[::4] = z.argmax(1)[::4]
    _, _, ours = token_statistics(x, weight, target, None, 1.0, spread, None, -100, None)
    log_p, counts = z.log_softmax(1), target != -100
    expected = {
        columns.ENTROPY: -(log_p.exp() * log_p).sum(1),
        columns.LOG_SUM_SQUARES: (2 * log_p).logsumexp(1),
        columns.MEAN_LOGIT: z.mean(1),
        columns.IS_TOP1: z.argmax(1) == target,
    }
    is_unrounded = dtype == torch.float32 or backend.name != "cuda" or torch.cuda.get_device_capability() == (9, 0)
    for column, values in expected.items() if is_unrounded else ():
        torch.testing.assert_close(ours[:, column].double(), (values * counts).double(), rtol=0, atol=2e-5 * spread)
    assert ours[:, columns.IS_TOP1].sum() >= TOKENS // 5 and not ours[~counts].any()


@both_paths
def test_a_tie_goes_to_the_earlier_class(backend, dtype):
    x, weight = [torch.zeros(rows, 8, dtype=dtype, device=backend.device) for rows in (3, CLASSES)]
    target = torch.tensor([0, 1, 384], device=backend.device)
    statistics = token_statistics(x, weight, target, None, 1.0, 1.0, None, -100, None)[2]
    assert statistics[:, columns.IS_TOP1].tolist() == [1, 0, 0]


def test_the_order_is_scale_cap_temperature(backend):
    x, weight = torch.tensor([[3.0]], device=backend.device), torch.tensor([[1.0], [0.0]], device=backend.device)
    ours = F.linear_log_probs(x, weight, x.new_zeros(1).long(), logit_scale=2.0, softcap=4.0, temperature=0.5)
    assert ours.item() == pytest.approx(-math.log1p(math.exp(-4 * math.tanh(2 * 3 / 4) / 0.5)), rel=1e-5)


@both_paths
def test_classes_that_a_bias_forbids(backend, dtype):
    tensors = heads.scored((20,), WIDTH, 60).make(dtype, backend.device)[0]
    padded = torch.cat([tensors[1], tensors[1][:9]])
    bias = torch.zeros_like(padded[:, 0]).index_fill(0, torch.arange(60, 69, device=backend.device), -torch.inf)

    def scores(x, *layer, **options):
        results = sum(F.linear_log_probs(x, layer[0], tensors[2], return_entropy=True, **options))
        teacher = [x.detach().flip(0), layer[0].detach()]
        for beta in (0, 0.5, 1):
            results = results + F.linear_divergence(
                x, layer[0], *teacher, beta=beta, teacher_bias=options.get("linear_bias"), **options
            )
        return results, *torch.autograd.grad(results.sum(), x)

    close = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(scores(tensors[0], padded, linear_bias=bias), scores(*tensors[:2]), **close)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("frozen", [False, True])
@both_paths
def test_each_divergence(kernels, beta, frozen, dtype):
    curves = {**heads.curve(CLASSES), **heads.teacher_curve(CLASSES)} | ({"linear_bias": None} if frozen else {})
    sample = heads.pair((40,), WIDTH, 16, CLASSES, frozen=frozen, beta=beta, workspace_bytes=70000, **curves)
    check(F.linear_divergence, heads.divergence_reference, sample, dtype, kernels.device)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_student_that_equals_its_teacher_diverges_by_nothing(backend, beta):
    x, weight, _ = heads.scored((9,), WIDTH, CLASSES).make(torch.bfloat16, backend.device)[0]
    divergence, entropy = F.linear_divergence(x, weight, x.detach(), weight.detach(), beta=beta, return_entropy=True)
    assert not divergence.any() and not any(grad.any() for grad in torch.autograd.grad(divergence.sum(), (x, weight)))
    log_p = heads.log_softmax_of(*leaves([x, weight], to_double), None, 1.0, 1.0, None)
    torch.testing.assert_close(entropy.double(), -(log_p.exp() * log_p).sum(1), rtol=1e-5, atol=0)
    assert not entropy.requires_grad


def test_the_default_workspace_is_below_a_float32_sum_and_a_tile():
    """Which is what a head that makes every logit twice holds instead."""
    x, weight = [torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta") for rows in (8192, 128256)]
    workspace = plan.head_workspace(weight, [True, True, False])
    assert workspace < 4 * weight.numel() + 4096 * 32768 * 2 - 4 * x.numel()
    assert plan.kept_classes(x, weight, workspace) > 0.4 * len(weight)
