"""What the case table does not ask of convolution: formats, moments, guards and size."""

import pytest
import torch
from torch.nn import functional as T

from fastops import functional as F
from fastops import nn
from fastops.ops.image.conv import conv2d_with_moments
from fastops.ops.image.conv_kernels import conv_backward, conv_forward
from tests.cases import conv as cases
from tests.ops.comparison import DTYPES, assert_matches_reference, dtype_name

FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
every_path = pytest.mark.parametrize("path", ["sm90", "sm80", "simt"])


def merged(moments):
    """The count, mean and variance of all the parts together."""
    counts, means, deviations = moments.double().unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    return count, mean, (deviations + counts * (means - mean).square()).sum(0) / count


@pytest.mark.parametrize("of_weight", FORMATS)
@pytest.mark.parametrize("of_input", FORMATS)
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 1), (8, 8)])
def test_formats_are_torch_s_and_change_no_value(backend, channels, groups, of_input, of_weight):
    tensors, _ = cases.layer((2, channels, 5, 6), 8, (3, 3), False, groups=groups).make(torch.bfloat16, backend.device)
    x, weight = (
        t.detach().clone(memory_format=FORMATS[name]).requires_grad_()
        for t, name in zip(tensors, (of_input, of_weight), strict=True)
    )
    y, plain = (F.conv2d(*operands, groups=groups) for operands in ((x, weight), tensors))
    assert y.stride() == T.conv2d(x.cpu().float(), weight.cpu().float(), groups=groups).stride()
    grad = torch.randn_like(plain)
    grad_x, grad_weight = torch.autograd.grad(y, (x, weight), grad)
    assert grad_weight.stride() == weight.stride() or weight.is_contiguous()
    torch.testing.assert_close((y, grad_x, grad_weight), (plain, *torch.autograd.grad(plain, tensors, grad)))


@pytest.mark.parametrize("of_weight", FORMATS)
@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("channels", [(64, 256), (259, 67)], ids=str)
def test_a_wide_pointwise_layer_takes_its_gradients_from_the_gemm(backend, monkeypatch, channels, frozen, of_weight):
    monkeypatch.setattr(conv_backward, "run", None)
    tensors, _ = cases.layer((3, channels[0], 5, 4), channels[1], (1, 1)).make(torch.bfloat16, backend.device)
    formats = (torch.channels_last, FORMATS[of_weight], torch.contiguous_format)
    tensors = [x.detach().clone(memory_format=formats[i]).requires_grad_(i != frozen) for i, x in enumerate(tensors)]
    assert_matches_reference(F.conv2d, T.conv2d, tensors)
    trained, y = [x for x in tensors if x.requires_grad], F.conv2d(*tensors)
    assert [x.stride() for x in torch.autograd.grad(y, trained, y)] == [x.stride() for x in trained]


MOMENT_LAYERS = {
    "ragged": ((3, 8, 9, 11), 20, (3, 3), 1),
    "wide": ((4, 8, 16, 29), 120, (1, 15), 1),
    "stem": ((2, 3, 9, 8), 8, (3, 3), 1),
    "grouped": ((2, 8, 5, 5), 10, (2, 2), 2),
}


@pytest.mark.parametrize(
    ("path", "dtype"),
    [*[("sm90", dtype) for dtype in DTYPES], ("sm80", torch.float16), ("tf32", torch.float32)],
    ids=dtype_name,
)
@pytest.mark.parametrize("name", MOMENT_LAYERS)
def test_moments_are_those_of_the_output(backend, monkeypatch, name, path, dtype):
    monkeypatch.setenv("FASTOPS_PATH", "sm90" if path == "tf32" else path)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", path == "tf32")
    shape, filters, kernel, groups = MOMENT_LAYERS[name]
    (x, weight, bias), _ = cases.layer(shape, filters, kernel, groups=groups).make(dtype, backend.device)
    # Under this mean, the variance from sums of y and y^2 would be off by a thousandth.
    y, moments = conv2d_with_moments(x, weight, bias + 100, 1, 0, 1, groups)
    assert torch.equal(y, F.conv2d(x, weight, bias + 100, groups=groups))
    assert y.requires_grad and not moments.requires_grad
    assert moments.is_contiguous() and moments.dtype == torch.promote_types(dtype, torch.float32)
    variance, mean = torch.var_mean(y.detach().double(), (0, 2, 3), correction=0)
    expected = (torch.full_like(mean, y[:, 0].numel()), mean, variance)
    torch.testing.assert_close(merged(moments), expected, rtol=1e-12 if dtype == torch.float64 else 2e-5, atol=0)


