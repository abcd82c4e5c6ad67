"""The one op behind every fused function. Its gradient is the same op, on the differentiated program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastops.fusion import driver
from fastops.fusion.execution import Numbers, allocate, common_shape, evaluate, output_shapes, run_kernels, run_plain
from fastops.fusion.gradient import differentiate
from fastops.fusion.program import parse
from fastops.ops.core.registry import Operator
from fastops.ops.core.torch_internals import is_transformed


class _Generated(Operator):
    """Its kernels come from no library, so its body serves every device."""

    def _load_or_run_plain(self, *args: Any) -> Any:
        return self.body(*args)

    def plain(self, text: str, tensors: list[Tensor], integers: Any, reals: Any, sum_shapes: Any) -> list[Tensor]:
        program = parse(text)
        shapes = output_shapes(program, common_shape(tensors), sum_shapes)
        return evaluate(program, tensors, {"integer": integers, "real": reals}, shapes)


def fused(
    text: str, tensors: list[Tensor], integers: list[int], reals: list[float], sum_shapes: list[int]
) -> list[Tensor]:
    """`sum_shapes` is empty, or holds in turn the shape that each output is summed to, at the full rank."""
    program, device = parse(text), tensors[0].device
    if any([tensor.device != device for tensor in tensors]):
        raise ValueError("fastops.fuse: the tensors are on different devices")
    outputs = allocate(program, tensors, sum_shapes)
    numbers: Numbers = {"integer": integers, "real": reals}
    if device.type == "cuda":
        run_kernels(program, tensors, numbers, outputs, driver.gpu(device.index).launch)
    else:
        run_plain(program, tensors, numbers, outputs)
    return outputs


_SCHEMA = "(str program, Tensor[] tensors, SymInt[] integers, float[] reals, SymInt[] sum_shapes) -> Tensor[]"
_operator = _Generated("fused", fused, _SCHEMA, "fusion")
_operator.outputs(lambda text, tensors, integers, reals, sum_shapes: allocate(parse(text), tensors, sum_shapes))


def padded_shapes(shapes: Sequence[Sequence[int]], rank: int) -> list[int]:
    return [size for shape in shapes for size in (*[1] * (rank - len(shape)), *shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    text, tensors, ctx.integers, ctx.reals, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.program, ctx.shapes = parse(text), [tensor.shape for tensor in tensors]
    ctx.wanted = tuple([position for position, tensor in enumerate(tensors) if tensor.requires_grad])
    paths = [differentiate(ctx.program, ctx.wanted, (index,)) for index in range(len(output))]
    ctx.differentiable = [index for index, path in enumerate(paths) if path]
    ctx.mark_non_differentiable(*[each for each, path in zip(output, paths, strict=True) if not path])
    ctx.saved = sorted({position for path in paths if path for position in path.reads})
    ctx.save_for_backward(*[tensors[position] for position in ctx.saved])


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    results: list[Tensor | None] = [None] * len(ctx.shapes)
    incoming = {index: grad for index in ctx.differentiable if (grad := grads[index]) is not None}
    if backward := differentiate(ctx.program, ctx.wanted, tuple(incoming)):
        saved = dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
        tensors = [*[saved[position] for position in backward.reads], *incoming.values()]
        sum_shapes = padded_shapes([ctx.shapes[position] for position in backward.yields], tensors[-1].dim())
        call = _operator.plain if torch.is_grad_enabled() else _operator
        sums = call(backward.program.text, tensors, ctx.integers, ctx.reals, sum_shapes)
        for position, gradient in zip(backward.yields, sums, strict=True):
            shape = ctx.shapes[position]
            results[position] = gradient if gradient.dim() == len(shape) else gradient.view(shape)
    return results


def _backward_of_op(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    # Torch takes an empty list for a list of tensors, and wants one back.
    return None, _gradients(ctx, grads), None if ctx.integers else [], None if ctx.reals else [], []


torch.library.register_autograd(_operator.op, _backward_of_op, setup_context=_save)


class FastopsFused(torch.autograd.Function):
    """The same gradient for eager mode, at less host time. A Function sees only tensors that are not in a list."""

    @staticmethod
    def forward(ctx: Any, text: str, integers: list[int], reals: list[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs: tuple[Any, ...] = (text, list(tensors), integers, reals, [])
        outputs = _operator.run(*inputs)
        _save(ctx, inputs, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, grads)


_operator._node = FastopsFused.apply  # This tells `run` that there is a registered gradient to skip.


def run(text: str, tensors: list[Tensor], integers: list[int], reals: list[float]) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        return torch.ops.fastops.fused(text, tensors, integers, reals, [])
    if is_transformed():
        return _operator.plain(text, tensors, integers, reals, [])
    if torch.is_grad_enabled():
        return FastopsFused.apply(text, integers, reals, *tensors)
    return _operator.run(text, tensors, integers, reals, [])
