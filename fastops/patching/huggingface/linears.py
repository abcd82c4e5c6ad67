"""Linear layers as fused ops read them: torch's, GPT-2's transposed one, and either under a LoRA adapter."""

from typing import Any

import torch
from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import Part, parameters_of, recipe_for, why_not_fused
from fastops.ops.core.checks import check_floats, check_layer, check_shape, shape_error
from fastops.ops.core.copy import to_dtype
from fastops.ops.core.dtypes import MaybeTensor, matmul_dtype
from fastops.ops.core.layer import Adapted
from fastops.ops.core.memo import by_signature
from fastops.ops.core.recipes import recipe_of
from fastops.ops.layers import linear as plain_layer
from fastops.ops.layers import linear_activation
from fastops.ops.matrix.linear import output_dtype
from fastops.patching.huggingface import adapters


def child(module: Any, name: str) -> Any:
    """The attribute, which takes several times as long to find in the usual way."""
    layer = module._modules.get(name)
    return getattr(module, name) if layer is None else layer


def transposed_linear(self: Any, x: Tensor) -> Tensor:
    return F.linear(x, self.weight.t(), self.bias, float8=recipe_for(self))


def _base_part(layer: Any) -> Part:
    return layer, transposed_linear if "nf" in layer.__dict__ else nn.Linear


def linear_parts(module: Any, *names: str | None) -> list[Part]:
    parts: list[Part] = []
    for layer in [child(module, name) for name in names if name]:
        is_lora = adapters.is_lora(layer)
        parts += [(layer, adapters.LORA), _base_part(adapters.base_of(layer))] if is_lora else [_base_part(layer)]
    return parts


def weights_of(layer: Any) -> Any:
    """Parameters, or Adapted, once its parts have been found bare."""
    if adapters.is_lora(layer):
        return adapters.with_adapter(layer, weights_of(adapters.base_of(layer)))
    weights: Any = parameters_of(layer)
    return type(weights)(weights.weight.t(), weights.bias) if "nf" in layer.__dict__ else weights


def halves_of(weights: Any) -> list[Any]:
    """Of a layer that computes two. They share their adapter's first matrix, and its dropout's seed."""
    weight, bias = weights.weight.chunk(2), (None, None) if weights.bias is None else weights.bias.chunk(2)
    if type(weights) is Adapted:
        return [weights._replace(weight=weight[i], bias=bias[i], b=b) for i, b in enumerate(weights.b.chunk(2))]
    return [type(weights)(weight[i], bias[i]) for i in (0, 1)]


@by_signature
def _check(x: Tensor, width: int, dtype: torch.dtype, weight: Tensor, bias: MaybeTensor, *adapter: Tensor) -> None:
    check_floats("linear", 2, input=x, weight=weight, bias=bias)
    check_layer("linear", ("weight", "bias"), weight, bias, width, dtype)
    if adapter:
        a, b = adapter
        check_floats("linear", input=x, lora_A=a, lora_B=b)
        check_shape("linear", "lora_A", a, (a.shape[0], width))
        check_shape("linear", "lora_B", b, (weight.shape[0], a.shape[0]))


def check_weights(x: Tensor, width: int, dtype: torch.dtype, *layers: Any) -> None:
    """For layers whose input has that width and dtype, and lies where `x` does."""
    for layer in layers:
        if layer is not None:
            _check(x, width, dtype, *layer[:4])


def product_dtype(x: Tensor, *layers: Any) -> torch.dtype:
    """Checks them, and gives the dtype that autocast would multiply them in."""
    check_floats("linear", input=x)
    if x.dim() == 0:
        raise shape_error("linear", "input", x, "[..., in_features]")
    dtype = matmul_dtype(x)
    check_weights(x, x.shape[-1], dtype, *layers)
    return dtype


def linear(x: Tensor, weights: Any, *, residual: MaybeTensor = None, activation: str | None = None) -> Tensor:
    if type(weights) is not Adapted:
        return F.linear(x, *weights, residual=residual, activation=activation, float8=recipe_of(weights))
    x_dtype = product_dtype(x, weights)
    if activation:
        options = linear_activation.Options(activation)
        return linear_activation.linear_activation.adapted(x, None, weights, options, x_dtype)
    dtype = output_dtype("linear", x_dtype, (*x.shape[:-1], weights.b.shape[0]), residual, None)
    residual = None if residual is None else to_dtype(residual, dtype)
    return plain_layer.linear.adapted(x, residual, weights, plain_layer.Options(dtype), x_dtype)


def lora_parts(layer: Any) -> str | None:
    return adapters.why_not_own_call(layer) or why_not_fused(layer, [_base_part(adapters.base_of(layer))])


def lora_linear(self: Any, x: Tensor) -> Tensor:
    return linear(x, weights_of(self))
