"""Rules for transformers. Only this package imports it, and only a model from it brings this package in.

The architectures name their classes and attributes alike, so one forward serves each kind of module in all of them.
"""

from fastops.nn.fusable import why_hooked
from fastops.patching.huggingface import backbone, decoder, internals, layers, loss, switch
from fastops.patching.huggingface.internals import PASSED_DOWN, RENAMES_ARGUMENT
from fastops.patching.layers import OBSTACLES
from fastops.patching.rule import CHECKPOINTING, Rule, qualified_name

_BACKBONE = Rule(
    ("attention",),
    backbone.forward,
    decorators=(RENAMES_ARGUMENT, internals.READS_CONFIG, internals.CAPTURES_OUTPUTS),
    keywords=PASSED_DOWN,
    first_obstacle=backbone.first_obstacle,
    parts=backbone.parts,
    inputs=backbone.inputs,
    hand_back=backbone.hand_back,
    enter=switch.switch_on,
    leave=switch.switch_off,
)
_LANGUAGE_MODEL = Rule(
    ("loss", "linear"),
    loss.language_model,
    decorators=(RENAMES_ARGUMENT, internals.READS_CONFIG),
    keywords=None,
    first_obstacle=loss.first_obstacle,
    parts=loss.parts,
    hand_back=loss.hand_back,
)
_IN_EVERY_DECODER = {
    "ForCausalLM": _LANGUAGE_MODEL,
    "Model": _BACKBONE,
    "Attention": Rule(
        ("rope",),
        decoder.self_attention,
        decorators=(RENAMES_ARGUMENT, internals.ROUTES_HUB_KERNELS),
        keywords=PASSED_DOWN,
        parts=decoder.attention_parts,
        inputs=decoder.attention_inputs,
    ),
    "MLP": Rule(("mlp",), layers.gated_mlp, is_pure=True, parts=layers.gate_activation),
    # Its tables carry each model's scaling of RoPE, and PyTorch makes them once for all layers.
    "RotaryEmbedding": Rule(
        ("rope",),
        decoder.rotary_tables,
        decorators=(internals.NO_GRAD, internals.UPDATES_ROPE),
        is_reported=False,
        parts=why_hooked,
    ),
}
_LIKE_LLAMA = {
    **_IN_EVERY_DECODER,
    "RMSNorm": Rule(("norm",), layers.llama_norm, is_pure=True),
    "DecoderLayer": Rule(
        ("block", "linear", "norm", "activation", "rope", "mlp"),
        decoder.decoder_layer,
        decorators=(RENAMES_ARGUMENT, CHECKPOINTING),
        keywords=PASSED_DOWN,
        parts=decoder.layer_parts,
        inputs=decoder.layer_inputs,
    ),
}
_LIKE_GEMMA = {
    **_IN_EVERY_DECODER,
    "RMSNorm": Rule(("norm",), layers.gemma_norm, is_pure=True),
    "TextScaledWordEmbedding": Rule(
        ("embedding",), layers.scaled_embedding, is_pure=True, obstacle=OBSTACLES["Embedding"]
    ),
}
_ARCHITECTURES = {
    **dict.fromkeys(("Llama", "Mistral", "Qwen2", "Qwen3"), _LIKE_LLAMA),
    "Gemma2": _LIKE_GEMMA,
    # Gemma3Model also takes images.
    "Gemma3": {"TextModel" if part == "Model" else part: rule for part, rule in _LIKE_GEMMA.items()},
    "GPT2": {
        "LMHeadModel": _LANGUAGE_MODEL,
        "Model": _BACKBONE,
        "MLP": Rule(("mlp",), layers.gpt2_mlp, is_pure=True, parts=layers.gpt2_parts),
    },
}

RULES = {
    **{
        f"transformers.models.{architecture.lower()}.modeling_{architecture.lower()}.{architecture}{part}": rule
        for architecture, parts in _ARCHITECTURES.items()
        for part, rule in parts.items()
    },
    **{
        qualified_name(cls): Rule(("activation",), forward, is_pure=True, obstacle=layers.other_activation)
        for cls, forward in layers.ACTIVATIONS.items()
    },
    "transformers.pytorch_utils.Conv1D": Rule(("linear",), layers.transposed_linear, is_pure=True),
}
