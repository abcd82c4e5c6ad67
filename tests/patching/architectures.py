"""Tiny models of every architecture in transformers. A builder gives a model and a batch."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.backend.architectures import LENGTH, VOCABULARY, Unusable, tiny_config

_MOST_PARAMETERS = 20_000_000
_IMAGE_TOKEN, _PATCHES = VOCABULARY - 1, 4
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
# What an architecture needs beyond the usual sizes, to be valid or to have an attention layer at all.
_CHANGES = {
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {**_PER_LAYER, "intermediate_size": 48, "activation_sparsity_pattern": [0.0, 0.0]},
    "gemma4_text": {**_PER_LAYER, "global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "xmod": {"default_language": "en_XX"},
}

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
OTHERS = {
    **dict.fromkeys(["bert", "roberta", "distilbert", "electra", "modernbert"], "MaskedLM"),
    **dict.fromkeys(["t5", "mt5", "bart", "marian"], "Seq2SeqLM"),
    **dict.fromkeys(["vit", "dinov2", "siglip", "clip"], "ImageClassification"),
    "whisper": "SpeechSeq2Seq",
    **dict.fromkeys(["llava", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"], "ImageTextToText"),
}


def _multimodal_config(kind):
    usual = transformers.AutoConfig.for_model(kind)
    text = tiny_config(usual.text_config.model_type).to_dict()
    if not kind.startswith("qwen"):
        vision = {**_VISION, "image_size": 16, "patch_size": 8, "model_type": usual.vision_config.model_type}
        extra = {"mm_tokens_per_image": _PATCHES} if kind == "gemma3" else {}
        return type(usual)(text_config=text, vision_config=vision, image_token_index=_IMAGE_TOKEN, **extra)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "num_heads": 2, "embed_dim": 16, "hidden_size": 32 if kind == "qwen2_vl" else 16}
    vision |= {"out_hidden_size": 32, "intermediate_size": 24, "patch_size": 2, "window_size": 8}
    vision |= {"fullatt_block_indexes": [0], "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return type(usual)(text_config=text, vision_config=vision, image_token_id=_IMAGE_TOKEN)


def _config(task, kind):
    if task == "ImageTextToText":
        return _multimodal_config(kind)
    usual = transformers.AutoConfig.for_model(kind)
    text = vars(usual).get("text_config")
    config = tiny_config(kind, **_CHANGES.get(kind, {}))
    if task == "CausalLM" and text is not None:
        config = type(usual)(text_config=tiny_config(text.model_type).to_dict())
    if task == "CausalLM" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if kind == "whisper":
        config.num_mel_bins, config.max_source_positions = 8, 6
    return config


def _batch(task, kind, device):
    ids = torch.randint(2, _IMAGE_TOKEN, (2, LENGTH), device=device)
    mask = torch.ones_like(ids)
    mask[0, -5:] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    if task == "ImageClassification":
        return {"pixel_values": torch.randn(2, 3, 64, 64, device=device), "labels": ids[:, 0] % 2}
    if task == "SpeechSeq2Seq":
        return {"input_features": torch.randn(2, 8, 12, device=device), "labels": batch["labels"]}
    if task == "ImageTextToText":
        ids[:, 1 : 1 + _PATCHES] = _IMAGE_TOKEN
        is_image, batch["pixel_values"] = (ids == _IMAGE_TOKEN).long(), torch.randn(2, 3, 16, 16, device=device)
        if kind.startswith("qwen"):
            batch |= {"pixel_values": torch.randn(32, 24, device=device), "mm_token_type_ids": is_image}
            batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2, device=device)
        elif kind == "gemma3":
            batch["token_type_ids"] = is_image
    return batch


def build(task, kind, attention, device):
    """`attention` is None for the model's default."""

    def make():
        auto = getattr(transformers, f"AutoModelFor{task}")
        return auto.from_config(_config(task, kind), attn_implementation=attention, dtype=torch.float32)

    with torch.device("meta"):
        if sum(parameter.numel() for parameter in make().parameters()) > _MOST_PARAMETERS:
            raise Unusable("it stays large")
    return make().to(device), _batch(task, kind, device)
