"""Rules for transformers. Only this package imports it, and only a model from it brings this package in.

No rule names an architecture. A class gets the rule that its signature and its code suggest, and `reading` then finds
out whether it computes one of that rule's forms.
"""

import functools
import inspect

from torch import nn
from transformers import PreTrainedModel

from fastops.nn.fusable import why_hooked
from fastops.patching.huggingface import (
    backbone,
    carriers,
    decoder,
    dense,
    experts,
    layers,
    linears,
    loss,
    self_attention,
    switch,
    trl_head,
)
from fastops.patching.huggingface.internals import (
    DECORATORS,
    MASK,
    PASSED_DOWN,
    TRAINERS_WRAPPERS,
    uses_experts_interface,
)
from fastops.patching.huggingface.reading.attention import attention_form
from fastops.patching.huggingface.reading.layer import layer_form
from fastops.patching.huggingface.reading.mlp import mlp_form
from fastops.patching.huggingface.reading.norm import norm_form
from fastops.patching.huggingface.reading.rotary import rotary_form
from fastops.patching.layers import OBSTACLES
from fastops.patching.rule import Rule, qualified_name

_read = functools.partial(Rule, is_read=True, decorators=DECORATORS)

_BACKBONE = _read(
    ("attention",),
    backbone.forward,
    keywords=None,
    concerns=lambda model: bool(carriers.attentions_of(model)),
    first_obstacle=backbone.first_obstacle,
    parts=backbone.parts,
    inputs=backbone.inputs,
    hand_back=backbone.hand_back,
    enter=switch.switch_on,
    leave=switch.switch_off,
)
LANGUAGE_MODEL = _read(
    ("loss", "linear"),
    loss.language_model,
    keywords=None,
    wrappers=TRAINERS_WRAPPERS,
    concerns=loss.has_output_layer,
    first_obstacle=loss.first_obstacle,
    parts=loss.parts,
    hand_back=loss.hand_back,
    enter=trl_head.enter,
)
_ATTENTION = _read(
    ("rope",),
    self_attention.self_attention,
    keywords=PASSED_DOWN,
    concerns=lambda attention: not carriers.asks_for_name(attention) and attention_form.knows(attention),
    obstacle=attention_form.obstacle,
    parts=self_attention.attention_parts,
    inputs=self_attention.attention_inputs,
)
# Its tables carry each model's scaling of RoPE, and PyTorch makes them once for all layers.
_ROTARY_EMBEDDING = _read(
    ("rope",),
    self_attention.rotary_tables,
    is_reported=False,
    concerns=rotary_form.knows,
    obstacle=rotary_form.obstacle,
    parts=why_hooked,
)
_DECODER_LAYER = _read(
    ("block", "linear", "norm", "activation", "rope", "mlp"),
    decoder.decoder_layer,
    keywords=PASSED_DOWN,
    concerns=decoder.is_known_layer,
    obstacle=layer_form.obstacle,
    parts=decoder.layer_parts,
    inputs=decoder.layer_inputs,
)
_NORM = _read(
    ("norm",), layers.norm, is_pure=True, concerns=lambda norm: not norm._modules, obstacle=norm_form.obstacle
)
_MLP = _read(
    ("mlp",), layers.mlp, is_pure=True, concerns=layers.is_known_mlp, obstacle=mlp_form.obstacle, parts=layers.mlp_parts
)
_EXPERTS = _read(("experts",), experts.forward, is_pure=True, obstacle=experts.obstacle)
SCALED_EMBEDDING = Rule(
    ("embedding",),
    layers.scaled_embedding,
    is_pure=True,
    known_as="transformers.ScaledWordEmbedding",
    obstacle=OBSTACLES["Embedding"],
)

# Those that are known by their fingerprints.
RULES = {
    **{
        qualified_name(cls): Rule(("activation",), forward, is_pure=True, obstacle=layers.other_activation)
        for cls, forward in layers.ACTIVATIONS.items()
    },
    "transformers.pytorch_utils.Conv1D": Rule(("linear",), linears.transposed_linear, is_pure=True),
    "peft.tuners.lora.layer.Linear": Rule(
        ("linear",), linears.lora_linear, is_pure=True, parts=linears.lora_parts, kernels=("gemm", "lora")
    ),
}


def rule_for(cls: type[nn.Module]) -> Rule | None:
    if (rule := RULES.get(qualified_name(cls))) or cls.__module__.startswith("peft."):
        return rule
    if uses_experts_interface(cls):
        return _EXPERTS
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    if code is None or cls.forward is nn.Module.forward:
        return None
    names, arguments = set(code.co_names), code.co_varnames[1 : code.co_argcount]
    if issubclass(cls, PreTrainedModel):
        return LANGUAGE_MODEL if "labels" in arguments else _BACKBONE
    if carriers.uses_interface(cls):
        return _ATTENTION
    if MASK in arguments:
        return _DECODER_LAYER
    if {"cos", "sin"} <= names and "position_ids" in arguments:
        return _ROTARY_EMBEDDING
    if issubclass(cls, nn.Embedding):
        return SCALED_EMBEDDING if "embed_scale" in names else None
    if arguments == ("hidden_states", "input_tensor") and {"dense", "LayerNorm"} <= names:
        return dense.OUTPUT
    if len(arguments) != 1:
        return None
    if {"wo", "int8"} <= names:
        return dense.GATED_DENSE if "wi_0" in names else dense.DENSE
    return _NORM if names & {"rsqrt", "_norm", "rms_norm", "normalized_shape"} else _MLP
