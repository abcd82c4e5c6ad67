import itertools
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional as T
from torch.utils.flop_counter import FlopCounterMode

import fastops
from benchmarks.harness import work_of
from fastops import functional as F
from fastops.models import GPT, GPTConfig
from fastops.monitor.recording import recorded_work
from fastops.ops.attention.cost import forward_flops
from fastops.ops.attention.options import Options
from fastops.ops.attention.plain import Attention
from fastops.ops.core.registry import Operator
from tests.cases import CASES


def counted(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (F.linear, T.linear, [(2, 5, 16), (24, 16), (24,)]),
        (F.matmul, torch.matmul, [(3, 2, 5, 7), (2, 7, 4)]),
        (
            lambda x, w: F.conv2d(x, w, None, 2, 1),
            lambda x, w: T.conv2d(x, w, None, 2, 1),
            [(2, 3, 9, 8), (4, 3, 3, 2)],
        ),
        (
            F.gated_mlp,
            lambda x, gate, up, down: (T.silu(x @ gate.T) * (x @ up.T)) @ down.T,
            [(5, 8), (24, 8), (24, 8), (8, 24)],
        ),
    ],
)
def test_flops_are_those_that_torch_counts_for_itself(device, ours, theirs, shapes):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    mine, reference = (counted(lambda op=op: op(*inputs).sum().backward()) for op in (ours, theirs))
    assert mine == reference > 0
    with torch.no_grad():
        assert counted(lambda: ours(*inputs)) == reference / 3


def test_a_gpt_costs_six_flops_a_weight_and_token(device):
    model = GPT(GPTConfig(64, 16, layers=2, width=32, heads=2)).to(device)
    tokens = torch.randint(64, (3, 16), device=device)
    products = 6 * 3 * 16 * (2 * 12 * 32**2 + 64 * 32)
    attention = 2 * 3 * (16 * 17 // 2) * 32 * 14
    assert counted(lambda: model(tokens, tokens).backward()) == products + attention


def test_attention_counts_the_pairs_that_it_sees():
    for queries, keys, before, after, from_top in itertools.product((1, 3, 6), (2, 6), (-1, 0, 2), (-1, 0, 9), (0, 1)):
        q, k = torch.zeros(1, queries, 1, 1), torch.zeros(1, keys, 1, 1)
        options = Options(before=before, after=after, from_top=from_top)
        assert forward_flops(q, k, k, *options) == 4 * Attention(q, k, k, options).lse.exp().sum().round()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_profiler_and_the_flop_counter_agree_on_every_op(case):
    for sample in (case.small, *case.empty[:1]):
        tensors, call = sample.make(torch.float32, "cpu")

        def run(tensors=tensors, call=call):
            results = call(case.op, *tensors)
            result = results[0] if isinstance(results, tuple) else results
            if result.requires_grad:
                result.sum().backward()

        assert work_of(run, "flops") == counted(run)


def test_counting_puts_no_guard_on_a_symbolic_size():
    real = torch.zeros(3, 5, 6, 8)
    with FakeTensorMode(shape_env=(sizes := ShapeEnv())) as mode:
        qkv = mode.from_tensor(real, static_shapes=False)
        arguments = (qkv, 2, 8, *Options(after=0))
        torch.ops.fastops.packed_flash_attention_forward(*arguments)
        guards = len(sizes.guards)
        assert (
            counted(lambda: torch.ops.fastops.packed_flash_attention_forward(*arguments))
            == 4 * 3 * 2 * (5 * 6 // 2) * 8
        )
    assert isinstance(qkv.shape[1], torch.SymInt) and len(sizes.guards) == guards


def test_bytes_count_what_must_move():
    x, table, ids = torch.randn(8, 32), torch.randn(1000, 32), torch.arange(8)
    assert work_of(lambda: F.relu(x), "bytes") == work_of(lambda: F.relu(x, inplace=True), "bytes") == 2 * x.nbytes
    assert work_of(lambda: F.add(x, x[0].expand(8, 32)), "bytes") == 2 * x.nbytes + x[0].nbytes
    assert work_of(lambda: F.embedding(ids, table), "bytes") == ids.nbytes + 2 * x.nbytes
    table.requires_grad_().grad = torch.randn_like(table)
    assert work_of(fastops.optim.AdamW([table]).step, "bytes") == pytest.approx(28 * table.numel(), abs=8)


def test_recording_ends_with_its_block():
    dispatch = Operator.run
    with pytest.raises(KeyError), recorded_work():
        raise KeyError
    assert Operator.run is dispatch


def test_importing_is_light_and_tells_the_flop_counter():
    program = """
import sys, torch
before = set(sys.modules)
import fastops, fastops.cli
assert not (set(sys.modules) - before) & {"bokeh", "tornado", "pynvml", "tqdm", "torch._dynamo"}
from torch.utils.flop_counter import flop_registry
assert torch.ops.fastops.linear_forward in flop_registry
"""
    subprocess.run([sys.executable, "-c", program], check=True)
