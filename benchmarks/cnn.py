"""Fused batch norm, pooling and whole CNN steps, channels-last. Rates count the fewest bytes that an op must move."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import fastops
from benchmarks.cnn_twin import plain_twin
from benchmarks.harness import Deferred, Race, compiled, forward_and_backward, random
from benchmarks.report import OURS
from benchmarks.steps import in_each_mode
from benchmarks.timing import Runner
from fastops.models import CifarResNet, resnet18, resnet50

# The first and the last shape of ResNet-50's block outputs, and one between.
NORM_SHAPES = ((256, 256, 56, 56), (256, 1024, 14, 14), (256, 2048, 7, 7))
# The model, the batch size and the side of an image.
WORKLOADS = {
    "ResNet-50": (resnet50, 256, 224),
    "ResNet-18": (resnet18, 256, 224),
    "CIFAR ResNet": (CifarResNet, 512, 32),
}


def images(*shape: int) -> Tensor:
    return random(*shape).detach().contiguous(memory_format=torch.channels_last).requires_grad_()


def against_torch(
    name: str,
    function_of: Callable[[ModuleType], Callable[..., Tensor]],
    inputs: list[Tensor],
    passes: tuple[float, float],
) -> Iterator[Race]:
    plain = torch.nn.functional
    functions = {
        OURS: function_of(fastops.functional),
        "compile": compiled(function_of(plain)),
        "eager": function_of(plain),
    }
    work = (passes[0] * inputs[0].nbytes, passes[1] * inputs[0].nbytes)
    label = f"{name} {'x'.join(map(str, inputs[0].shape))}"
    for race in forward_and_backward(label, functions, inputs, work, unit="bytes"):
        if "add" in name:  # Eager rounds before the sum. That moves ReLU's kink, and so the gradients by 3%.
            race.tolerances["eager"] = 6e-2
        yield race


def norm_and_relu(ops: ModuleType, channels: int) -> Callable[..., Tensor]:
    running = torch.zeros(channels, device="cuda"), torch.ones(channels, device="cuda")

    def fused(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.batch_norm(x, *running, weight, bias, True, residual=residual, activation="relu")

    def plain(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        y = ops.batch_norm(x, *running, weight, bias, True)
        return (y if residual is None else y.add_(residual)).relu_()

    return fused if ops is fastops.functional else plain


def training_step(
    model: torch.nn.Module, optim: ModuleType, functional: ModuleType, x: Tensor, labels: Tensor, captured: bool = False
) -> Runner:
    optimizer = optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4, fused=True)

    def step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return fastops.capture(step, state=[model, optimizer]) if captured else step


def step_race(name: str, make: Callable[[], torch.nn.Module], batch: int, side: int, captured: bool) -> Race:
    model = make().cuda()
    data = images(batch, 3, side, side).detach(), torch.randint(10, (batch,), device="cuda")
    runners = {
        OURS: training_step(model, fastops.optim, fastops.functional, *data, captured),
        "eager": training_step(plain_twin(model), torch.optim, torch.nn.functional, *data, captured),
        "compile": training_step(compiled(plain_twin(model)), torch.optim, torch.nn.functional, *data, captured),
    }
    return Race(name, runners, whole_step=True, updates=1)


def races() -> Iterator[Race | Deferred]:
    torch.backends.cudnn.benchmark = True
    for shape in NORM_SHAPES:
        function_of = partial(norm_and_relu, channels=shape[1])
        inputs = [images(*shape), *(random(shape[1], dtype=torch.float32) for _ in range(2))]
        yield from against_torch("BatchNorm + ReLU", function_of, inputs, (3, 5))
        yield from against_torch("BatchNorm + add + ReLU", function_of, [*inputs, images(*shape)], (4, 6))
    yield from against_torch(
        "max pool 3x3/2", lambda ops: lambda x: ops.max_pool2d(x, 3, 2, 1), [images(256, 64, 112, 112)], (1.375, 1.375)
    )

    for name, (make, batch, side) in WORKLOADS.items():
        label = f"{name} step, {batch}x3x{side}x{side}"
        yield from in_each_mode(label, partial(step_race, make=make, batch=batch, side=side))