@every_path
def test_moments_of_many_patches(gpu, monkeypatch, path):
    monkeypatch.setenv("FASTOPS_PATH", path)
    (x, weight), _ = cases.layer((67, 64, 55, 57), 192, (3, 3), False).make(torch.bfloat16, "cuda")
    y, moments = conv2d_with_moments(x, weight, None, 1, 1, 1, 1)
    variance, mean = torch.var_mean(y.detach().double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(
        merged(moments), (torch.full_like(mean, 67 * 55 * 57), mean, variance), rtol=1e-5, atol=1e-5
    )


def test_moments_under_compile(device):
    torch.compiler.reset()
    (x, weight), _ = cases.layer((2, 8, 5, 6), 8, (3, 3), False).make(torch.float32, device)
    arguments = (x.contiguous(memory_format=torch.channels_last).detach(), weight, None, (2, 1), 1, 1, 1)
    compiled = torch.compile(conv2d_with_moments, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), conv2d_with_moments(*arguments), rtol=0, atol=0, check_stride=True)


def test_moments_of_depthwise_and_empty_layers(backend):
    x, weight = torch.randn(2, 4, 3, 3, device=backend.device), torch.randn(4, 1, 1, 1, device=backend.device)
    assert conv2d_with_moments(x, weight, None, 1, 0, 1, 4)[1] is None
    assert conv2d_with_moments(x, weight.repeat(2, 1, 1, 1), None, 1, 0, 1, 4)[1] is None
    moments = conv2d_with_moments(x[:0, :1], weight, None, 1, 0, 1, 1)[1]
    assert len(moments) > 0 and moments.eq(0).all()


@every_path
@pytest.mark.parametrize("groups", [1, 2, 4, 12])
def test_nan_reaches_only_the_outputs_that_read_it(kernels, monkeypatch, path, groups):
    monkeypatch.setenv("FASTOPS_PATH", path)
    (x, weight), _ = cases.layer((2, 12, 7, 7), 12, (2, 2), False, groups=groups).make(torch.bfloat16, kernels.device)
    x.detach()[1, 6, 3, 0] = torch.nan
    expected = T.conv2d(x.isnan().cpu().float(), torch.ones(weight.shape), padding=1, groups=groups) > 0
    assert torch.equal(F.conv2d(x, weight, padding=1, groups=groups).isnan().cpu(), expected)


@every_path
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_infinity_stays_in_its_group_when_groups_are_merged(kernels, monkeypatch, path, name):
    monkeypatch.setenv("FASTOPS_PATH", path)
    x, weight, bias = (torch.randint(1, 4, shape).float() for shape in ((2, 32, 6, 6), (32, 4, 3, 3), (32,)))
    x[1, 9, 2, 3] = torch.inf
    expected = getattr(T, name)(x.double(), weight.double(), bias.double(), stride=2, groups=8)
    y = getattr(F, name)(*[each.to(kernels.device, torch.float16) for each in (x, weight, bias)], stride=2, groups=8)
    assert expected.isinf().any() and torch.equal(y.double().cpu(), expected)


def test_a_transposed_layer_gives_the_bias_where_no_tap_lands(backend):
    x, weight, bias = (torch.ones(shape, device=backend.device) for shape in ((1, 1, 4, 4), (1, 1, 2, 2), (1,)))
    lands = torch.tensor([1, 1, 0] * 4 + [0], device=backend.device)
    y = F.conv_transpose2d(x, weight, 5 * bias, stride=3, output_padding=2)
    assert torch.equal(y[0, 0], 5.0 + lands[:, None] * lands)


def test_a_transposed_module_takes_the_size_of_its_output(device):
    ours, stock = (module.ConvTranspose2d(4, 6, 3, 2, 1, device=device) for module in (nn, torch.nn))
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 4, 5, 5, device=device)
    torch.testing.assert_close(ours(x, output_size=(10, 9)), stock(x, output_size=(10, 9)))


