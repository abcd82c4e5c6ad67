"""Convolution against torch on every path: the tiles of the Hopper kernels, and a seeded sweep of arguments."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional as T
from torch.utils._python_dispatch import TorchDispatchMode

from fastops import functional as F
from tests.cases.conv import draw_layer, layer
from tests.ops.comparison import HALF_DTYPES, LAYOUTS, assert_matches_reference

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
GROUP_SIZE = 12

# The emulator has few multiprocessors, so there these sizes reach the tiles that they name. On a GPU it takes the
# case table's large samples to reach the wide one.
TILES = {
    "wide, several patches each": layer((7, 8, 16, 30), 120, (1, 15)),
    "wide, sharing x": layer((2, 8, 15, 29), 200, (1, 15)),
    "wide, sharing w": layer((4, 8, 15, 30), 128, (1, 15)),
    "wide, transposed": layer((4, 128, 15, 15), 8, (1, 15), padding=(0, 7)),
    "plain gradient, sharing x": layer((2, 72, 15, 15), 256, (2, 2), padding=1),
    "sliding gradient, sharing x": layer((21, 8, 8, 8), 128, (3, 3), padding=1),
    "gradient, two consumers and a ragged tile": layer((3, 100, 6, 7), 136, (1, 3)),
    "narrow, sharing w": layer((12, 8, 16, 16), 16, (1, 2)),
    "narrow, several patches each": layer((9, 8, 16, 16), 16, (3, 1), padding=(1, 0)),
    "three taps in a stage": layer((3, 72, 8, 8), 72, (3, 3), padding=1),
    "two taps in a stage": layer((1, 8, 17, 16), 8, (4, 2), padding=(2, 0)),
    "dilated halo": layer((2, 8, 16, 8), 8, (3, 3), padding=(2, 3), dilation=(2, 3)),
    "halo with a stride across": layer((2, 8, 8, 16), 8, (3, 3), padding=1, stride=(1, 2)),
    "images make up the patch": layer((70, 8, 3, 3), 8, (3, 3), padding=1),
    "every phase of a stride": layer((2, 16, 13, 14), 24, (3, 3), padding=1, stride=2),
    "longest box": layer((1, 8, 2, 600), 8, (1, 3), stride=(1, 8)),
    "stride beyond TMA": layer((1, 8, 2, 40), 8, (1, 3), stride=(1, 9)),
    "patch embedding": layer((2, 3, 32, 32), 16, (16, 16), stride=16),
    "padding beyond the kernel": layer((1, 3, 4, 5), 8, (3, 3), padding=(7, 4), stride=(2, 3)),
    "groups that end inside a box": layer((2, 72, 6, 7), 120, (3, 3), padding=1, groups=3),
    "groups, sharing x": layer((2, 144, 5, 5), 512, (2, 2), groups=2),
    "groups, merged into several": layer((2, 192, 5, 5), 192, (3, 3), padding=1, stride=2, groups=24),
    "planes, sliding gradient": layer((2, 72, 3, 8, 8), 16, (3, 3, 3), padding=1),
    "planes, sharing x": layer(
        (2, 16, 5, 4, 4), 256, (2, 2, 2), stride=(2, 1, 1), padding=(2, 0, 0), dilation=(3, 1, 1)
    ),
    "depthwise, two tiles of channels": layer((2, 264, 5, 3), 264, (5, 4), padding=2, groups=264),
}


def channels_last(x):
    dim = -4 if x.dim() == 5 else -3
    return x.movedim(dim, -1).contiguous().movedim(-1, dim) if x.dim() >= 3 else x


def check(sample, dtype, device, lay_out=channels_last, name="conv2d"):
    tensors, call = sample.make(dtype, device)
    assert_matches_reference(partial(call, getattr(F, name)), partial(call, getattr(T, name)), tensors, lay_out)


class Products(TorchDispatchMode):
    """Gives the float32 peer a known precision. The CPU has no TF32, and cuDNN takes it when it likes."""

    def __init__(self, in_tf32):
        super().__init__()
        self.in_tf32 = in_tf32

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operands = {"convolution": 2, "convolution_backward": 3}.get(func.overloadpacket.__name__)
        if not operands or args[0].dtype != torch.float32:
            return func(*args, **(kwargs or {}))
        if self.in_tf32:
            rounded = [((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in args[:operands]]
            args = (*rounded, *args[operands:])
        with torch.backends.cudnn.flags(enabled=False):
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", TILES)
def test_tiles(kernels, name):
    check(TILES[name], torch.bfloat16, kernels.device, name="conv3d" if "planes" in name else "conv2d")


@pytest.mark.parametrize("name", TILES)
def test_tiles_in_tf32(kernels, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with Products(in_tf32=True):
        check(TILES[name], torch.float32, kernels.device, name="conv3d" if "planes" in name else "conv2d")


def sweep(device, path, seed, longest, monkeypatch):
    is_tf32 = path.endswith("tf32")
    monkeypatch.setenv("FASTOPS_PATH", path[:4])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_tf32)
    rng = random.Random(f"{path} {seed}")
    dtypes = [torch.bfloat16, torch.float32, torch.float64] if path == "simt" else HALF_DTYPES

    def any_layout(x):
        return rng.choice([*LAYOUTS, *[channels_last] * 4, torch.clone])(x)

    for _ in range(GROUP_SIZE):
        name = rng.choice(["conv1d", *["conv2d"] * 3, "conv3d", "conv_transpose1d", "conv_transpose2d"])
        sample = draw_layer(rng, int(name[-2]), longest, "transpose" in name)
        with Products(in_tf32=is_tf32):
            check(sample, torch.float32 if is_tf32 else rng.choice(dtypes), device, any_layout, name)


every_path = pytest.mark.parametrize("path", ["sm90", "sm80", "sm90_tf32", "sm80_tf32", "simt"])


@every_path
@pytest.mark.parametrize("seed", range(3))
def test_sweep(kernels, path, seed, monkeypatch):
    sweep(kernels.device, path, seed, 7, monkeypatch)


@every_path
@pytest.mark.parametrize("seed", range(3, 8))
def test_long_sweep(gpu, path, seed, monkeypatch):
    sweep("cuda", path, seed, 40, monkeypatch)
