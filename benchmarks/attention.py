"""flash_attention against the backends of torch's scaled_dot_product_attention."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import OURS, Race, forward_and_backward, random
from fastops import functional as F

# Batch, heads, key heads, length, head size, causal.
SHAPES = [
    (16, 12, 12, 1024, 64, True),
    (4, 32, 8, 4096, 128, True),
    (2, 16, 16, 8192, 128, False),
    (1, 16, 16, 16384, 128, True),
    (4, 32, 32, 4096, 64, False),
]


def torch_attention(q: Tensor, k: Tensor, v: Tensor, *, backend: SDPBackend, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=q.shape != k.shape).transpose(1, 2)


def races() -> Iterator[Race]:
    for batch, heads, kv_heads, length, size, causal in SHAPES:
        functions = {
            OURS: partial(F.flash_attention, causal=causal),
            "FlashAttention-2": partial(torch_attention, backend=SDPBackend.FLASH_ATTENTION, causal=causal),
            "cuDNN": partial(torch_attention, backend=SDPBackend.CUDNN_ATTENTION, causal=causal),
        }
        inputs = [random(batch, length, count, size) for count in (heads, kv_heads, kv_heads)]
        flops = 4 * batch * heads * length**2 * size / (2 if causal else 1)
        name = f"attention {batch}, {heads}/{kv_heads}, {length}, {size}" + (", causal" if causal else "")
        yield from forward_and_backward(name, functions, inputs, (flops, 2.5 * flops), group="attention")