def test_float32_follows_cudnn_s_switch(kernels, monkeypatch):
    x, weight = torch.full((1, 8, 2, 2), 1 + 2**-14), torch.eye(8).view(8, 8, 1, 1)
    x, weight = x.to(kernels.device), weight.to(kernels.device)
    assert torch.equal(F.conv2d(x, weight), x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert torch.equal(F.conv2d(x, weight), torch.ones_like(x))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert torch.equal(F.conv2d(x, weight), x)


@every_path
@pytest.mark.parametrize("groups", [1, 8])
def test_gradients_are_rounded_once(kernels, monkeypatch, path, groups):
    """A bfloat16 sum of ones stops at 256, and a float32 weight must get the unrounded count."""
    monkeypatch.setenv("FASTOPS_PATH", path)
    module = nn.Conv2d(8, 8, 1, groups=groups, device=kernels.device)
    with torch.autocast(kernels.device, torch.bfloat16):
        module(torch.ones(3, 8, 19, 21, device=kernels.device)).sum().backward()
    assert module.weight.grad.eq(3 * 19 * 21).all() and module.bias.grad.eq(3 * 19 * 21).all()


def test_a_direct_call_is_guarded(kernels):
    kernels.must_launch = False
    x, weight = torch.zeros(1, 8, 4, 4, device=kernels.device), torch.zeros(8, 8, 3, 3, device=kernels.device)
    options = ([1, 1], [0, 0, 0, 0], [1, 1], 1, False, False, False)
    with pytest.raises((ValueError, RuntimeError), match="channels that agree"):
        conv_forward(x[:, :4], weight, None, False, *options)
    with pytest.raises((ValueError, RuntimeError), match="in range"):
        conv_forward(x, weight, None, False, [0, 1], *options[1:])
    with pytest.raises((ValueError, RuntimeError), match="a gradient like the output"):
        conv_backward(x, x, weight, weight, True, True, None, *options)


@pytest.mark.parametrize("module", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_other_padding_modes_are_refused(module):
    with pytest.raises(ValueError, match=f"{module.__name__}: padding_mode is 'reflect'"):
        module(2, 2, 3, padding=1, padding_mode="reflect")(torch.zeros(2, 2, 4))


@every_path
@pytest.mark.parametrize("sample", cases.CASES[0].large)
def test_repeats_bit_for_bit(gpu, monkeypatch, path, sample):
    monkeypatch.setenv("FASTOPS_PATH", path)
    tensors, call = sample.make(torch.bfloat16, "cuda")

    def results():
        y = call(F.conv2d, *tensors)
        return y, *torch.autograd.grad(y, tensors, y)

    torch.testing.assert_close([results() for _ in range(10)], [results()] * 10, rtol=0, atol=0)


def test_over_two_billion_elements(gpu, monkeypatch):
    """One test, so that parallel workers never hold several such tensors at once."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    half = {"dtype": torch.float16, "device": "cuda"}
    assert F.conv2d(torch.ones(1, 513, 2048, 2048, **half), torch.ones(1, 513, 1, 1, **half)).eq(513).all()

    for path, channels, groups in [("sm90", 64, 1), ("sm80", 64, 1), ("sm90", 64, 64), ("sm90", 3, 1)]:
        monkeypatch.setenv("FASTOPS_PATH", path)
        # Only the last image is not zero, so alone it gives the same gradient of the weight.
        x = torch.zeros((1 << 13) + 1, 64, 64, channels, **half).permute(0, 3, 1, 2)
        x[-1].normal_()
        weight = torch.randn(64, channels // groups, 3, 3, **half).div_(32).requires_grad_()
        results = []
        for images in (x.requires_grad_(), x.detach()[-1:].requires_grad_()):
            y = F.conv2d(images, weight, padding=1, groups=groups)
            grad_x, grad_weight = torch.autograd.grad(y, (images, weight), y)
            results.append((y[-1].clone(), grad_x[-1].clone(), grad_weight))
            del y, grad_x
        torch.testing.assert_close(*results, rtol=0.01, atol=0.01, msg=f"{path}, {channels} channels, {groups} groups")
        assert all(result.any() for result in results[0])


def test_a_bias_gradient_that_cancels_keeps_its_last_place(kernels):
    x, weight = torch.ones(1, 1, 30, 50, device=kernels.device), torch.ones(1, 1, 1, 1, device=kernels.device)
    bias, grad = torch.zeros(1, device=kernels.device, requires_grad=True), torch.ones_like(x)
    grad[..., 0, 0], grad[..., -1, -1] = 2.0**26, -(2.0**26)
    assert torch.autograd.grad(F.conv2d(x, weight, bias), bias, grad)[0].item() == 1498
