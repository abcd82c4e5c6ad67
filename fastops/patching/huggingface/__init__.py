"""Rules for transformers. Only this package imports it, and only a model from it brings this package in.

The architectures name their classes and attributes alike, so one forward serves each kind of module in all of them.
"""

import functools
from typing import Any

from fastops.patching.huggingface import attention, decoder, layers, loss
from fastops.patching.layers import unsupported_option
from fastops.patching.rule import Rule, qualified_name

_BACKBONE = Rule(("attention",), obstacle=attention.obstacle, enter=attention.switch_on, leave=attention.switch_off)
_IN_EVERY_DECODER = {
    "Model": _BACKBONE,
    "Attention": Rule(("rope",), decoder.self_attention),
    "MLP": Rule(("mlp",), layers.gated_mlp),
    # Its tables carry each model's scaling of RoPE, and are made once for all layers.
    "RotaryEmbedding": Rule(("rope",), concerns=lambda module: False),
}
_LIKE_LLAMA = {
    **_IN_EVERY_DECODER,
    "RMSNorm": Rule(("norm",), layers.llama_norm),
    "DecoderLayer": Rule(("block", "linear", "norm", "activation", "rope", "mlp"), decoder.decoder_layer),
}
_LIKE_GEMMA = {
    **_IN_EVERY_DECODER,
    "TextModel": _BACKBONE,
    "RMSNorm": Rule(("norm",), layers.gemma_norm),
    "TextScaledWordEmbedding": Rule(("embedding",), layers.scaled_embedding, obstacle=unsupported_option),
}
_ARCHITECTURES = {
    **dict.fromkeys(("Llama", "Mistral", "Qwen2", "Qwen3"), _LIKE_LLAMA),
    "Gemma2": _LIKE_GEMMA,
    "Gemma3": {part: rule for part, rule in _LIKE_GEMMA.items() if part != "Model"},  # Gemma3Model also takes images.
    "GPT2": {"Model": _BACKBONE, "MLP": Rule(("mlp",), layers.gpt2_mlp)},
}


def _name(architecture: str, part: str) -> str:
    return f"transformers.models.{architecture.lower()}.modeling_{architecture.lower()}.{architecture}{part}"


_LANGUAGE_MODELS = {
    _name(architecture, "LMHeadModel" if architecture == "GPT2" else "ForCausalLM") for architecture in _ARCHITECTURES
}
_RULES = {
    **{
        _name(architecture, part): rule
        for architecture, parts in _ARCHITECTURES.items()
        for part, rule in parts.items()
    },
    **{qualified_name(cls): Rule(("activation",), forward) for cls, forward in layers.ACTIVATIONS.items()},
    "transformers.pytorch_utils.Conv1D": Rule(("linear",), layers.transposed_linear),
}


@functools.cache
def rule_for(cls: Any) -> Rule | None:
    if qualified_name(cls) in _LANGUAGE_MODELS:
        # save_pretrained records the class, so it stays even inside a wrapper.
        return Rule(("loss", "linear"), loss.forward_for(cls), keeps_class=True, obstacle=loss.obstacle)
    return _RULES.get(qualified_name(cls))
