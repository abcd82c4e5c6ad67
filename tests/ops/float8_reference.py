"""The FP8 recipes in float64, independent of fastops, and how close a result must come to them."""

import torch

RECIPES = ["tensorwise", "rowwise"]


def rounded(x, recipe):
    """A matrix whose rows are to be multiplied, as e4m3 holds it."""
    x = x.double()
    if x.numel() == 0:
        return x
    amax = x.abs().amax(1, keepdim=True) if recipe == "rowwise" else x.abs().max()
    mantissa, exponent = torch.frexp(amax / 448)
    scale = (2.0 ** (exponent - (mantissa == 0.5).int()).double().cpu()).to(x.device)  # CUDA's power is not exact.
    return (x / scale).float().to(torch.float8_e4m3fn).double() * scale


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe, dtype):
        ctx.operands, ctx.settings = (x.to(dtype), weight), (recipe, dtype)
        return rounded(x.to(dtype), recipe) @ rounded(weight, recipe).T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), (recipe, dtype) = ctx.operands, ctx.settings
        grad = grad.to(dtype)
        grad_x = rounded(grad, recipe) @ rounded(weight.T, recipe).T
        return grad_x, rounded(grad.T, recipe) @ rounded(x.T, recipe).T, None, None


def linear(x, weight, bias, recipe, dtype):
    """Activations pass through `dtype` on their way to e4m3. Without a recipe it is exact."""
    rows = x.flatten(0, -2)
    y = _Product.apply(rows, weight, recipe, dtype) if recipe else rows @ weight.T
    return y.view(*x.shape[:-1], len(weight)) + (0 if bias is None else bias)


def distance(x, exact):
    x, exact = x.detach().double().cpu(), exact.detach().double().cpu()
    return float((x - exact).norm() / exact.norm())


def assert_same_product(ours, expected):
    """Of the same e4m3 operands: apart by the result's rounding, and by a few dozen sums of 14 bits."""
    assert ours.shape == expected.shape
    allowed = torch.finfo(ours.dtype).eps + 2**-8
    ours, expected = ours.detach().double().cpu(), expected.detach().double().cpu()
    if expected.numel():
        assert (ours - expected).abs().max() <= allowed * expected.abs().max()
        sizes = expected.norm(dim=-1)
        assert ((ours - expected).norm(dim=-1) <= allowed * (sizes + sizes.median())).all()
