"""Lays a program over sizes and strides: which kernels run, on how many threads, with what arguments.

An output that is smaller than the rest is a sum. A thread adds up its own vector, and the places on its walk along one
dimension. What is left goes to a buffer of partial sums, which further launches shrink in the same way. There are no
atomics, so results repeat bit for bit.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastops.fusion.graph import Graph, register_dtype
from fastops.fusion.program import Program
from fastops.fusion.source import THREADS, Form, Store, kernel_source, numbers_of

_USUAL_RANK = 6  # Kernels have room for this many dimensions, so that few layouts need one of their own.
_THREADS_TO_FILL_A_GPU = 1 << 17
_SHORTEST_WALK, _LONGEST_WALK = 8, 64
_PLAIN_WALK = 8  # with nothing to sum


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Launch(NamedTuple):
    source: str
    blocks: int
    buffers: tuple[int, ...]  # its operands, counted among the inputs, then the outputs, then the workspaces
    head: struct.Struct  # packs the start of `Arguments`: the addresses, then the numbers that it reads
    numbers: tuple[tuple[str, int], ...]
    tail: bytes


class Plan(NamedTuple):
    launches: list[Launch]
    workspaces: list[tuple[int, torch.dtype]]


class _Operand(NamedTuple):
    buffer: int
    dtype: torch.dtype
    strides: Sequence[int]  # innermost first; 0 where it is broadcast or summed


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _spread(buffer: int, layout: Layout, rank: int) -> _Operand:
    strides = [0 if size == 1 else stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return _Operand(buffer, layout.dtype, strides[::-1] + [0] * (rank - len(strides)))


def _coalesce(sizes: Sequence[int], operands: list[_Operand], lead: _Operand) -> tuple[list[int], list[_Operand]]:
    """Orders the dimensions as they lie in `lead`, and merges those that every operand walks with one stride."""
    order = sorted((dim for dim, size in enumerate(sizes) if size > 1), key=lambda dim: lead.strides[dim] or math.inf)
    merged: list[int] = []
    firsts: list[int] = []
    for dim in order:
        if firsts and all(each.strides[dim] == each.strides[firsts[-1]] * merged[-1] for each in operands):
            merged[-1] *= sizes[dim]
        else:
            merged.append(sizes[dim])
            firsts.append(dim)
    return merged or [1], [each._replace(strides=[each.strides[dim] for dim in firsts] or [1]) for each in operands]


class _Grid:
    """How threads cover the sizes. A place is a vector in dimension 0, and an element in the others."""

    def __init__(self, sizes: list[int], width: int, outputs: list[_Operand], is_first: bool) -> None:
        self.width = width
        self.places = [_ceil_div(sizes[0], width), *sizes[1:]]
        spare = math.prod(self.places) // _THREADS_TO_FILL_A_GPU if is_first else _LONGEST_WALK
        steps = min(max(spare, _SHORTEST_WALK), _LONGEST_WALK)

        def saving(dim: int) -> float:
            sums = sum(output.strides[dim] == 0 for output in outputs)
            return sums * (1 - 1 / min(steps, self.places[dim] + 1))

        self.walk = max(range(len(sizes)), key=saving)
        self.threads = list(self.places)
        if not saving(self.walk):
            # Finding its place in several dimensions takes a thread as long as a dozen operations on each element.
            self.walk = max(range(len(sizes)), key=lambda dim: min(self.places[dim], _PLAIN_WALK) + dim / len(sizes))
            steps = _PLAIN_WALK if len(sizes) > 1 and spare >= 2 * _PLAIN_WALK and is_first else 1
        self.threads[self.walk] = _ceil_div(self.places[self.walk], steps)

    def place_strides(self, operand: _Operand, sums_lanes: bool = False) -> list[int]:
        strides = [stride * operand.dtype.itemsize for stride in operand.strides]
        return [strides[0] * (1 if sums_lanes else self.width), *strides[1:]]


class _Planner:
    def __init__(self, buffers: int) -> None:
        self.plan = Plan([], [])
        self._first_workspace = buffers

    def add(
        self, program: Program | None, sizes: Sequence[int], inputs: list[_Operand], outputs: list[_Operand]
    ) -> None:
        """One launch, then those that finish its sums."""
        lead = max([*outputs, *inputs], key=lambda each: sum(stride != 0 for stride in each.strides))
        sizes, operands = _coalesce(sizes, [*inputs, *outputs], lead)
        inputs, outputs = operands[: len(inputs)], operands[len(inputs) :]
        width = 8 if any(each.dtype.itemsize == 2 for each in (inputs or outputs)) else 4
        grid = _Grid(sizes, width, outputs, is_first=program is not None)

        stores, written, unfinished = [], [], []
        for output in outputs:
            sums_walk, sums_lanes = output.strides[grid.walk] == 0, output.strides[0] == 0
            left = [grid.places[0] if sums_lanes else sizes[0], *sizes[1:]]
            if sums_walk:
                left[grid.walk] = grid.threads[grid.walk]
            target = output
            if any(size > 1 and stride == 0 for size, stride in zip(left, output.strides, strict=True)):
                target = self._workspace(left, register_dtype(output.dtype))
                unfinished.append((left, [target], [output]))
            stores.append(Store(target.dtype, sums_walk, sums_lanes))
            written.append(target)

        # In dimension 0, a walk also changes how many lanes a vector has.
        is_walked = grid.walk > 0 and grid.threads[grid.walk] < grid.places[grid.walk]
        moves = tuple(not is_walked or each.strides[grid.walk] != 0 for each in inputs)
        form = Form(width, max(len(sizes), _USUAL_RANK), moves, tuple(stores))
        self.plan.launches.append(_launch(program, form, grid, sizes[0], [*inputs, *written]))
        for rest in unfinished:
            self.add(None, *rest)

    def _workspace(self, sizes: list[int], dtype: torch.dtype) -> _Operand:
        self.plan.workspaces.append((math.prod(sizes), dtype))
        strides = [math.prod(sizes[:dim]) for dim in range(len(sizes))]
        return _Operand(self._first_workspace + len(self.plan.workspaces) - 1, dtype, strides)


def _launch(program: Program | None, form: Form, grid: _Grid, row_length: int, operands: list[_Operand]) -> Launch:
    """Fills `Arguments` of elementwise.cuh."""
    stores = [Store(each.dtype) for each in operands[: form.inputs]] + list(form.stores)
    strides = [grid.place_strides(each, store.sums_lanes) for each, store in zip(operands, stores, strict=True)]
    threads, step = math.prod(grid.threads), grid.threads[grid.walk]
    fields = [threads, len(grid.threads), row_length, *(each.strides[0] * each.dtype.itemsize for each in operands)]
    fields += [grid.walk, grid.places[grid.walk], step, step * grid.width if grid.walk == 0 else 0]
    fields += [0 if store.sums_walk else step * each[grid.walk] for each, store in zip(strides, stores, strict=True)]
    for dim, count in enumerate(grid.threads):
        fields += [count, *(each[dim] for each in strides)]
    fields += [0] * (form.rank - len(grid.threads)) * (1 + len(operands))

    numbers = tuple((node.op, int(node.value)) for node in numbers_of(program))
    head = "Q" * len(operands) + ("".join("q" if kind == "integer" else "d" for kind, _ in numbers) or "8x")
    buffers, tail = tuple(each.buffer for each in operands), struct.pack(f"{len(fields)}q", *fields)
    return Launch(
        kernel_source(program, form), _ceil_div(threads, THREADS), buffers, struct.Struct(head), numbers, tail
    )


def _zeros(dtype: torch.dtype) -> Program:
    return Program.of([(Graph().constant(0, register_dtype(dtype)), dtype)], ())


@functools.lru_cache(maxsize=4096)
def plan(program: Program, shape: tuple[int, ...], inputs: tuple[Layout, ...], outputs: tuple[Layout, ...]) -> Plan:
    """`shape` is what the inputs broadcast to."""
    read = []
    for node in program.leaves("tensor"):
        position = program.slots.index(int(node.value))
        if inputs[position].dtype != node.dtype:
            raise TypeError(f"fastops.fuse: a tensor is {inputs[position].dtype}, but was traced as {node.dtype}")
        read.append(_spread(position, inputs[position], len(shape)))
    written = [_spread(len(inputs) + index, layout, len(shape)) for index, layout in enumerate(outputs)]
    planner = _Planner(len(inputs) + len(outputs))
    if 0 not in shape:
        planner.add(program, shape[::-1], read, written)
    else:
        for output, layout in zip(written, outputs, strict=True):
            if 0 not in layout.shape:  # a sum of nothing
                planner.add(_zeros(output.dtype), layout.shape[::-1], [], [output])
    return planner.plan
