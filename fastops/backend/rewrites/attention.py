"""Attention, as SDPA or written out with a softmax. Repeated keys are undone, and masks become options."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fastops import functional as F
from fastops.backend.graph import Graph
from fastops.backend.matching import gains
from fastops.backend.matching.heads import beside, by_head, in_four_dims
from fastops.backend.matching.masks import Masking, can_blind, hiding_score, masking
from fastops.backend.matching.scores import Operand, Scores, read_scores
from fastops.backend.matching.views import past_reshapes
from fastops.backend.values import Leave, NoGain, can_hold, dtype, fixed, holds, is_float, same, shape, value

OPS, KERNELS = ("sdpa", "softmax"), ("attention",)

_BY_TOKEN = (0, 2, 1, 3)  # from [batch, heads, length, size], and back


def keywords(settings: Any) -> dict[str, Any]:
    before, after, key_mask, dense, scale, cap, dropout = settings
    masks = {"window": (before, after), "key_mask": key_mask, "attn_mask": dense}
    return {**masks, "scale": scale, "softcap": cap, "dropout_p": dropout}


def attention(q: Tensor, k: Tensor, v: Tensor, settings: Any) -> Tensor:
    return F.flash_attention(q, k, v, **keywords(settings))


def top_left_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
    """SDPA's causal rule aligns the first query with the first key, and that of flash_attention the last ones."""
    return F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale, True)


def _attend(graph: Graph, operands: list[Any], masks: Masking, scale: Any, cap: Any, dropout: float) -> Any:
    if any(each is not None and not each > 0 for each in (scale, cap)):
        raise Leave("its scale is not positive")
    scores = (*shape(operands[0])[:3], shape(operands[1])[2])
    is_unshared = masks.dense and same(shape(masks.dense), scores) and not holds(scores[0] * scores[1] == 1)
    if is_unshared and gains.is_cuda(masks.dense):
        raise NoGain("its mask or bias is as large as its scores")
    by_token = [graph.call("permute", x, _BY_TOKEN) for x in operands]
    return graph.call("permute", graph.call(attention, *by_token, (*masks, scale, cap, dropout)), _BY_TOKEN)


def _called(graph: Graph, node: Any) -> Any:
    *tensors, mask, dropout, is_causal, scale, _ = node.args
    if type(is_causal) is not bool or (is_causal and mask):
        raise Leave("it has both a mask and is_causal")
    leading, to = shape(node)[:-2], dtype(node)
    q, k, v = operands = by_head(graph, tensors, leading, to)
    scale, dropout = None if scale is None else fixed(scale), fixed(dropout)
    if is_causal and not holds(shape(q)[2] == shape(k)[2]):
        return graph.reshaped(graph.call(top_left_attention, q, k, v, dropout, scale), shape(node))
    if is_float(mask) and graph.state.autocasts(value(mask).device):
        mask = graph.cast(mask, to)
    masks = masking(graph, mask and in_four_dims(graph, mask, leading), (*shape(q)[:3], shape(k)[2]))
    y = _attend(graph, operands, masks._replace(after=0) if is_causal else masks, scale, None, dropout)
    return graph.reshaped(y, shape(node))


def _unscaled(graph: Graph, x: Any) -> tuple[Any, float]:
    scaled = graph.scaled(x)
    return scaled if scaled and scaled[1] > 0 and is_float(scaled[0]) else (x, 1.0)


