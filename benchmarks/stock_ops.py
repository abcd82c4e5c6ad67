"""The ops that models bring which the kernels were not first tuned for, each against its best peer."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as T

from benchmarks.harness import Race, compiled, forward_and_backward, random, token_ids
from benchmarks.report import OURS
from fastops import functional as F

GROUP = "stock ops"


def namesakes(op: str, **options: Any) -> dict[str, Callable[..., Tensor]]:
    return {OURS: partial(getattr(F, op), **options), "torch": partial(getattr(T, op), **options)}


def channels_last(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return random(shape[0], *shape[2:], shape[1], dtype=dtype, scale=scale).detach().movedim(-1, 1).requires_grad_()


def attention(note: str, *shape: int, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Iterator[Race]:
    """`shape` is batch, heads, length and head size. A mask that requires a gradient is an input."""
    batch, heads, length, size = shape
    inputs = [random(batch, length, heads, size, dtype=dtype).detach().transpose(1, 2).requires_grad_() for _ in "qkv"]
    if "attn_mask" in options and options["attn_mask"].requires_grad:
        inputs.append(options.pop("attn_mask"))
    name = f"attention {'x'.join(map(str, shape))}{note}"
    for race in forward_and_backward(name, namesakes("scaled_dot_product_attention", **options), inputs, group=GROUP):
        if options.get("dropout_p"):  # Two masks of rate 0.1 put the results about half their norm apart.
            race.tolerance = 0.6
        yield race


def convolution(name: str, op: str, shape: tuple[int, ...], filters: tuple[int, ...], **options: Any) -> Iterator[Race]:
    dtype = options.pop("dtype", torch.bfloat16)
    inputs = [
        channels_last(*shape, dtype=dtype),
        channels_last(*filters, dtype=dtype, scale=math.prod(filters[1:]) ** -0.5),
    ]
    return forward_and_backward(name, namesakes(op, **options), inputs, group=GROUP)


def group_norm(name: str, x: Tensor) -> Iterator[Race]:
    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return T.group_norm(x, 32, weight, bias)

    functions: dict[str, Callable[..., Tensor]] = {
        OURS: lambda x, weight, bias: F.group_norm(x, 32, weight, bias, out_dtype=x.dtype),
        "torch": stock,
        "compile": compiled(stock),
    }
    inputs = [x, random(x.shape[1]), random(x.shape[1])]
    return forward_and_backward(f"group norm, {name}", functions, inputs, unit="bytes", group=GROUP)


def embedding(name: str, ids: Tensor) -> Iterator[Race]:
    functions = {who: partial(op, ids) for who, op in namesakes("embedding").items()}
    table = random(50304, 768, dtype=torch.float32)
    races = forward_and_backward(f"embedding, {name}", dict(functions), [table], unit="bytes", group=GROUP)
    return (race for race in races if race.name.endswith("backward"))


def linear_in_tf32(rows: int, outputs: int, inputs: int) -> Iterator[Race]:
    operands = [random(count, inputs, dtype=torch.float32) for count in (rows, outputs)]
    torch.set_float32_matmul_precision("high")
    try:
        yield from forward_and_backward(f"TF32 {rows}x{outputs}x{inputs}", namesakes("linear"), operands, group="TF32")
    finally:
        torch.set_float32_matmul_precision("highest")


def races() -> Iterator[Race]:
    torch.backends.cudnn.benchmark = True
    for shape in [(128, 12, 197, 64), (4096, 3, 49, 32), (16, 16, 1024, 72), (4, 1, 4096, 512)]:
        yield from attention("", *shape)
    is_token = torch.arange(512, device="cuda") < torch.randint(256, 513, (32, 1, 1, 1), device="cuda")
    padding = is_token.expand(-1, 1, 512, -1).contiguous()
    yield from attention(", padding and dropout", 32, 12, 512, 64, attn_mask=padding, dropout_p=0.1)
    yield from attention(", shared bias", 32, 8, 512, 64, attn_mask=random(1, 8, 512, 512))
    yield from attention(", causal float32", 4, 12, 1024, 64, dtype=torch.float32, is_causal=True)

    yield from convolution("32 groups of 4", "conv2d", (128, 128, 56, 56), (128, 4, 3, 3), padding=1, groups=32)
    yield from convolution("depthwise 7x7", "conv2d", (128, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96)
    yield from convolution("16x16 patches", "conv2d", (128, 3, 224, 224), (768, 3, 16, 16), stride=16)
    yield from convolution(
        "float32 3x3", "conv2d", (128, 256, 14, 14), (256, 256, 3, 3), padding=1, dtype=torch.float32
    )
    yield from convolution(
        "transposed 4x4/2", "conv_transpose2d", (64, 256, 32, 32), (256, 128, 4, 4), stride=2, padding=1
    )
    yield from convolution("3x3x3", "conv3d", (4, 128, 16, 64, 64), (128, 128, 3, 3, 3), padding=1)

    yield from group_norm("contiguous", random(32, 256, 64, 64))
    yield from group_norm("channels-last", channels_last(32, 256, 64, 64))
    yield from embedding("one row", torch.zeros(16384, dtype=torch.int64, device="cuda"))
    yield from embedding("as skewed as text", token_ids(50304, 16384))
    for sizes in [(16384, 3072, 768), (16384, 768, 3072), (4096, 4096, 4096)]:
        yield from linear_in_tf32(*sizes)
