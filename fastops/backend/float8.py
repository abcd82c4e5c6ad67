"""Moves the linear layers that the rewrites have made to FP8, by the rules of `patch`."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from fastops import functional as F
from fastops import toolchain
from fastops.backend import regions
from fastops.backend.matching.epilogues import as_rows
from fastops.backend.outcome import Entry, Report
from fastops.backend.passes import place_of
from fastops.backend.rewrites import linear, loss, mlp, stacked
from fastops.backend.values import dtype, shape, value
from fastops.nn import float8
from fastops.ops.core.recipes import in_recipe
from fastops.ops.layers import stacked_linear
from fastops.ops.layers.mlp import Weights
from fastops.ops.matrix.mlp import mlp_of


def float8_linear(recipe: str, x: Tensor, weight: Tensor, bias: Any, activation: str | None, residual: Any) -> Tensor:
    return F.linear(as_rows(x), weight, bias, activation=activation, residual=residual, float8=recipe)


def float8_mlp(recipe: str, x: Tensor, layers: list[Any], activation: str, residual: Tensor | None) -> Tensor:
    weights = [None] * (3 - len(layers)) + [in_recipe(layer, recipe) for layer in layers]
    return mlp_of(as_rows(x), Weights._make(weights), activation, residual)


def float8_stacked(recipe: str, x: Tensor, layers: list[Any], rope: Any) -> Tensor:
    weights, options = tuple([in_recipe(layer, recipe) for layer in layers]), stacked.checked_rope(rope, x, x.dtype)
    return stacked_linear.stacked_linear(as_rows(x), None, weights, options)


_IN_FLOAT8: dict[Any, Any] = {linear.linear: float8_linear, mlp.mlp: float8_mlp, stacked.stacked: float8_stacked}


def _sizes(node: Any) -> tuple[Any, Any]:
    if node.target is linear.linear:
        return shape(node.args[1])
    sizes = [shape(layer[0]) for layer in node.args[1]]
    return sizes[0] if node.target is mlp.mlp else (sum([rows for rows, _ in sizes]), sizes[0][1])


def _why_not(node: Node, is_head: bool) -> str | None:
    place = place_of(node)
    if node.target is linear.linear and is_head and not float8.is_in_a_block(place):
        return float8.HEAD
    if node.target is linear.linear and place.rpartition(".")[2] in ("router", "gate"):
        return float8.ROUTER
    if dtype(node) == torch.float64:
        return "it is in float64"
    if not value(node).requires_grad:
        return "it is not being trained"
    return float8.TOO_SMALL if float8.is_too_small(*_sizes(node)) else None


def apply(module: fx.GraphModule, recipe: str, report: Report) -> None:
    for graph in regions.all_graphs(module):
        losses = [node for node in graph.graph.nodes if node.target in (loss.linear_loss, loss.logits_and_loss)]
        report.not_float8 += [Entry("loss", place_of(node), float8.HEAD) for node in losses]
        layers = [node for node in graph.graph.nodes if node.op == "call_function" and node.target in _IN_FLOAT8]
        for node in layers:
            # Logits that the model returns are a layer of their own, beside the fused loss.
            is_head = any([node.args[1] in each.args for each in losses]) if losses else node is layers[-1]
            entry = Entry(node.target.__name__, place_of(node), _why_not(node, is_head and graph is module) or "")
            (report.not_float8 if entry.reason else report.float8).append(entry)
            if not entry.reason:
                float8.check_card("backend", value(node).device)
                toolchain.expect("float8")
                node.target, node.args = _IN_FLOAT8[node.target], (recipe, *node.args)
        graph.recompile()
