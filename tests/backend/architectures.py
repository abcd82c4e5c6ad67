"""Tiny models from four libraries. A builder gives a model, and a function of the model that gives a loss."""

import functools
import importlib.util

import torch

VOCABULARY, LENGTH = 96, 16
_MOST_PARAMETERS = 20_000_000

_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim",
    48: "intermediate_size ffn_dim d_ff n_inner hidden_dim dff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim"
    " moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
    " num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
    " num_experts num_local_experts n_routed_experts rotary_dim qk_rope_head_dim qk_nope_head_dim",
    8: "head_dim d_kv v_head_dim patch_size",
    16: "q_lora_rank kv_lora_rank",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    5: "sliding_window",
    64: "image_size",
    VOCABULARY: "vocab_size",
}
_ENCODERS = """
    albert bert camembert convbert deberta deberta-v2 distilbert electra ernie esm megatron-bert mobilebert modernbert
    mpnet roberta roformer squeezebert xlm-roberta
"""
_TRANSLATORS = "bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus plbart t5 umt5"
_CLASSIFIERS = "beit clip data2vec-vision dinov2 ijepa siglip vit vit_msn"
_TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny convnext_atto convnextv2_atto cspdarknet53
    deit_tiny_distilled_patch16_224 dla34 edgenext_xx_small efficientformer_l1 efficientnet_b0 eva02_tiny_patch14_224
    ghostnet_050 gmlp_ti16_224 lcnet_035 levit_128s mixer_s32_224 mobilenetv3_small_050 mobilevit_xxs nf_regnet_b0
    pit_ti_224 poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 resnest14d resnetv2_18 resnext26ts seresnet18
    swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 test_nfnet twins_pcpvt_small vit_tiny_patch16_224
    xcit_nano_12_p16_224
"""
_TORCHVISION = """
    alexnet convnext_tiny mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf resnet18 resnext50_32x4d
    shufflenet_v2_x0_5 squeezenet1_1 swin_t vit_b_32
"""
_DIFFUSERS = ("UNet2DModel", "UNet2DConditionModel", "AutoencoderKL", "DiTTransformer2DModel")
_DIFFUSERS += ("FluxTransformer2DModel",)


class Unusable(Exception):
    """The stock model cannot be made tiny, or does not train so."""


def tiny_config(kind, **changes):
    import transformers

    usual = transformers.AutoConfig.for_model(kind)
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in vars(usual)}
    sizes = {name: size for name, size in sizes.items() if isinstance(vars(usual)[name], int) or name.endswith("_id")}
    if vars(usual).get("layer_types") and "num_hidden_layers" in sizes:
        sizes["layer_types"] = [usual.layer_types[0], usual.layer_types[-1]]
    if usual.is_encoder_decoder:
        sizes["decoder_start_token_id"] = 1
    if "kv_lora_rank" in sizes:
        sizes |= {"num_key_value_heads": 4, "head_dim": 4}
    if hasattr(usual, "vision_config") and kind in _CLASSIFIERS.split():
        return type(usual)(vision_config=tiny_config(usual.vision_config.model_type).to_dict())
    return transformers.AutoConfig.for_model(kind, **{**sizes, **changes})


def _from_transformers(task, kind, attention, device):
    import transformers

    make = functools.partial(getattr(transformers, f"AutoModelFor{task}").from_config, attn_implementation=attention)
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in make(tiny_config(kind)).parameters()) > _MOST_PARAMETERS:
            raise Unusable("it stays large")
    ids, mask = torch.randint(2, VOCABULARY, (2, LENGTH), device=device), torch.ones(2, LENGTH, device=device).long()
    mask[0, -5:] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    if task == "ImageClassification":
        batch = {"pixel_values": torch.randn(2, 3, 64, 64, device=device), "labels": ids[:, 0] % 2}
    return make(tiny_config(kind)).to(device), lambda model: model(**batch).loss


def _classifier(model, side, device):
    """In float64, since a batch norm over few pixels amplifies rounding, and a ReLU then flips."""
    images, labels = torch.randn(2, 3, side, side, device=device), torch.arange(2, device=device)
    first = next(model.to(device, torch.float64).parameters())
    return model, lambda model: torch.nn.functional.cross_entropy(model(images.to(first.dtype)), labels)


def _from_timm(name, device):
    import timm

    config = timm.get_pretrained_cfg(name)
    shallow = [{"depth": 2}, {"depths": (2, 1, 1, 1)}, {}] if config.fixed_input_size or "xcit" in name else [{}]
    for settings in shallow:
        try:
            model = timm.create_model(name, num_classes=10, **settings)
        except (TypeError, AssertionError, IndexError, ValueError):
            continue
        return _classifier(model, config.input_size[-1] if config.fixed_input_size else 64, device)


def _from_torchvision(name, device):
    import torchvision

    return _classifier(torchvision.models.get_model(name, num_classes=10), 224 if "vit" in name else 64, device)


def _from_diffusers(name, device):
    import diffusers

    def normal(*shape):
        return torch.randn(shape, device=device)

    images, times = normal(2, 4, 8, 8), torch.tensor([3, 500], device=device)
    widths = {"in_channels": 4, "out_channels": 4, "block_out_channels": (16, 32), "norm_num_groups": 4}

    def blocks(down, up):
        return {**widths, "layers_per_block": 1, "down_block_types": down.split(), "up_block_types": up.split()}

    heads = {"in_channels": 4, "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
    flux = {"num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    config, inputs = {
        "UNet2DModel": (blocks("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D"), (images, times)),
        "UNet2DConditionModel": (
            {**blocks("CrossAttnDownBlock2D DownBlock2D", "UpBlock2D CrossAttnUpBlock2D"), "cross_attention_dim": 8},
            (images, times, normal(2, 5, 8)),
        ),
        "AutoencoderKL": (blocks("DownEncoderBlock2D " * 2, "UpDecoderBlock2D " * 2), (images,)),
        "DiTTransformer2DModel": ({**heads, "sample_size": 8}, (images, times, times)),
        "FluxTransformer2DModel": (
            {**heads, **flux},
            (normal(2, 6, 4), normal(2, 5, 8), normal(2, 8), times / 1000, normal(6, 3), normal(5, 3)),
        ),
    }[name]
    return getattr(diffusers, name)(**config).to(device), lambda model: model(*inputs)[0].square().mean()


def builders():
    """By name, for the libraries that are installed. Language models alternate between two forms of attention."""
    found = {}
    if importlib.util.find_spec("transformers"):
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        decoders = [
            kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in f"{_ENCODERS} {_TRANSLATORS}".split()
        ]
        tasks = {"CausalLM": decoders, "MaskedLM": _ENCODERS.split(), "Seq2SeqLM": _TRANSLATORS.split()}
        for task, kinds in {**tasks, "ImageClassification": _CLASSIFIERS.split()}.items():
            for kind in kinds:
                attention = "eager" if len(kind) % 2 else None
                found[f"transformers/{kind}"] = functools.partial(_from_transformers, task, kind, attention)
    for library, names, build in (
        ("timm", _TIMM.split(), _from_timm),
        ("torchvision", _TORCHVISION.split(), _from_torchvision),
        ("diffusers", _DIFFUSERS, _from_diffusers),
    ):
        if importlib.util.find_spec(library):
            found |= {f"{library}/{name}": functools.partial(build, name) for name in names}
    return found
