"""Training steps of models as their libraries or their users write them, patched against eager PyTorch."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as T

import fastops
from benchmarks.harness import Deferred, Race, token_ids
from benchmarks.report import OURS
from benchmarks.timing import Runner
from examples.porting import HandWrittenGPT


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]
    autocast: bool = True
    optimizer: str = "AdamW"


def own_gpt(batch: int, autocast: bool = True) -> Workload:
    data = token_ids(50304, 2, batch, 1024)
    return Workload(HandWrittenGPT(), lambda model: model(*data), autocast)


def classifier(model: Any, batch: int, layout: torch.memory_format, *settings: Any) -> Workload:
    images, labels = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout), torch.randint(1000, (batch,))
    return Workload(model.to(memory_format=layout), lambda model: T.cross_entropy(model(images), labels), *settings)


def contiguous_resnet(batch: int, autocast: bool) -> Workload:
    import torchvision

    return classifier(torchvision.models.resnet50(), batch, torch.contiguous_format, autocast, "SGD")


def from_timm(name: str) -> Workload:
    import timm

    return classifier(timm.create_model(name), 128, torch.channels_last)


def bert() -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    tokens, lengths = token_ids(30522, 32, 512), torch.randint(256, 513, (32, 1))
    labels = torch.where(torch.rand(32, 512) < 0.15, tokens, -100)
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(512) < lengths).long(), "labels": labels}
    return Workload(BertForMaskedLM(BertConfig()), lambda model: model(**batch).loss)


def t5() -> Workload:
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", decoder_start_token_id=0, use_cache=False))
    batch = {"input_ids": token_ids(32128, 32, 512), "labels": token_ids(32128, 32, 128)}
    return Workload(model, lambda model: model(**batch).loss)


def unet() -> Workload:
    model = importlib.import_module("diffusers").UNet2DModel(
        sample_size=64,
        block_out_channels=(128, 256, 384, 512),
        attention_head_dim=64,
        down_block_types=["DownBlock2D", "DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D", "UpBlock2D"],
    )
    images, times = torch.randn(32, 64, 64, 3).movedim(-1, 1), torch.randint(1000, (32,))
    return Workload(model.to(memory_format=torch.channels_last), lambda m: T.mse_loss(m(images, times).sample, images))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "hand-written GPT-2": partial(own_gpt, 16),
    "hand-written GPT-2, float32": partial(own_gpt, 4, autocast=False),
    "ViT-B/16": partial(from_timm, "vit_base_patch16_224"),
    "BERT": bert,
    "T5": t5,
    "ConvNeXt-T": partial(from_timm, "convnext_tiny"),
    "EfficientNet-B0": partial(from_timm, "efficientnet_b0"),
    "ResNeXt-50": partial(from_timm, "resnext50_32x4d"),
    "ResNet-50, contiguous float32": partial(contiguous_resnet, 64, autocast=False),
    "ResNet-50, contiguous": partial(contiguous_resnet, 128, autocast=True),
    "diffusion U-Net": unet,
}


def training_step(workload: Workload, model: nn.Module, optimizers: Any) -> Runner:
    options = {"lr": 1e-2, "momentum": 0.9} if workload.optimizer == "SGD" else {"lr": 1e-4}
    optimizer = getattr(optimizers, workload.optimizer)(model.parameters(), fused=True, **options)

    def step() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=workload.autocast):
            loss = workload.loss(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def race(name: str) -> Race:
    with torch.device("cuda"):
        workload = WORKLOADS[name]()
    patched = copy.deepcopy(workload.model.train())
    fastops.patch(patched)
    runners = {
        OURS: training_step(workload, patched, fastops.optim),
        "eager": training_step(workload, workload.model, torch.optim),
    }
    return Race(name, runners, group="any model", whole_step=True, updates=1)


def installed_workloads() -> list[str]:
    if importlib.util.find_spec("diffusers"):
        return list(WORKLOADS)
    print("The U-Net is left out, since diffusers is not installed")
    return [name for name, build in WORKLOADS.items() if build is not unet]


@contextmanager
def fastest_settings() -> Iterator[None]:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def races() -> Iterator[Deferred]:
    with fastest_settings():
        yield from (Deferred(name, race) for name in installed_workloads())
