import re
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cnn_twin import plain_twin
from fastops import functional as F
from fastops import optim
from fastops.data import ImageBatches
from fastops.models import CifarResNet, ResNet, SmallCNN, resnet18, resnet50

# How to make a narrow version of each model, and the shape of a batch for it.
TINY = {
    "small": (partial(SmallCNN, width=8, image_size=12), (4, 1, 12, 12)),
    "cifar": (partial(CifarResNet, width=2), (2, 3, 32, 32)),
    "basic": (partial(ResNet, (2, 1, 1, 1), bottleneck=False, num_classes=10, width=4), (4, 3, 36, 33)),
    "bottleneck": (partial(ResNet, (2, 1, 1, 1), bottleneck=True, num_classes=10, width=2), (4, 3, 36, 33)),
}
every_model = pytest.mark.parametrize("name", TINY)


def tiny(name, device, dtype=torch.float32):
    make, shape = TINY[name]
    return (
        make().to(device, dtype),
        torch.randn(shape, device=device, dtype=dtype),
        torch.randint(10, shape[:1], device=device),
    )


def results(model, images, labels):
    logits = model(images)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    state = [buffer.clone() for name, buffer in model.named_buffers() if "logit_scale" not in name]
    return logits, torch.autograd.grad(loss, list(model.parameters())), state


def train_step(model, optimizer, images, labels, autocast=True):
    with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
        loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@every_model
def test_equals_its_plain_twin(backend, name):
    model, *batch = tiny(name, backend.device, torch.float64)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    twin = plain_twin(model)
    torch.testing.assert_close(results(model, *batch), results(twin, *batch))
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(batch[0]), twin.eval()(batch[0]))


@every_model
def test_overfits_one_batch(device, name):
    model, *batch = tiny(name, device)
    optimizer = optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = [train_step(model, optimizer, *batch, autocast=device == "cuda").item() for _ in range(30)]
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize("name", ["small", "basic"])
def test_compiles_whole(device, name):
    torch.compiler.reset()
    model, *batch = tiny(name, device, torch.float64)
    twin = plain_twin(model)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    torch.testing.assert_close(results(compiled, *batch), results(twin, *batch))


@every_model
def test_a_step_leaves_no_arithmetic_to_torch(device, name):
    """Needs no profiler, so it also holds without a GPU. A gradient sum or a change of layout would show."""
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "aten" and not op.is_view:
                seen.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    model, *batch = tiny(name, device)
    step = partial(train_step, model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9), *batch)
    step()
    with Recorder():
        step()
    assert seen - {"new_empty", "promote_types"} == {"ones_like"}


@pytest.mark.parametrize(("make", "side"), [(SmallCNN, 28), (CifarResNet, 32), (resnet50, 224)])
def test_a_step_runs_only_our_kernels(gpu, make, side):
    model = make().cuda()
    images = torch.randint(256, (32, 1 if make is SmallCNN else 3, side, side), dtype=torch.uint8)
    batches = iter(ImageBatches(images, torch.arange(32) % 10, 16, crop_padding=2, flip=True, device="cuda"))
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    train_step(model, optimizer, *next(batches))
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profile:
        train_step(model, optimizer, *next(batches))
        torch.cuda.synchronize()
    names = [kernel.name for event in profile.events() for kernel in event.kernels]
    foreign = [name for name in names if not re.match(r"(void )?fastops::|Memset|Memcpy", name)]
    assert len(names) > 20 and len(foreign) == 1 and "FillFunctor" in foreign[0], foreign  # the loss's gradient of 1


def test_a_captured_step_equals_eager_steps(gpu):
    states = []
    for captured in (False, True):
        torch.manual_seed(0)
        model, *batch = tiny("bottleneck", "cuda")
        step = partial(train_step, model, optim.SGD(model.parameters(), lr=0.01, momentum=0.9), *batch)
        step()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        step(), step()
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("watched", ["layer1", "layer1.0", "layer1.1.bn2", "layer2.0", "layer3.0.conv1"])
def test_a_hook_sees_a_plain_tensor_with_its_whole_gradient(device, watched):
    model, *batch = tiny("basic", device, torch.float64)
    twin, seen = plain_twin(model), []
    model.get_submodule(watched).register_forward_hook(lambda module, args, y: seen.extend([*args, y]))
    torch.testing.assert_close(results(model, *batch), results(twin, *batch))
    assert [type(tensor) for tensor in seen] == [torch.Tensor] * 2


def test_children_in_turn_are_the_backbone(device):
    model, images, _ = tiny("bottleneck", device, torch.float64)
    *body, head = model.children()
    torch.testing.assert_close(head(torch.nn.Sequential(*body)(images).flatten(1)), model(images))


@pytest.mark.parametrize(("make", "size"), [(resnet18, 11_689_512), (resnet50, 25_557_032), (CifarResNet, 6_573_120)])
def test_sizes(make, size):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in make().parameters()) == size


@pytest.mark.parametrize("make", [resnet18, resnet50])
def test_takes_the_weights_of_torchvision(device, make):
    stock = getattr(pytest.importorskip("torchvision.models"), make.__name__)().to(device, torch.float64)
    images = torch.randn(2, 3, 40, 40, device=device, dtype=torch.float64)
    stock(images)  # moves the running statistics
    model = make().to(device, torch.float64)
    model.load_state_dict(stock.state_dict())
    assert list(model.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(model.eval()(images), stock.eval()(images))


@every_model
def test_a_wrong_shape_is_refused(name):
    model, images, _ = tiny(name, "cpu")
    with pytest.raises(ValueError, match=r"the shape of images is \(\d+, \d+, \d+\); expected \[batch, "):
        model(images[0])


@pytest.mark.parametrize("depths", [(1, 1, 1), (1, 1, 1, 1, 1), (1, 1, 1, 0)])
def test_a_resnet_has_four_stages_with_blocks(depths):
    with pytest.raises(ValueError, match=r"depths is .*; expected four positive integers"):
        ResNet(depths, bottleneck=False, width=4)
