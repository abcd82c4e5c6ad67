"""PyTorch's own samples for the namesakes of our ops, which hold the odd cases that its users have met."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from tests.missing import skip_except_in_ci

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using padding='same'")]
NAMES = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "group_norm"]
SAVE_SAMPLES = f"""
import sys, torch
from torch.testing._internal.common_methods_invocations import op_db

infos = {{info.name.removeprefix("nn.functional."): info for info in op_db}}
made = {{name: infos[name].sample_inputs("cpu", torch.float64, requires_grad=True) for name in {NAMES}}}
torch.save({{name: [((s.input, *s.args), s.kwargs) for s in samples] for name, samples in made.items()}}, sys.argv[1])
"""


@pytest.fixture(scope="module")
def samples_file(tmp_path_factory):
    """From a process of their own, since importing torch's test helpers freezes its backends' switches."""
    if not importlib.util.find_spec("expecttest"):
        skip_except_in_ci("torch's samples need expecttest")
    path = tmp_path_factory.mktemp("opinfo") / "samples.pt"
    subprocess.run([sys.executable, "-c", SAVE_SAMPLES, path], check=True)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_samples(backend, samples_file, name):
    samples = torch.load(samples_file, map_location=backend.device)[name]
    assert len(samples) > 3
    for args, kwargs in samples:
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        ours, theirs = (getattr(module, name)(*args, **kwargs) for module in (F, T))
        upstream = torch.randn_like(theirs)
        results = [(y, *torch.autograd.grad(y, inputs, upstream)) for y in (ours, theirs)]
        # The operands are near 1, and some gradients cancel to nearly nothing.
        torch.testing.assert_close(*results, rtol=1e-11, atol=1e-12)