def _one_mask(graph: Graph, scores: Scores, q: Any, keys: Any, leading: tuple[Any, ...]) -> tuple[Any, Any]:
    """All masks and biases as one; and the queries, which may have had to change."""

    def placed(operand: Operand) -> Any:
        x = in_four_dims(graph, beside(graph, operand.node, operand.scores, leading), leading)
        x = graph.cast(x, dtype(operand.scores)) if is_float(x) else x
        return x if operand.factor == 1 else graph.call("mul", x, operand.factor)

    keeps = [placed(mask) if keeps else graph.call("logical_not", placed(mask)) for mask, keeps in scores.masks]
    keep = functools.reduce(functools.partial(graph.call, "and"), keeps) if keeps else None
    biases = [placed(bias) for bias in scores.biases]
    bias = functools.reduce(functools.partial(graph.call, "add"), biases) if biases else None
    if keep and bias:
        to = functools.reduce(torch.promote_types, [dtype(mask.scores) for mask, _ in scores.masks], dtype(bias))
        bias = graph.call("where", keep, graph.cast(bias, to), scores.fill)
    if keep and scores.fill != -math.inf and (bias or can_blind(graph, keep, (*shape(q)[:3], keys))):
        # A query that sees no key weighs the filled ones alike, as a query of zeros does.
        seen = graph.call("gt", bias, hiding_score(dtype(bias))) if bias else keep
        is_blind = graph.call("logical_not", graph.call("any", seen, 3, True))
        return bias or graph.call("or", keep, is_blind), graph.call("masked_fill", q, is_blind, 0)
    return bias or keep, q


def _weights(graph: Graph, softmax: Node) -> tuple[Node, list[Node], Any]:
    """What becomes of the softmax by casts, reshapes and one dropout; those steps; and the dropout's rate."""
    weights, steps, dropout = past_reshapes(graph, softmax, 2), [], None
    while step := graph.user(weights, "cast", "contiguous") or (dropout is None and graph.user(weights, "dropout")):
        dropout = step.args[1] if graph.op(step) == "dropout" else dropout
        weights = past_reshapes(graph, step, 2)
        steps.append(step)
    return weights, steps, dropout or 0.0


def _written_out(graph: Graph, node: Any) -> Any:
    logits, dim, _ = node.args
    if len(shape(node)) < 2 or (scores := read_scores(graph, logits, node)) is None:
        return None
    weights, steps, dropout = _weights(graph, node)
    to, last = dtype(scores.product), graph.user(weights, "matmul")
    if not last or last.args[0] is not weights or last.args[1] is weights or len(shape(last.args[1])) < 2:
        if any(graph.op(user) == "matmul" for user in weights.users):
            raise Leave("its weights are used elsewhere too")
        return None
    if dim != len(shape(node)) - 1 or not same(shape(last)[:-2], shape(weights)[:-2]):
        raise NoGain("it is not over the keys of one product with values")

    (q, q_scale), (k, k_scale) = _unscaled(graph, scores.q), _unscaled(graph, scores.k)
    if to != dtype(last):  # Our kernel forms the scores of half-precision operands in float32 too.
        q, k = [graph.uncast(x, to) for x in (q, k)]
        if not can_hold(to, dtype(last)) or dtype(q) != dtype(last) or dtype(k) != dtype(last):
            raise Leave("its two products differ in precision")
    if not all(can_hold(dtype(each), dtype(last)) for each in (node, *scores.casts, *steps)):
        raise Leave("it rounds its scores to another dtype")
    for factor in scores.factors:
        q = graph.call("mul", q, factor)
    leading, rank = shape(node)[:-2], len(shape(k))
    k = graph.call("permute", k, (*range(rank - 2), rank - 1, rank - 2))
    tensors = [
        beside(graph, x, like, leading) for x, like in ((q, scores.product), (k, scores.product), (last.args[1], last))
    ]
    q, k, v = by_head(graph, tensors, leading, dtype(last))
    mask, q = _one_mask(graph, scores, q, shape(k)[2], leading)
    masks = masking(graph, mask, (*shape(q)[:3], shape(k)[2]))
    y = _attend(graph, [q, k, v], masks, scores.scale * q_scale * k_scale, scores.cap, fixed(dropout))
    return {last: graph.reshaped(y, shape(last))}


def rewrite(graph: Graph, node: Node) -> Any:
    return _called(graph, node) if graph.op(node) == "sdpa" else _written_out(graph, node)
