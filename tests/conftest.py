"""The backends. A test that takes `backend` runs on all three; `kernels` and `gpu` take fewer."""

from dataclasses import dataclass

import pytest
import torch

from fastops.ops.blocks import transformer_block
from fastops.ops.core.registry import Operator
from fastops.patching import speed
from tests import emulator, gpu_record
from tests.missing import skip_except_in_ci

pytest.register_assert_rewrite("tests.tolerance")


@dataclass
class Backend:
    name: str
    # An emulated op with no binding would pass on its plain implementation, so a test must launch a kernel.
    must_launch: bool = True

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the slow tests; naming a file or a folder does too")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: sweeps, compiles, installs, downloads or starts other programs")
    torch.backends.cudnn.allow_tf32 = False  # for us and for the peer; a test of TF32 switches it on
    speed.DEVICES = ()  # Most patched models here are in float64, and must still reach our kernels.
    config.addinivalue_line("markers", "float8: on a GPU, needs one with FP8")
    for name in ("cpu", "emulator", "cuda"):
        config.addinivalue_line("markers", f"{name}: runs on the {name} backend")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    else:
        config.pluginmanager.register(gpu_record.Recorder(config))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.option.slow and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # Loading the emulator takes over CPU tensors for the rest of the process, so its tests go last.
    items.sort(key=lambda item: item.get_closest_marker("emulator") is not None)


def _run_on(request, monkeypatch):
    backend = Backend(request.param)
    torch.manual_seed(0)
    if backend.name == "cpu":
        assert not emulator.is_loaded(), "a cpu test ran after an emulator test, in the same process"
        yield backend
    elif backend.name == "emulator":
        if reason := emulator.why_unavailable():
            skip_except_in_ci(reason)
        emulator.load()
        before = emulator.launches()
        yield backend
        assert emulator.launches() > before or not backend.must_launch
    else:
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        if request.node.get_closest_marker("float8") and torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("this GPU has no FP8")
        families, dispatch = set(), Operator.run
        monkeypatch.setattr(Operator, "run", lambda op, *args: (families.add(op.family), dispatch(op, *args))[1])
        _poison_free_memory()
        yield backend
        torch.cuda.synchronize()
        _release_large_cache()
        request.node.user_properties.append(("gpu", [torch.cuda.get_device_name(), sorted(families - {None})]))


def _release_large_cache():
    """Workers share the GPU, and one that has run out of tests would keep its memory to the end."""
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


def _poison_free_memory():
    """Leaves NaN in both pools of the caching allocator, so that an element which no kernel writes shows."""
    _release_large_cache()
    blocks = [torch.full((size,), -1, dtype=torch.int8, device="cuda") for size in [1 << 19] * 8 + [1 << 26]]
    del blocks


def _backends(*names):
    return pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in names])


@_backends("cpu", "emulator", "cuda")
def backend(request, monkeypatch):
    yield from _run_on(request, monkeypatch)


@_backends("emulator", "cuda")
def kernels(request, monkeypatch):
    yield from _run_on(request, monkeypatch)


@_backends("cpu", "cuda")
def device(request, monkeypatch):
    """For what concerns Python and torch, rather than the kernels."""
    for backend in _run_on(request, monkeypatch):
        yield backend.device


@pytest.fixture(params=["small", "large"])
def any_block_size(request, monkeypatch):
    """Has a transformer block take its input for either, since it saves less of a large one."""
    monkeypatch.setattr(transformer_block, "SMALL_INPUT", 0 if request.param == "large" else 2**40)


@_backends("cuda")
def gpu(request, monkeypatch):
    yield from _run_on(request, monkeypatch)
