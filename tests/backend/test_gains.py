"""What is left to Inductor, and on CUDA to PyTorch, because it is as fast there."""

import pytest
import torch
import torch.nn.functional as T

from tests.backend.running import check, compiled, normal, reasons, traced
from tests.patching.comparison import falls_back


def conv_norm(x, w, after):
    return T.conv2d(after(T.batch_norm(T.conv2d(x, w), None, None, training=True)), w)


def norm_of_heads(x, w):
    return T.linear(T.rms_norm(T.linear(x, w).unflatten(-1, (2, 4)), (4,)), w[:, :4])


IMAGES, ROWS = [(2, 8, 3, 3), (8, 8, 1, 1)], [(3, 8), (8, 8)]
# Each with the rewrite in question, and whether that is made before Inductor.
CASES = {
    "a norm before a product": (lambda x, w: T.linear(T.layer_norm(x, (8,)), w), ROWS, "norm", True),
    "a modulated norm": (lambda x, w: T.linear(T.layer_norm(x, (8,)) * x, w), ROWS, "norm", False),
    "a norm of heads": (norm_of_heads, ROWS, "norm", False),
    "batch norm with ReLU": (lambda x, w: conv_norm(x, w, T.relu), IMAGES, "batch_norm", True),
    "batch norm with Hardswish": (lambda x, w: conv_norm(x, w, T.hardswish), IMAGES, "batch_norm", False),
    "batch norm with a shortcut": (
        lambda x, w: conv_norm(x, w, lambda y: y + T.conv2d(y, w)),
        IMAGES,
        "batch_norm",
        True,
    ),
    "a pool after a convolution": (lambda x, w: T.max_pool2d(T.conv2d(x, w), 2), IMAGES, "pool", True),
    "a pool after ReLU": (lambda x, w: T.max_pool2d(T.conv2d(x, w).relu(), 2), IMAGES, "pool", False),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", CASES)
def test_inductor_keeps_what_it_can_fuse(name):
    function, shapes, rewrite, is_made = CASES[name]
    inputs = [normal(*shape) for shape in shapes]
    assert rewrite in check(function, *inputs)
    assert (rewrite in check(function, *inputs, how=traced)) == is_made
    assert (f"{rewrite}: Inductor" in reasons()) != is_made


@pytest.mark.parametrize(("dtype", "size"), [(torch.float64, 8), (torch.float32, 8), (torch.bfloat16, 12)])
def test_on_cuda_pytorch_keeps_what_our_kernels_run_slowly(dtype, size, gpu):
    def run(x, w):
        return T.scaled_dot_product_attention(*[T.linear(x, w)] * 3)

    with falls_back():
        compiled(run)(normal(2, 2, 5, size, dtype=dtype, device="cuda"), normal(size, size, dtype=dtype, device="cuda"))
    assert ("linear:" in reasons(), "attention:" in reasons()) == (dtype != torch.bfloat16, dtype != torch.float32)
