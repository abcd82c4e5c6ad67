"""Training steps of models from transformers and torchvision, patched against stock."""

import copy
import importlib.util
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastops
from benchmarks import cnn
from benchmarks.harness import Deferred, Race, compiled, token_ids
from benchmarks.report import OURS
from benchmarks.timing import Runner

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN2_HALF_B = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
# The lengths of one sequence. A round of ten steps takes each twice.
UNEVEN_LENGTHS = (1987, 2048, 1850, 2011, 1923)


def language_model(sizes: dict[str, Any], lora_rank: int = 0) -> torch.nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(**{"tie_word_embeddings": True, **sizes}, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    if not lora_rank:
        return model
    import peft

    adapters = peft.LoraConfig(r=lora_rank, target_modules="all-linear")
    return peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)


def patched(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    fastops.patch(model, strict=True)
    return model


def compiled_without_a_mask(model: Any) -> Any:
    """Compiled, the stock name builds a mask for packing, which takes torch off its fastest attention."""
    from transformers import AttentionInterface

    AttentionInterface.register("maskless", AttentionInterface()["sdpa"])
    model = copy.deepcopy(model)
    model.config._attn_implementation = "maskless"
    return compiled(model)


def with_liger(model: Any) -> torch.nn.Module:
    """Liger also replaces RoPE for the whole process, so that is put back outside this model's forward."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model, stock = copy.deepcopy(model), dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=model.get_base_model() if hasattr(model, "peft_config") else model)
    ligers = dict(vars(modeling_llama))
    vars(modeling_llama).update(stock)
    model.register_forward_pre_hook(lambda *_: vars(modeling_llama).update(ligers))
    model.register_forward_hook(lambda *_: vars(modeling_llama).update(stock))
    return model


def training_step(
    model: torch.nn.Module, optimizer_class: type[torch.optim.AdamW], batches: list[Tensor], lr: float = 1e-4
) -> Runner:
    optimizer, upcoming = optimizer_class(model.parameters(), lr=lr, fused=True), itertools.cycle(batches)

    def step() -> Tensor:
        tokens = next(upcoming)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def liger_if_installed() -> dict[str, Any]:
    return {"Liger": with_liger} if importlib.util.find_spec("liger_kernel") else {}


def language_race(
    name: str, sizes: dict[str, Any], shapes: list[tuple[int, int]], peers: dict[str, Any], lora_rank: int = 0
) -> Race:
    model = language_model(sizes, lora_rank)
    batches = [token_ids(sizes["vocab_size"], *shape) for shape in shapes]
    runners = {OURS: training_step(patched(model), fastops.optim.AdamW, batches)}
    for who, prepare in {"eager": lambda model: model, **peers}.items():
        runners[who] = training_step(prepare(model), torch.optim.AdamW, batches)
    # Every shape is met before the clock starts.
    return Race(name, runners, tolerance=5e-3, whole_step=True, updates=len(batches))


def resnet_race(name: str, batch: int = 256, side: int = 224) -> Race:
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    data = cnn.images(batch, 3, side, side).detach(), torch.randint(1000, (batch,), device="cuda")
    runners = {
        OURS: cnn.training_step(patched(model), fastops.optim, torch.nn.functional, *data),
        "eager": cnn.training_step(model, torch.optim, torch.nn.functional, *data),
        "compile": cnn.training_step(compiled(copy.deepcopy(model)), torch.optim, torch.nn.functional, *data),
    }
    return Race(name, runners, whole_step=True, updates=1)


def races() -> Iterator[Deferred]:
    llama = partial(language_race, sizes=LLAMA_1B, shapes=[(4, 2048)])
    yield Deferred("Llama 1B, 4x2048, eager peers", partial(llama, peers=liger_if_installed()))
    yield Deferred("Llama 1B, 4x2048, compiled peer", partial(llama, peers={"compile": compiled_without_a_mask}))
    shapes = [(1, length) for length in UNEVEN_LENGTHS]
    yield Deferred("Qwen2 0.5B, batch 1", partial(language_race, sizes=QWEN2_HALF_B, shapes=shapes, peers={}))
    yield Deferred("torchvision ResNet-50, 256x3x224x224", resnet_race)
