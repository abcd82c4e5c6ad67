"""The names that release 0.1.0 gave its ops, for the programs that it saved with `torch.export.save`.

Each calls today's op. The schemas are part of those files, and must not change. A result that only the old backward
read is empty.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastops.ops.attention import options as scores
from fastops.ops.attention.operators import flash_attention_op
from fastops.ops.core.copy import cast_op
from fastops.ops.core.layer import NoParameters, Parameters
from fastops.ops.core.registry import library
from fastops.ops.elementwise.arithmetic import add_op, mul_op
from fastops.ops.elementwise.dropout import dropout2d_op, dropout_op
from fastops.ops.image.pool_kernels import avg_pool2d_op, max_pool2d_op
from fastops.ops.layers import attention, batch_norm, conv, linear, linear_activation, mlp, norm
from fastops.ops.loss.cross_entropy import cross_entropy_op
from fastops.ops.loss.linear_cross_entropy import linear_cross_entropy_op
from fastops.ops.loss.nll_loss import nll_loss_op
from fastops.ops.matrix.matmul import matmul_op
from fastops.ops.rows.embedding import embedding_op
from fastops.ops.rows.reduce import amax_op, sum_op
from fastops.ops.rows.rope import rope_op
from fastops.ops.rows.softmax import softmax_op
from fastops.ops.specialised.narrow_mlp import narrow_mlp_op
from fastops.ops.specialised.render import volume_render_op
from fastops.ops.specialised.sparse import sparse_mm_op

_SCORES = (
    "Tensor? bias, Tensor? key_mask, Tensor? key_lengths, Tensor? query_starts, Tensor? key_starts, Tensor? seed,"
    " SymInt before, SymInt after, bool from_top, bool heads_first, bool deterministic,"
    " float scale, float softcap, float dropout"
)
_LOSS = "int ignore_index, float smoothing, float softcap, float z_loss"
_POOL = "Tensor x, int[] window, SymInt height, SymInt width"
_NARROW_LAYERS = ", ".join(f"Tensor? w{layer}, Tensor? b{layer}" for layer in range(1, 9))


def _results(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


def _padded(count: int, *results: Tensor) -> tuple[Tensor, ...]:
    return *results, *[results[0].new_empty(0) for _ in range(count - len(results))]


def _attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    return flash_attention_op(q, k, v, *scores.Options(*options))


def _packed_attention(qkv: Tensor, kv_heads: int, bias: Any, *rest: Any) -> Any:
    options = attention.Options(kv_heads, qkv.shape[3], scores.Options(None, *rest))
    return tuple(attention.packed_flash_attention(qkv, bias, NoParameters(), options))


def _batch_normalize(x: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return batch_norm.batch_norm(x, residual, Parameters(weight, bias), batch_norm.Options(*options))


def _convolve(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    y, moments = _padded(2, *conv.convolution(x, None, Parameters(weight, bias), conv.Options(*options[:-1])))
    return y, y.new_empty(0), moments


def _project(x: Tensor, weight: Tensor, bias: Any, residual: Any, dtype: Any, _: bool) -> Any:
    return _padded(2, linear.linear(x, residual, Parameters(weight, bias), linear.Options(dtype)))


def _project_activated(x: Tensor, weight: Tensor, bias: Any, activation: str, *_: bool) -> Any:
    options = linear_activation.Options(activation)
    return _padded(3, linear_activation.linear_activation(x, None, Parameters(weight, bias), options))


def _two_layers(x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, *rest: Any) -> Any:
    (residual, dtype, activation, _), weights = rest, mlp.Weights(None, Parameters(w1, b1), Parameters(w2, b2))
    return _padded(5, mlp.mlp(x, residual, weights, mlp.Options(activation, dtype)))


def _gated_layers(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *rest: Any) -> Any:
    (residual, dtype, activation, _), weights = rest, mlp.Weights(Parameters(gate), Parameters(up), Parameters(down))
    return _padded(7, mlp.gated_mlp(x, residual, weights, mlp.Options(activation, dtype)))


def _normalize(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float, centered: bool, *rest: Any) -> Any:
    layer = norm.layer_norm if centered else norm.rms_norm
    return _padded(3, *layer(x, residual, Parameters(weight, bias), norm.Options(centered, eps, *rest)))


_ALIASES: dict[str, Callable[..., Any]] = {
    f"attention(Tensor q, Tensor k, Tensor v, {_SCORES}) -> {_results(2)}": _attention,
    "batch_normalize(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance,"
    " float eps, str activation, bool training) -> Tensor": _batch_normalize,
    "batched_product(Tensor a, Tensor b, ScalarType dtype) -> Tensor": matmul_op,
    "convert(Tensor x, ScalarType dtype, bool contiguous) -> Tensor": cast_op,
    "convolve(Tensor x, Tensor weight, Tensor? bias, bool with_moments, int[] stride, int[] padding, int[] dilation,"
    f" int groups, bool channels_last, bool tf32) -> {_results(3)}": _convolve,
    "csr_product(Tensor offsets, Tensor columns, Tensor values, Tensor dense) -> Tensor": sparse_mm_op,
    "drop(Tensor x, Tensor seed, float p) -> Tensor": dropout_op,
    "drop_channels(Tensor x, Tensor seed, float p) -> Tensor": dropout2d_op,
    "gated_layers(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? residual, ScalarType dtype,"
    f" str activation, bool keep) -> {_results(7)}": _gated_layers,
    "likelihood_loss(Tensor x, Tensor target, Tensor? weight, int ignore_index, str reduction, ScalarType dtype)"
    f" -> {_results(2)}": nll_loss_op,
    f"logits_loss(Tensor logits, Tensor target, Tensor? weight, str reduction, ScalarType dtype, {_LOSS})"
    f" -> {_results(2)}": cross_entropy_op,
    "look_up(Tensor ids, Tensor table, SymInt padding_id, bool scale_by_frequency) -> Tensor": embedding_op,
    "max_over(Tensor x, int dims) -> Tensor": amax_op,
    f"narrow_layers(Tensor x, str activation, {_NARROW_LAYERS}) -> Tensor": narrow_mlp_op,
    "normalize(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered, str casting,"
    f" ScalarType dtype) -> {_results(3)}": _normalize,
    f"packed_attention(Tensor qkv, SymInt kv_heads, {_SCORES}) -> {_results(2)}": _packed_attention,
    "plus(Tensor a, Tensor b) -> Tensor": add_op,
    f"pool_average({_POOL}, int divisor, bool counts_padding) -> Tensor": avg_pool2d_op,
    f"pool_max({_POOL}, ScalarType? winner_dtype) -> {_results(2)}": max_pool2d_op,
    "project(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, ScalarType dtype, bool tf32)"
    f" -> {_results(2)}": _project,
    "project_activated(Tensor x, Tensor weight, Tensor? bias, str activation, bool keep, bool tf32)"
    f" -> {_results(3)}": _project_activated,
    f"projected_loss(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, {_LOSS},"
    " str reduction, ScalarType dtype, str strategy, bool[] needs, SymInt workspace_bytes)"
    f" -> {_results(9)}": linear_cross_entropy_op,
    "render_rays(Tensor density, Tensor color, Tensor step, Tensor? distance, Tensor? offsets)"
    f" -> {_results(4)}": volume_render_op,
    "rotate(Tensor x, Tensor cos, Tensor sin, SymInt heads, bool interleaved, bool inverse) -> Tensor": rope_op,
    "softmax_rows(Tensor x, bool log, ScalarType dtype) -> Tensor": softmax_op,
    "sum_over(Tensor x, int dims, SymInt divisor, ScalarType dtype) -> Tensor": sum_op,
    "times(Tensor a, Tensor b) -> Tensor": mul_op,
    "two_layers(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? residual, ScalarType dtype,"
    f" str activation, bool keep) -> {_results(5)}": _two_layers,
}

for _schema, _function in _ALIASES.items():
    library.impl(library.define(_schema), _function, "CompositeImplicitAutograd")
