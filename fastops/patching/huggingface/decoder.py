"""The forward of a decoder layer, by the form that was read of it.

Where it can, it adds the residuals in the products' epilogues, and keeps neither norm's result for backward.
"""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops.nn.fusable import Part, parameters_of, why_not_fused
from fastops.ops.blocks import normed_mlp, normed_qkv
from fastops.ops.core.checks import check_floats, check_mixable, check_shape
from fastops.ops.core.dtypes import MaybeTensor, autocast_dtype, matmul_dtype
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.layer import Parameters, node_for
from fastops.ops.core.memo import by_signature
from fastops.ops.layers import norm as norm_layer
from fastops.patching.catalog import rule_for
from fastops.patching.huggingface import layers
from fastops.patching.huggingface import self_attention as attentions
from fastops.patching.huggingface.linears import check_weights, child, linear, weights_of
from fastops.patching.huggingface.reading.attention import Attention, attention_form
from fastops.patching.huggingface.reading.layer import Residual, layer_form
from fastops.patching.huggingface.reading.mlp import mlp_form
from fastops.patching.huggingface.reading.norm import norm_form
from fastops.patching.layers import kind_of


def _has_rule(module: Any, forward: Any) -> bool:
    rule = rule_for(type(module))
    return rule is not None and rule.forward is forward and rule.concerns(module)


def is_known_layer(layer: Any) -> bool:
    return layer_form.knows(layer) and _has_rule(
        child(layer, layer_form(layer).attention.branch), attentions.self_attention
    )


def _norm_parts(layer: Any, residual: Residual) -> list[Part]:
    """The norm before a branch, if a block can take it in."""
    norm = child(layer, residual.before) if residual.before else None
    if type(norm) is torch.nn.LayerNorm and len(norm.normalized_shape) == 1:
        return [layers.norm_part(norm)]
    return [(norm, layers.norm)] if kind_of(norm) is layers.norm else []


def _has_mlp_block(layer: Any, residual: Residual) -> bool:
    is_plain_sum = not residual.after and residual.scale == 1
    return (
        is_plain_sum and len(_norm_parts(layer, residual)) > 0 and kind_of(child(layer, residual.branch)) is layers.mlp
    )


def layer_parts(layer: Any) -> str | None:
    form = layer_form(layer)
    attention, mlp = child(layer, form.attention.branch), child(layer, form.mlp.branch)
    parts = [(attention, attentions.self_attention), *_norm_parts(layer, form.attention)]
    has_mlp_block = _has_mlp_block(layer, form.mlp)
    parts += [(mlp, layers.mlp), *_norm_parts(layer, form.mlp)] if has_mlp_block else []
    if reason := why_not_fused(layer, parts + layers.idle_parts(layer, form.idle)):
        return reason
    parts = attentions.attention_linears(attention, attention_form(attention))
    return why_not_fused(layer, parts + (layers.mlp_linears(mlp, mlp_form(mlp)) if has_mlp_block else []))


def layer_inputs(self: Any, /, *args: Any, **kwargs: Any) -> str | None:
    form, (x, arguments) = layer_form(self), attentions.bound(self, args, kwargs)
    if reason := attentions.why_not_as_read(self, attention_form(child(self, form.attention.branch)), x, arguments):
        return reason
    norms = [norm for residual in form[:2] for norm, _ in _norm_parts(self, residual)]
    dtypes = {x.dtype, *[each.dtype for norm in norms for each in norm._parameters.values() if each is not None]}
    return None if dtypes <= {torch.float32, matmul_dtype(x)} else "it mixes two half-precision dtypes"


@by_signature
def _product_dtype(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, result: torch.dtype) -> torch.dtype:
    """Checks a norm, whose result has that dtype."""
    op = "rms_norm"
    check_floats(op, input=x, weight=weight, bias=bias)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_shape(op, name, parameter, x.shape[-1:])
            check_mixable(op, f"the dtype of {name}", parameter.dtype, x.dtype)
    return autocast_dtype(x) or result


def _norm(norm: Any, x: Tensor) -> tuple[Parameters, norm_layer.Options]:
    if type(norm) is torch.nn.LayerNorm:
        parameters = parameters_of(norm)
        return parameters, norm_layer.Options(True, norm.eps, "torch", _product_dtype(x, *parameters, x.dtype))
    form = norm_form(norm)
    parameters = Parameters(norm.weight if form.has_weight else None, norm.bias if form.has_bias else None)
    result = form.result_dtype(x.dtype, norm.weight.dtype) if form.has_weight else x.dtype
    casting, dtype = "torch" if form.centered else form.casting(), _product_dtype(x, *parameters, result)
    return parameters, norm_layer.Options(form.centered, form.eps, casting, dtype)


def _heads(layer: Any, residual: Residual, form: Attention, x: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Any]:
    """The stream, and the queries, keys and values."""
    attention = child(layer, residual.branch)
    weights = [weights_of(child(attention, name)) for name in form.projections]
    if residual.before is None:
        return attentions.project(attention, form, x, weights, arguments)
    norm = child(layer, residual.before)
    if not (_norm_parts(layer, residual) and attentions.may_stack(weights)):
        return x, attentions.project(attention, form, norm(x), weights, arguments)[1]

    parameters, norm_options = _norm(norm, x)
    check_weights(x, x.shape[-1], norm_options.dtype, *weights)
    rope = attentions.epilogue_rope(form, arguments, x, norm_options.dtype)
    options = normed_qkv.Options(norm_options, rope, adds_own_gradients())
    packed, *alias = node_for(normed_qkv.normed_qkv, *weights)(
        x, None, normed_qkv.Weights(parameters, *weights), options
    )
    return alias[0] if alias else x, attentions.finish_heads(attention, form, [packed], arguments, rope.cos is not None)


def _add(layer: Any, residual: Residual, x: Tensor, y: Tensor) -> Tensor:
    y = layers.call_in_turn(layer, residual.after, y)
    return F.add(x, y) if residual.scale == 1 else torch.add(x, y, alpha=residual.scale)


def _feed_forward(layer: Any, residual: Residual, x: Tensor) -> Tensor:
    mlp, norm = child(layer, residual.branch), residual.before and child(layer, residual.before)
    form: Any = mlp_form(mlp) if _has_mlp_block(layer, residual) else None
    if form is None or form.after or form.down is None:
        return _add(layer, residual, x, mlp(norm(x) if residual.before else x))  # type: ignore[misc, operator]
    parameters, norm_options = _norm(norm, x)
    weights = layers.mlp_weights(mlp, form, x, norm_options.dtype)
    options = normed_mlp.Options(norm_options, layers.activation_of(mlp, form))
    return node_for(normed_mlp.normed_mlp, *weights)(x, None, normed_mlp.Weights(parameters, *weights), options)


def decoder_layer(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    (first, second, _, forwarded), (x, given) = layer_form(self), attentions.bound(self, args, kwargs)
    attention, arguments = child(self, first.branch), {name: given[name] for name in given if name in forwarded}
    form = attention_form(attention)
    x, heads = _heads(self, first, form, x, arguments)
    y, _ = attentions.mix(attention, form, heads, arguments)
    if form.out and not (form.after or first.after) and first.scale == 1:
        return _feed_forward(self, second, linear(y, weights_of(child(attention, form.out)), residual=x))
    y = linear(y, weights_of(child(attention, form.out))) if form.out else y
    return _feed_forward(self, second, _add(self, first, x, layers.call_in_turn(attention, form.after, y)))


self_attention = attentions.self_attention  # The pickles of fastops 0.1 name it here.
