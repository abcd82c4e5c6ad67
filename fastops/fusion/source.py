"""Writes a program as CUDA C. Every word comes from our tables, and every name is numbered."""

import functools
import itertools
import math
import struct
from typing import NamedTuple

import numpy
import torch

from fastops.fusion.graph import C_TYPES, Node, register_dtype
from fastops.fusion.primitives import PRIMITIVES
from fastops.fusion.program import Program

KERNEL_NAME = "fastops_fused"
THREADS = 256


class Store(NamedTuple):
    """How a thread writes an output."""

    dtype: torch.dtype
    sums_walk: bool = False
    sums_lanes: bool = False


class Form(NamedTuple):
    """All that a kernel's code depends on, besides its program."""

    width: int
    rank: int
    moves: tuple[bool, ...]  # for each input: whether it changes along the walk
    stores: tuple[Store, ...]

    @property
    def inputs(self) -> int:
        return len(self.moves)


def numbers_of(program: Program | None) -> list[Node]:
    """In the order of `Arguments::numbers`."""
    return [*program.leaves("integer"), *program.leaves("real")] if program else []


def _literal(node: Node) -> str:
    value = node.value
    if node.dtype == torch.bool:
        return "true" if value else "false"
    if not node.dtype.is_floating_point:
        text = "-9223372036854775807 - 1" if value == -(2**63) else str(int(value))
        return f"{C_TYPES[node.dtype]}({text})"
    if not math.isfinite(value):
        bits = struct.unpack("I", struct.pack("f", value))[0]
        return f"{C_TYPES[node.dtype]}(bit_cast<float>({bits:#x}u) /* {float(value)} */)"
    text = repr(float(value)) if node.dtype == torch.float64 else str(numpy.float32(value)) + "f"
    return f"({text})" if text.startswith("-") else text


def _statements(program: Program) -> tuple[list[str], list[str]]:
    """The lines that compute one lane, and the names of its outputs."""
    tensors, numbers = program.leaves("tensor"), numbers_of(program)
    names: dict[int, str] = {}
    lines: list[str] = []
    for index, node in program.steps:
        if node.op == "constant":
            names[index] = _literal(node)
            continue
        if node.op in ("curve", "detach"):
            names[index] = names[node.operands[0]]
            continue
        if node.op == "tensor":
            code = f"in{tensors.index(node)}[lane]"
        elif node.op in ("integer", "real"):
            code = f"args.numbers[{numbers.index(node)}].{node.op}"
        elif node.op == "cast":
            code = f"{C_TYPES[node.dtype]}({names[node.operands[0]]})"
        else:
            code = PRIMITIVES[node.op].code.format(*(names[operand] for operand in node.operands))
        names[index] = f"v{len(lines)}"
        lines.append(f"const {C_TYPES[node.dtype]} {names[index]} = {code};")
    return lines, [names[node] for node, _ in program.outputs]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" if line else line for line in lines]


def _declare(index: int, store: Store) -> str:
    return f"{C_TYPES[register_dtype(store.dtype)]} out{index}[kWidth] = {{}};"


def _write(index: int, store: Store, form: Form) -> str:
    method = "store_sum" if store.sums_lanes else "store"
    return f"at.{method}<{C_TYPES[store.dtype]}>({form.inputs + index}, out{index});"


def _program_body(program: Program, form: Form) -> list[str]:
    lane, results = _statements(program)
    for index, (store, result) in enumerate(zip(form.stores, results, strict=True)):
        is_sum = store.sums_walk or store.sums_lanes
        lane.append(f"if (at.has(lane)) out{index}[lane] += {result};" if is_sum else f"out{index}[lane] = {result};")
    walked = [(index, store) for index, store in enumerate(form.stores) if store.sums_walk]
    others = [(index, store) for index, store in enumerate(form.stores) if not store.sums_walk]
    loads = [f"const auto in{i} = at.load<{C_TYPES[x.dtype]}>({i});" for i, x in enumerate(program.leaves("tensor"))]
    step = [
        *itertools.compress(loads, form.moves),
        *(_declare(*output) for output in others),
        "#pragma unroll",
        "for (int lane = 0; lane < kWidth; ++lane) {",
        *_indented(lane),
        "}",
        *(_write(*output, form) for output in others),
    ]
    loop = ["do {", *_indented(step), "} while (at.advance());"]
    fixed = [load for load, moves in zip(loads, form.moves, strict=True) if not moves]
    return [*fixed, *(_declare(*output) for output in walked), *loop, *(_write(*output, form) for output in walked)]


@functools.lru_cache(maxsize=1024)
def kernel_source(program: Program | None, form: Form) -> str:
    """Without a program, the kernel that adds up partial sums."""
    if program:
        body = _program_body(program, form)
    else:
        body = [_declare(0, form.stores[0]), "at.add_along_walk(0, out0);", _write(0, form.stores[0], form)]
    constants = {
        "kOperands": form.inputs + len(form.stores),
        "kNumbers": max(len(numbers_of(program)), 1),
        "kRank": form.rank,
        "kWidth": form.width,
        "kThreads": THREADS,
    }
    lines = [
        f"constexpr int {', '.join(f'{name} = {value}' for name, value in constants.items())};",
        "#include <elementwise.cuh>",
        "",
        'extern "C" __global__ void __launch_bounds__(kThreads)',
        f"{KERNEL_NAME}(const __grid_constant__ Arguments args) {{",
        *_indented(["Cursor at(args);", "if (!at.exists) return;", *body]),
        "}",
    ]
    return "\n".join(lines) + "\n"
