"""A pre-norm transformer block as one node of autograd. Without Inductor, the host's time often limits a step."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.matching.epilogues import as_rows
from fastops.backend.rewrites import branches
from fastops.backend.rewrites.mlp import mlp
from fastops.backend.rewrites.norm import norm
from fastops.backend.values import dtype
from fastops.nn.block_call import branch_dropout
from fastops.ops.blocks.transformer_block import Options, Weights, transformer_block
from fastops.ops.core.layer import Parameters
from fastops.ops.layers import attention as attention_layer
from fastops.ops.layers import mlp as mlp_layer
from fastops.ops.layers import norm as norm_layer

OPS, KERNELS = (mlp,), ()


def pre_norm(x: Tensor, update: Any, norms: Any, attention: Any, fed: Any, to: torch.dtype) -> Any:
    """The stream, the MLP's result and, with an update, `x + update`."""
    first, second = [norm_layer.Options(is_centered, eps, "torch", to) for is_centered, _, _, eps in norms]
    rope, (kv_heads, size, scores) = branches.attention_options(x, to, attention[1])
    options = Options(
        first,
        rope,
        attention_layer.Options(kv_heads, size, scores._replace(bias=None)),
        branch_dropout(attention[2], x),
        second,
        mlp_layer.Options(fed[1], to),
        branch_dropout(fed[2], x),
    )
    layers = [*branches.attention_weights(attention[0]), *branches.mlp_weights(fed[0])]
    weights = Weights._make([*[Parameters(*each[1:3]) for each in norms], Parameters(scores.bias), *layers])
    return transformer_block(as_rows(x), None if update is None else as_rows(update), weights, options)


def _norm_before(graph: Graph, x: Any, to: torch.dtype) -> Any:
    """The norm over rows whose result this is, if only one layer reads that."""
    call, place = graph.match(x, "item") or (x, 0)
    args = graph.match(call, norm)
    return call if args and place == 0 and len(x.users) == 1 and args[3] == 1 and dtype(x) == to else None


def rewrite(graph: Graph, node: Node) -> Any:
    end, to = graph.user(node, "dropout") or node, dtype(node)
    fed = None if graph.inductor else branches.mlp_branch(graph, end)
    if not fed or not (second := _norm_before(graph, fed.input, to)) or second.args[1] is None:
        return None
    for stream, update in (second.args[:2], second.args[1::-1]):
        attention = len(update.users) == 1 and dtype(update) == to and branches.attention_branch(graph, update)
        if not attention or not (first := _norm_before(graph, attention.input, to)):
            continue
        has_update = first.args[1] is not None
        if stream is not (branches.results_of(first).get(1) if has_update else first.args[0]):
            continue
        norms = [(is_centered, *rest) for _, _, is_centered, _, *rest, _ in (first.args, second.args)]
        results = graph.items(graph.call(pre_norm, *first.args[:2], norms, attention[1:], fed[1:], to))
        olds = (branches.results_of(second).get(1), end, stream)
        return {old: new for old, new in zip(olds, results, strict=False) if old}
    return None
