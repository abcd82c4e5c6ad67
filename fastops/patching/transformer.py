"""Rules for torch.nn's attention and transformer layers: each gets the forward of its namesake in fastops.nn."""

from typing import Any

import torch

from fastops import nn
from fastops.nn import encoder_decoder as ours
from fastops.nn.multihead import multihead_attention, unusual_options, why_not_attended
from fastops.ops.core.torch_internals import not_traced
from fastops.patching.proof import name_of
from fastops.patching.rule import Rule, qualified_name

_LAYER = ("block", "attention", "mlp", "linear", "norm", "activation", "dropout")


@not_traced
def _replaced_function() -> str | None:
    """Other libraries of attention install themselves here, one call deeper than the proof reads."""
    for name in ("scaled_dot_product_attention", "linear"):
        if name_of(getattr(torch.nn.functional, name)) != name:
            return f"torch.nn.functional.{name} has been replaced"
    return None


def _holds_stock_layers(stack: Any) -> bool:
    return all(isinstance(layer, torch.nn.TransformerEncoderLayer) for layer in stack.layers)


RULES = {
    qualified_name(torch.nn.MultiheadAttention): Rule(
        ("attention", "linear"),
        multihead_attention,
        nn.MultiheadAttention,
        is_pure=True,
        obstacle=lambda attention: unusual_options(attention) or _replaced_function(),
        inputs=why_not_attended,
    ),
    # The attention's out_proj, which is a Linear in all but its name.
    "torch.nn.modules.linear.NonDynamicallyQuantizableLinear": Rule(
        ("linear",), nn.Linear.forward, nn.Linear, is_pure=True
    ),
    qualified_name(torch.nn.TransformerEncoderLayer): Rule(
        _LAYER,
        ours.encoder_layer,
        nn.TransformerEncoderLayer,
        is_pure=True,
        parts=ours.unusual_encoder_layers,
        inputs=ours.why_not_encoded,
    ),
    qualified_name(torch.nn.TransformerDecoderLayer): Rule(
        _LAYER, ours.decoder_layer, is_pure=True, parts=ours.unusual_decoder_layers, inputs=ours.why_not_decoded
    ),
    qualified_name(torch.nn.TransformerEncoder): Rule(
        _LAYER, ours.encoder, concerns=_holds_stock_layers, inputs=ours.why_not_stacked
    ),
}
