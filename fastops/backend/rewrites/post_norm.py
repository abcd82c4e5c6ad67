"""`norm(x + dropout(branch(x)))` as one node of autograd. Without Inductor, the host's time often limits a step."""

from typing import Any

import torch
from torch import Tensor

from fastops.backend.graph import Graph
from fastops.backend.matching.epilogues import as_rows
from fastops.backend.rewrites import branches
from fastops.backend.rewrites.norm import norm
from fastops.backend.values import can_hold, dtype, is_float, value
from fastops.nn.block_call import branch_dropout
from fastops.ops.blocks.post_norm_branch import Options, post_norm_attention, post_norm_mlp
from fastops.ops.core.layer import Parameters
from fastops.ops.layers import mlp as mlp_layer
from fastops.ops.layers import norm as norm_layer

OPS, KERNELS = (norm,), ("elementwise",)


def post_norm(x: Tensor, branch: Any, to: torch.dtype, last: Any) -> Any:
    """The norm's result and its input."""
    (layers, settings, rate), (is_centered, weight, bias, eps, result) = branch, last
    own: Any
    if isinstance(settings, str):
        node, weights, own = post_norm_mlp, branches.mlp_weights(layers), mlp_layer.Options(settings, to)
    else:
        node, weights = post_norm_attention, branches.attention_weights(layers)
        own = branches.attention_options(x, to, settings)
    options = Options(to, own, branch_dropout(rate, x), norm_layer.Options(is_centered, eps, "torch", result))
    return node(as_rows(x), None, (Parameters(weight, bias), *weights), options)[:2]


def _trains_bias(attention: branches.Branch) -> bool:
    return any(is_float(mask) and value(mask).requires_grad for mask in attention.settings[-1])


def rewrite(graph: Graph, node: Any) -> Any:
    first, second, is_centered, rank, *rest = node.args
    if graph.inductor or second is None or rank != 1:
        return None
    for x, update in ((first, second), (second, first)):
        attention = branches.attention_branch(graph, update)
        branch = attention or branches.mlp_branch(graph, update)
        if not branch or len(update.users) > 1 or (attention and _trains_bias(attention)):
            continue
        is_of_x = x in (branch.input, (graph.match(branch.input, "cast") or [None])[0])
        if is_of_x and dtype(branch.input) == dtype(update) and can_hold(dtype(x), dtype(update)):
            results = graph.items(graph.call(post_norm, x, branch[1:], dtype(update), (is_centered, *rest)))
            return {old: results[place] for place, old in branches.results_of(node).items()}
    return None
