import collections
import contextlib
import itertools

import pytest
import torch
from torch.nn import functional as T
from torch.utils.data import DataLoader

from fastops.data import ImageBatches, Prefetcher
from fastops.ops.image.augment import augmented_batch
from tests.ops.comparison import DTYPES, dtype_name

MEAN, STD = (0.5, 0.25, 0.125), (0.2, 0.3, 0.4)


def data(count, device="cpu"):
    return torch.randint(256, (count, 3, 5, 7), dtype=torch.uint8, device=device), torch.arange(count, device=device)


def normalised(images):
    mean, std = (
        torch.tensor(values, dtype=torch.float64, device=images.device)[:, None, None] for values in (MEAN, STD)
    )
    return (images.double() / 255 - mean) / std


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_normalises_in_order(backend, dtype):
    images, labels = data(10, backend.device)
    images = images.contiguous(memory_format=torch.channels_last)[:, :, 1:]
    batches = list(ImageBatches(images, labels.int(), 4, mean=MEAN, std=STD, dtype=dtype))
    torch.testing.assert_close(batches, list(zip(normalised(images).to(dtype).split(4), labels.split(4), strict=True)))
    assert batches[0][0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("flip", [False, True])
def test_crops_and_flips_evenly(backend, flip):
    images, labels = data(900, backend.device)
    ((batch, _),) = ImageBatches(images, labels, 900, mean=MEAN, std=STD, crop_padding=1, flip=flip)
    padded = normalised(T.pad(images, (1, 1, 1, 1)))
    crops = [padded[..., row : row + 5, col : col + 7] for row, col in itertools.product(range(3), repeat=2)]
    crops += [crop.flip(-1) for crop in crops if flip]
    matches = torch.stack([(crop - batch).abs().amax((1, 2, 3)) < 1e-5 for crop in crops])
    assert matches.sum(0).eq(1).all()
    expected = 900 / len(crops)
    assert (matches.sum(1) - expected).abs().max() < 4 * expected**0.5


def test_the_kernel_draws_what_the_plain_implementation_does(kernels):
    images, labels = data(40, kernels.device)
    statistics, seed = torch.rand(2, 3, device=kernels.device) + 0.5, labels.new_tensor([2**62 + 12345])
    arguments = (images, labels, labels.flip(0)[::3], *statistics, seed, 3, True, torch.float32)
    torch.testing.assert_close(augmented_batch(*arguments), augmented_batch.body(*arguments))


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [8, 8, 4]), (True, [8, 8])])
def test_each_epoch_shuffles_anew_and_a_seed_repeats_it(device, drop_last, sizes):
    images, labels = data(20)
    batches = ImageBatches(images, labels, 8, shuffle=True, drop_last=drop_last, device=device)
    torch.manual_seed(3)
    first, second = list(batches), list(batches)
    assert [len(taken) for _, taken in first] == sizes and len(batches) == len(sizes)
    assert len(torch.cat([taken for _, taken in first]).unique()) == sum(sizes)
    assert not torch.equal(first[0][1], second[0][1])
    torch.testing.assert_close(first[0][0], images.to(device)[first[0][1]] / 255)
    torch.manual_seed(3)
    torch.testing.assert_close(list(batches), first)


def test_a_device_of_zero_is_the_first_gpu():
    with contextlib.nullcontext() if torch.cuda.is_available() else pytest.raises((RuntimeError, AssertionError)):
        images = ImageBatches(*data(4), 2, device=0).images
    assert not torch.cuda.is_available() or images.device == torch.device("cuda:0")


def test_each_epoch_augments_anew(device):
    batches = ImageBatches(*data(20, device), 20, crop_padding=2)
    assert not torch.equal(next(iter(batches))[0], next(iter(batches))[0])


def test_an_epoch_never_waits_for_the_gpu(gpu):
    batches = ImageBatches(*data(20), 8, crop_padding=2, flip=True, shuffle=True, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"images": torch.rand(4, 3, 5, 7)}, TypeError, "images is torch.float32; expected a uint8 tensor"),
        ({"images": data(4)[0][:, 0]}, ValueError, r"shape of images is \(4, 5, 7\)"),
        ({"labels": torch.arange(3)}, ValueError, r"shape of labels is \(3,\); expected \(4,\)"),
        ({"labels": [0, 1, 2, 3]}, TypeError, "labels is of type list"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"crop_padding": 1.5}, ValueError, "crop_padding is 1.5"),
        ({"mean": (0.5, 0.5)}, ValueError, "one for each of the 3 channels"),
        ({"std": 0}, ValueError, "std is 0; expected a positive"),
        ({"dtype": torch.uint8}, TypeError, "dtype is torch.uint8"),
    ],
)
def test_bad_arguments(changes, error, message):
    images, labels = data(4)
    with pytest.raises(error, match=message):
        ImageBatches(**{"images": images, "labels": labels, "batch_size": 2, **changes})


def test_prefetcher_gives_a_loader_s_batches(device):
    loader = DataLoader([{"x": torch.randn(3), "pair": (index, "text")} for index in range(7)], batch_size=2)
    prefetcher = Prefetcher(loader, device)
    assert len(prefetcher) == 4
    for _ in range(2):
        for ours, batch in zip(prefetcher, loader, strict=True):
            torch.testing.assert_close(
                [ours["x"], ours["pair"][0]], [batch["x"].to(device), batch["pair"][0].to(device)]
            )
            assert ours["pair"][1] == batch["pair"][1]


def test_prefetcher_reaches_into_any_mapping_and_leaves_the_original():
    batch = collections.UserDict(ids=torch.ones(2))
    (moved,) = Prefetcher([batch], "meta")
    assert type(moved) is collections.UserDict and moved["ids"].is_meta and batch["ids"].is_cpu


def test_prefetcher_runs_one_ahead_and_loses_no_batch_to_an_error(device):
    events = []

    def loader():
        for index in range(3):
            events.append(f"load {index}")
            yield torch.tensor(index)
        raise OSError("a bad sample")

    with pytest.raises(OSError, match="a bad sample"):
        for batch in Prefetcher(loader(), device):
            events.append(f"use {int(batch)}")
    assert events == ["load 0", "load 1", "use 0", "load 2", "use 1", "use 2"]


@pytest.mark.parametrize("step_clocks", [0, 20_000_000])
def test_prefetched_batches_are_whole_beside_a_fast_or_a_slow_step(gpu, step_clocks):
    totals = []
    for batch in Prefetcher(torch.full((1 << 23,), index, dtype=torch.int32) for index in range(8)):
        torch.cuda._sleep(step_clocks)
        totals.append(batch.sum())
    assert torch.stack(totals).tolist() == [index << 23 for index in range(8)]
