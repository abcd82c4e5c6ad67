"""Where PyTorch's kernels are faster, a patched layer runs those, and says why."""

import pytest
import torch
from torch import nn

import fastops
from fastops.patching import speed
from tests.patching.calls import our_nodes
from tests.patching.comparison import falls_back, patched_copy

IN_FLOAT64, WITHOUT_TF32 = "PyTorch is faster in float64", "cuDNN is faster in float32 without TF32"


@pytest.fixture(autouse=True)
def races(device, monkeypatch):
    monkeypatch.setattr(speed, "DEVICES", (device,))


def test_float64_stays_with_pytorch(device):
    stock = nn.TransformerEncoderLayer(8, 2, 16, 0.0, device=device, dtype=torch.float64)
    model, x = patched_copy(stock), torch.randn(3, 2, 8, device=device, dtype=torch.float64)
    assert IN_FLOAT64 in fastops.patch(model, strict=True).on_pytorch["linear1"]
    with pytest.warns(fastops.FallbackWarning, match=IN_FLOAT64):
        y = model(x)
    assert not our_nodes(y) and torch.equal(y, stock(x))
    with falls_back():
        assert our_nodes(model.float()(x.float()))


def test_a_convolution_stays_with_cudnn_only_in_exact_float32(device, monkeypatch):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)).to(device)
    x = torch.randn(2, 8, 5, 5, device=device)
    report = fastops.patch(model)
    assert WITHOUT_TF32 in report.on_pytorch["0"] and "2" not in report.on_pytorch
    with pytest.warns(fastops.FallbackWarning, match=WITHOUT_TF32):
        assert not our_nodes(model[0](x)) and "FastopsConvChainBackward" not in our_nodes(model(x))
    with torch.autocast(device, torch.bfloat16):
        assert "FastopsConvChainBackward" in our_nodes(model(x))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert "FastopsConvChainBackward" in our_nodes(model(x))
