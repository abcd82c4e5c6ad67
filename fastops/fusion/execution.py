"""Runs a program: as generated kernels on CUDA, and in plain PyTorch elsewhere."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastops.fusion.plan import Layout, Plan, plan
from fastops.fusion.primitives import PRIMITIVES
from fastops.fusion.program import Program
from fastops.ops.core.checks import broadcast_shape
from fastops.ops.core.layout import empty_like
from fastops.ops.core.torch_internals import is_non_overlapping_and_dense

Numbers = dict[str, Sequence[float]]  # under "integer" and "real"
Launcher = Callable[[str, int, bytes], None]


def common_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    shape = tuple(tensors[0].shape)
    for tensor in tensors[1:]:
        if tensor.dim() != len(shape) or tensor.shape != shape:
            shape = tuple(broadcast_shape("fuse", "the shape of an argument", tensor.shape, shape))
    return shape


def output_shapes(program: Program, shape: tuple[int, ...], sum_shapes: Sequence[int]) -> list[tuple[int, ...]]:
    rank = len(shape)
    return [tuple(sum_shapes[index * rank : (index + 1) * rank]) or shape for index in range(len(program.outputs))]


def allocate(program: Program, tensors: Sequence[Tensor], sum_shapes: Sequence[int]) -> list[Tensor]:
    """Outputs of the common shape lie as the first dense input of that shape does. Sums are contiguous."""
    shape = common_shape(tensors)
    rank = len(shape)
    whole = (x for x in tensors if x.dim() == rank and x.shape == shape)
    model = next((x for x in whole if x.is_contiguous() or is_non_overlapping_and_dense(x)), None)
    outputs = []
    for own, (_, dtype) in zip(output_shapes(program, shape, sum_shapes), program.outputs, strict=True):
        if model is not None and own == shape:
            outputs.append(empty_like(model, dtype))
        else:
            outputs.append(tensors[0].new_empty(own, dtype=dtype))
    return outputs


def _layouts(tensors: Sequence[Tensor]) -> tuple[Layout, ...]:
    return tuple([Layout(x.dtype, x.shape, x.stride()) for x in tensors])


def plan_for(program: Program, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Plan:
    return plan(program, common_shape(tensors), _layouts(tensors), _layouts(outputs))


def run_kernels(
    program: Program, tensors: Sequence[Tensor], numbers: Numbers, outputs: Sequence[Tensor], launcher: Launcher
) -> None:
    launches, workspaces = plan_for(program, tensors, outputs)
    buffers = [*tensors, *outputs, *[outputs[0].new_empty(size, dtype=dtype) for size, dtype in workspaces]]
    for launch in launches:
        addresses = [buffers[index].data_ptr() for index in launch.buffers]
        head = launch.head.pack(*addresses, *[numbers[kind][slot] for kind, slot in launch.numbers])
        launcher(launch.source, launch.blocks, head + launch.tail)


def run_plain(program: Program, tensors: Sequence[Tensor], numbers: Numbers, outputs: Sequence[Tensor]) -> None:
    results = evaluate(program, tensors, numbers, [output.shape for output in outputs])
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def evaluate(
    program: Program, tensors: Sequence[Tensor], numbers: Numbers, shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """By operations that autograd and torch.func can follow."""
    device, shape = tensors[0].device, common_shape(tensors)
    last_use = {operand: index for index, node in program.steps for operand in node.operands}
    last_use |= {node: len(program.nodes) for node, _ in program.outputs}
    values: dict[int, Tensor] = {}
    for index, node in program.steps:
        if node.op == "tensor":
            values[index] = tensors[program.slots.index(int(node.value))]
        elif node.op in PRIMITIVES:
            with torch.autocast(device.type, enabled=False):
                values[index] = PRIMITIVES[node.op].plain(*map(values.get, node.operands)).to(node.dtype)
            values = {held: value for held, value in values.items() if last_use[held] > index}
        else:
            number = node.value if node.op == "constant" else numbers[node.op][int(node.value)]
            values[index] = torch.tensor(number, dtype=node.dtype, device=device)
    results = zip(program.outputs, shapes, strict=True)
    return [values[result].expand(shape).sum_to_size(own).to(dtype) for (result, dtype), own in results]
