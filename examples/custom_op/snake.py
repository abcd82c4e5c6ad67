"""Builds the snake activation as an op of your own, checks its gradient, and times it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import cpp_extension

import fastops

torch.library.define("my_ops::snake", "(Tensor x, float frequency) -> Tensor")
torch.library.define("my_ops::snake_backward", "(Tensor grad, Tensor x, float frequency) -> Tensor")
snake = torch.ops.my_ops.snake.default

# The results' shapes and strides, for torch.compile.
torch.library.register_fake("my_ops::snake", lambda x, frequency: x.new_empty(x.shape))
torch.library.register_fake("my_ops::snake_backward", lambda grad, x, frequency: x.new_empty(x.shape))


def save(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    x, ctx.frequency = inputs
    ctx.save_for_backward(x)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    if torch.is_grad_enabled():
        raise RuntimeError("snake has no second derivative")
    return torch.ops.my_ops.snake_backward(grad, *ctx.saved_tensors, ctx.frequency), None


torch.library.register_autograd("my_ops::snake", backward, setup_context=save)


def build() -> None:
    """Compiles the sources if they have changed, and loads the kernels."""
    cpp_extension.load(
        "my_ops",
        [str(Path(__file__).with_name(name)) for name in ("snake.cu", "binding.cpp")],
        extra_include_paths=[fastops.include_dir()],
        extra_cflags=["-std=c++20", "-O2", "-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000"],
        extra_cuda_cflags=["-std=c++20", "-O3"],
        is_python_module=False,
    )


def reference(x: Tensor, frequency: float) -> Tensor:
    return x + torch.sin(frequency * x) ** 2 / frequency


def check(device: str) -> None:
    x = torch.randn(3, 7, dtype=torch.float64, device=device, requires_grad=True)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        columns = x.detach().to(dtype).T  # strided, and no whole number of vectors
        torch.testing.assert_close(snake(columns, 1.5), reference(columns.double(), 1.5).to(dtype))
    torch.autograd.gradcheck(snake, (x, 1.5))
    torch.library.opcheck(snake, (x, 1.5))


def milliseconds(op: Callable[[Tensor, float], Tensor], x: Tensor, repeats: int = 20) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    op(x, 1.5)
    start.record()
    for _ in range(repeats):
        op(x, 1.5)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / repeats


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("snake: no GPU was found")
    build()
    check("cuda")
    print("values, gradcheck and opcheck pass")
    x = torch.randn(1 << 26, device="cuda")  # far more than L2 holds
    for name, op in {"snake": snake, "eager": reference}.items():
        time = milliseconds(op, x)
        print(f"{name}: {time:.3f} ms, {2 * x.nbytes / time / 1e9:.2f} TB/s")


if __name__ == "__main__":
    main()
