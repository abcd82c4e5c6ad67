"""A tiny model of each family with experts, and inputs for its experts alone."""

import torch

from tests.backend.architectures import tiny_config
from tests.patching.language_models import transformers

FAMILIES = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss")


def expert_model(family, device="cpu", implementation="eager", **changes):
    config = tiny_config(family, **{"num_experts_per_tok": 2, "initializer_range": 0.15, **changes})
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation=implementation, dtype=torch.float32
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # Zeros would hide a fault.
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device).train()


def experts_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def routed_tokens(experts, device, count=40):
    """Tokens, their two experts, and the weights."""
    weight = experts.down_proj
    x = torch.randn(count, weight.shape[2 if experts.is_transposed else 1], device=device).to(weight.dtype)
    weights, ids = torch.rand(count, len(weight), device=device).topk(2)
    return x, ids, weights.to(weight.dtype)
