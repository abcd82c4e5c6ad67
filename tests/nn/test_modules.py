import copy
import math
from functools import partial

import pytest
import torch

from fastops import nn
from tests.patching.layers import COMPOSITES

DROP_INS = {
    "Linear": ((6, 4), {}),
    "Conv1d": ((5, 4, 3), {"padding": "same", "dilation": 2}),
    "Conv2d": ((3, 6, (3, 2)), {"stride": (2, 1), "padding": 1, "groups": 3}),
    "Conv3d": ((5, 4, (3, 2, 1)), {"stride": 2, "padding": 1}),
    "ConvTranspose1d": ((5, 4, 3), {"stride": 3, "padding": 1, "output_padding": 2, "dilation": 2}),
    "ConvTranspose2d": ((3, 6, (3, 2)), {"stride": (2, 1), "output_padding": (1, 0), "groups": 3}),
    "GroupNorm": ((1, 5), {"eps": 0.1}),
    "LayerNorm": ((6,), {"eps": 0.1, "bias": False}),
    "RMSNorm": (((5, 6),), {"eps": 0.1}),
    "Embedding": ((9, 4), {"padding_idx": 2}),
    "BatchNorm1d": ((5,), {"eps": 0.1}),
    "BatchNorm2d": ((5,), {"affine": False}),
    "BatchNorm3d": ((5,), {"track_running_stats": False}),
    "MaxPool2d": ((2, 3, 1, 2), {"return_indices": True, "ceil_mode": True}),
    "AvgPool2d": ((3, 2, 1), {"ceil_mode": True, "count_include_pad": False}),
    "AdaptiveAvgPool2d": (((None, 4),), {}),
    "GELU": (("tanh",), {}),
    **dict.fromkeys(["ReLU", "ReLU6", "SiLU", "Mish", "Hardswish", "Hardsigmoid"], ((), {"inplace": True})),
    **dict.fromkeys(["Sigmoid", "Tanh"], ((), {})),
    **dict.fromkeys(["LeakyReLU", "ELU"], ((0.3, True), {})),
    **dict.fromkeys(["Dropout", "Dropout2d"], ((1.0, True), {})),
    **dict.fromkeys(["MSELoss", "L1Loss"], ((), {"reduction": "sum"})),
    "SmoothL1Loss": ((), {"reduction": "none", "beta": 0.3}),
    "BCEWithLogitsLoss": ((torch.rand(6),), {"reduction": "sum", "pos_weight": torch.rand(5, 1)}),
    "NLLLoss": ((torch.rand(5),), {"ignore_index": 1, "reduction": "sum"}),
    "Softplus": ((2.0, 1.0), {}),
    "Softmax": ((1,), {}),
    "LogSoftmax": ((-1,), {}),
    "CrossEntropyLoss": ((torch.rand(5),), {"ignore_index": 1, "label_smoothing": 0.1, "reduction": "sum"}),
}


def test_every_namesake_of_a_torch_module_is_covered():
    assert set(DROP_INS) | COMPOSITES == set(nn.__all__) & set(dir(torch.nn))


@pytest.mark.parametrize("name", DROP_INS)
def test_stands_in_for_torch(device, name):
    args, kwargs = DROP_INS[name]
    ours, stock = (getattr(module, name)(*args, **kwargs).to(device) for module in (nn, torch.nn))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    x, ids = 4 * torch.randn(3, 5, 6, 1, device=device), torch.randint(5, (3, 6), device=device)
    x = {"Dropout2d": x, "BatchNorm2d": x, "BatchNorm3d": x.unsqueeze(-1), "Conv3d": x.unsqueeze(-1)}.get(
        name, x.squeeze(-1)
    )
    target = ids if name in ("CrossEntropyLoss", "NLLLoss") else torch.rand_like(x)
    inputs = [ids] if name == "Embedding" else [x, target] if name.endswith("Loss") else [x]
    copies = [tensor.clone() for tensor in inputs]
    assert isinstance(ours, type(stock))
    torch.testing.assert_close(copy.deepcopy(ours)(*copies), stock(*inputs))
    torch.testing.assert_close(copies, inputs)  # overwritten by both, or by neither


@pytest.mark.parametrize("module", [nn.Dropout, nn.Dropout2d])
def test_dropout_only_while_training(device, module):
    layer, x = module(0.5), torch.ones(4, 16, 2, 2, device=device)
    assert layer(x).unique().tolist() == [0, 2]
    assert layer.eval()(x) is x


def test_swiglu(device):
    gate, up = torch.randn(2, 3, 8, device=device)
    torch.testing.assert_close(nn.SwiGLU()(gate, up), gate * gate.sigmoid() * up)


class Doubled(torch.nn.Module):
    """Like a LoRA adapter, it shows the weights of the layer inside it."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias

    def forward(self, x):
        return 2 * self.layer(x)


MLPS = {
    "plain": (partial(nn.MLP, 8, 16), ["up", "down"]),
    "gated": (partial(nn.GatedMLP, 8, 16), ["gate", "up", "down"]),
    "narrow": (partial(nn.NarrowMLP, 8, 16, 16, 4), ["layers.0", "layers.2"]),
}


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, (_, names) in MLPS.items() for name in names])
def test_an_mlp_calls_an_adapter(device, kind, name, activation):
    adapted, x = MLPS[kind][0](activation=activation).to(device), torch.randn(3, 8, device=device)
    merged = copy.deepcopy(adapted)
    for parameter in merged.get_submodule(name).parameters():
        parameter.detach().mul_(2)
    adapted.set_submodule(name, Doubled(adapted.get_submodule(name)))
    torch.testing.assert_close(adapted(x), merged(x))


@pytest.mark.parametrize("kind", MLPS)
def test_an_mlp_compiles_whole(device, kind):
    mlp, x = MLPS[kind][0]().to(device), torch.randn(3, 8, device=device)
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))


def test_linear_cross_entropy_passes_its_options(device):
    head, x, target = (
        nn.LinearCrossEntropy(8, 5).to(device),
        torch.randn(6, 8, device=device),
        torch.randint(5, (6,), device=device),
    )
    torch.testing.assert_close(
        head(x, target, reduction="none"), torch.nn.functional.cross_entropy(head(x), target, reduction="none")
    )


@pytest.mark.parametrize("position", [256, 257, 131071])
def test_rotary_angles_survive_half_precision(device, position):
    rotary = nn.RotaryEmbedding(2, 131072).to(device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        turned = rotary(torch.tensor([[[[1.0, 0.0]]]], device=device), start=position)
    assert turned.flatten().tolist() == pytest.approx([math.cos(position), math.sin(position)], abs=1e-6)


def test_rotary_tables_survive_to_empty():
    with torch.device("meta"):
        rotary = nn.RotaryEmbedding(8, 16)
    assert torch.equal(rotary.to_empty(device="cpu").cos, nn.RotaryEmbedding(8, 16).cos)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.RotaryEmbedding(7, 16), "size is 7"),
        (lambda: nn.RotaryEmbedding(8, 16)(torch.ones(1, 4, 1, 8), start=13), r"positions is \(13, 17\)"),
        (lambda: nn.SelfAttention(10, 3), "heads is 3"),
        (lambda: nn.SelfAttention(12, 3, kv_heads=2), "kv_heads is 2"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
