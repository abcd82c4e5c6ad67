"""The rule for diffusers' Attention, with its default processor."""

from typing import Any

from torch import Tensor

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import is_plain, may_fuse, parameters_of, why_not_fused
from fastops.ops.attention.options import MAX_HEAD_SIZE
from fastops.ops.core.copy import merge_dims
from fastops.ops.core.dtypes import matmul_dtype
from fastops.ops.core.gradients import adds_own_gradients
from fastops.ops.core.torch_internals import not_traced
from fastops.ops.layers.linear_rope import Rope
from fastops.ops.layers.stacked_linear import stacked_linear
from fastops.patching.linear_runs import takes
from fastops.patching.proof import Proof
from fastops.patching.rule import Rule, qualified_name

PROCESSOR = "diffusers.models.attention_processor.AttnProcessor2_0"
_PROJECTIONS = ("to_q", "to_k", "to_v")
_EXTRAS = ("spatial_norm", "norm_cross", "norm_q", "norm_k")
_proofs: dict[Any, Proof] = {}


@not_traced
def _is_known_processor(cls: Any) -> bool:
    if qualified_name(cls) != PROCESSOR:
        return False
    if cls.__call__ not in _proofs:
        _proofs[cls.__call__] = Proof(cls.__call__)
    proof = _proofs[cls.__call__]
    return proof.is_known_as(PROCESSOR) and proof.holds()


def _unusual_options(attention: Any) -> str | None:
    held, state = attention._modules, attention.__dict__
    if not _is_known_processor(type(state.get("processor"))):
        return "its processor is not the AttnProcessor2_0 that the rule was written for"
    if any([held.get(name) is not None for name in _EXTRAS]) or None in [held.get(name) for name in _PROJECTIONS]:
        return "it has further norms, or lacks a projection"
    is_usual = state["inner_dim"] == state["inner_kv_dim"] <= MAX_HEAD_SIZE * state["heads"]
    return None if is_usual and held.get("to_out") is not None else "its heads are unusual, or it has no last layer"


def _parts(attention: Any) -> str | None:
    """A hook on the norm would see another layout."""
    norm = attention._modules.get("group_norm")
    return _unusual_options(attention) or (None if norm is None else why_not_fused(attention, [(norm, nn.GroupNorm)]))


def _unusual_input(
    self: Any, hidden_states: Any = None, encoder_hidden_states: Any = None, attention_mask: Any = None, **_: Any
) -> str | None:
    x, context = hidden_states, encoder_hidden_states
    if attention_mask is not None:
        return "it was given a mask"
    if not (is_plain(x) and x.dim() in (3, 4) and x.numel() > 0):
        return "its input is no batch of images or of sequences"
    is_usual = context is None or (is_plain(context) and context.dim() == 3 and context.shape[0] == x.shape[0])
    return None if is_usual else "its context is not a sequence for each input"


def _stacked(attention: Any, layers: list[Any], rows: Tensor) -> Tensor | None:
    """Stacking the weights pays only in training."""
    if not (adds_own_gradients() and may_fuse(attention, [(layer, nn.Linear) for layer in layers])):
        return None
    weights: Any = tuple([parameters_of(layer) for layer in layers])
    dtype, kinds = matmul_dtype(rows), {(weight.shape, weight.dtype, bias is None) for weight, bias in weights}
    if len(kinds) > 1 or not all([takes(layer, rows.shape[2], dtype) for layer in layers]):
        return None
    return stacked_linear(rows, None, weights, Rope(), dtype)


def _attention(
    self: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: None = None,
    temb: Any = None,
) -> Tensor:
    """Only a spatial norm would read `temb`."""
    held, x, context = self._modules, hidden_states, encoder_hidden_states
    layers, norm = [held[name] for name in _PROJECTIONS], held.get("group_norm")
    last, dropout, *_ = held["to_out"]
    if norm is None:
        rows = x.flatten(2).transpose(1, 2) if x.dim() == 4 else x
    else:
        images = x if x.dim() == 4 else x.transpose(1, 2)
        rows = nn.GroupNorm.forward(norm, images, out_dtype=x.dtype).flatten(2).transpose(1, 2)
    qkv = _stacked(self, layers, rows) if context is None else None
    if qkv is not None:
        mixed = F.packed_flash_attention(qkv.view(*qkv.shape[:2], 3 * self.heads, -1))
    else:
        sources = (rows, *[rows if context is None else context] * 2)
        q, k, v = [layer(source).unflatten(2, (self.heads, -1)) for layer, source in zip(layers, sources, strict=True)]
        mixed = F.flash_attention(q, k, v)
    y = dropout(last(merge_dims(mixed, 2, 4)))
    y = y.transpose(1, 2).reshape(x.shape) if x.dim() == 4 else y
    y = y + x if self.residual_connection else y
    return y if self.rescale_output_factor == 1 else y / self.rescale_output_factor


RULES = {
    "diffusers.models.attention_processor.Attention": Rule(
        ("attention", "linear", "norm"),
        _attention,
        concerns=lambda attention: _unusual_options(attention) is None,
        parts=_parts,
        inputs=_unusual_input,
    )
}
