"""A tiny model of each Hugging Face family, and batches for it."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY, WINDOW = 67, 5
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_CONFIGS = {
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "qwen2": {**_DECODER, **_MIXED_LAYERS, "use_sliding_window": True},
    "qwen3": {**_DECODER, **_MIXED_LAYERS, "use_sliding_window": True},
    # The caps are low enough to bite. Gemma 3 must ignore the first, as the stock model does.
    "gemma2": {**_DECODER, **_MIXED_LAYERS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_DECODER, **_MIXED_LAYERS, "attn_logit_softcapping": 0.5},
    "gpt2": {"n_embd": 32, "n_head": 2, "n_positions": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
every_family = pytest.mark.parametrize("family", list(_CONFIGS))
# Each has another form of the layer. tests/patching/test_families.py compares these and more.
_CONFIGS |= dict.fromkeys(["olmo2", "phi3", "granite", "cohere"], _DECODER)
_CONFIGS["gpt_neox"] = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


def tiny_model(family, device="cpu", **changes):
    """With eager attention, the only stock one that caps Gemma 2's scores."""
    common = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.15, "pad_token_id": 0}
    common |= {"bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**common, **_CONFIGS[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Zero biases and unit gains would hide a fault.
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device).train()


def tokens(device, batch=3, length=12):
    return torch.randint(1, VOCABULARY, (batch, length), device=device)


def plain_batch(device):
    ids = tokens(device)
    return {"input_ids": ids, "labels": ids}


def padded_batch(device):
    """On the left, on the right, and in a hole. No label is predicted from padding, where results are undefined."""
    ids, mask = tokens(device), torch.ones(3, 12, dtype=torch.long, device=device)
    mask[0, :4] = mask[1, -5:] = mask[2, 5:7] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)}


def packed_batch(device):
    rows = [torch.cat([torch.arange(n) for n in lengths]) for lengths in ((3, 8, 1), (12,), (1, 7, 4))]
    ids, positions = tokens(device), torch.stack(rows).to(device)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def loss_on(batch, **options):
    return lambda model: model(**batch, **options).loss
