"""`norm(x + dropout(branch(x)))`: a whole half of BERT's layer, with attention or an MLP for its branch.

The second output is the sum. Under autocast a third is the branch's copy of `x`, which gives that copy the history that
a second derivative needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor
from fastops.ops.core.layer import Function, Node, NoParameters, Parameters, Wanted
from fastops.ops.elementwise.fork import add_gradients
from fastops.ops.layers import attention, dropout, linear, linear_rope, mlp, norm
from fastops.ops.layers.weight import any_trained, prepare_all


class Options(NamedTuple):
    dtype: torch.dtype  # of the products
    branch: Any  # `mlp.Options`, or a `Rope` and `attention.Options`
    dropout: dropout.Dropout
    norm: norm.Options


class Saved(NamedTuple):
    input: Tensor  # the copy
    branch: Any
    dropout: dropout.Dropout | None
    norm: norm.Saved


def _around(name: str, branch_forward: Function, branch_backward: Function) -> Node:
    """The weights are the norm's, and then those of the branch's linear layers."""

    def run_branch(copy: Tensor, weights: Any, options: Options, wanted: Wanted | None) -> tuple[Tensor, Any, Any]:
        layers, flow = prepare_all(weights[1:], options.dtype), wanted and Wanted(wanted.input and options.dtype)
        update, saved = branch_forward(copy, None, layers, options.branch, flow)
        needs_update = wanted and (wanted.input or any_trained(layers))
        return update, saved, wanted and Wanted(wanted.input, options.dtype if needs_update else None)

    def forward(x: Tensor, unused: None, weights: Any, options: Options, wanted: Wanted | None) -> tuple[Any, Saved]:
        copy = to_dtype(x, options.dtype)
        update, branch, flow = run_branch(copy, weights, options, wanted)
        update, dropped = dropout.forward(update, options.dropout)
        outputs, normed = norm.forward(x, update, weights[0], options.norm, flow)
        return outputs if copy is x else (*outputs, copy), Saved(copy, branch, dropped, normed)

    def backward(saved: Saved, grad: MaybeTensor, grad_sum: MaybeTensor, grad_copy: MaybeTensor = None) -> Any:
        normed = norm.backward(saved.norm, grad, grad_sum)
        through_branch, _, layers = branch_backward(saved.branch, dropout.backward(saved.dropout, normed.update))
        grad_x = add_gradients(normed.input, add_gradients(through_branch, grad_copy))
        return grad_x, None, (normed.weights, *layers)

    def retrace(saved: Saved, *arguments: Any) -> Saved:
        """The norm saved an output, which has its history."""
        return saved._replace(branch=run_branch(saved.input, *arguments)[1])

    return Node(name, forward, backward, retrace=retrace)


class _Attended(NamedTuple):
    qkv: linear_rope.Saved
    attention: attention.Saved
    out: linear.Saved


def _attention_forward(
    x: Tensor, unused: None, layers: Sequence[Any], options: Any, wanted: Wanted | None
) -> tuple[Tensor, _Attended]:
    (w_qkv, w_out), (rope, settings) = layers, options
    packed, qkv = linear_rope.forward(x, w_qkv, rope, wanted)
    flow = wanted and Wanted(x.dtype if wanted.input or w_qkv.training.is_trained else None)
    (mixed, _), attended = attention.forward(packed, None, NoParameters(), settings, flow)
    y, out = linear.forward(mixed, None, w_out, x.dtype, flow)
    return y, _Attended(qkv, attended, out)


def _attention_backward(saved: _Attended, grad: MaybeTensor) -> tuple[MaybeTensor, None, Sequence[Parameters]]:
    out = linear.backward(saved.out, grad)
    qkv = linear_rope.backward(saved.qkv, attention.backward(saved.attention, out.input).input)
    return qkv.input, None, (qkv.weights, out.weights)


post_norm_attention = _around("post_norm_attention", _attention_forward, _attention_backward)
post_norm_mlp = _around("post_norm_mlp", mlp.forward, mlp.backward)
