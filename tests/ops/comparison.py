"""Runs an op and its reference on the same tensors, and compares values and gradients."""

import torch

from tests.tolerance import FORWARD_FACTOR, GRADIENT_FACTOR, assert_as_accurate

HALF_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*HALF_DTYPES, torch.float32, torch.float64]


def dtype_name(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def leaves(tensors, convert=lambda x: x):
    return [convert(x.detach()).requires_grad_(x.requires_grad) for x in tensors]


def to_double(x):
    return x.double() if x.is_floating_point() else x


def upstream_for(outputs):
    """Random, and away from zero for a scalar loss, so that it cannot hide an error."""
    return [torch.randn_like(y) if y.dim() else torch.full_like(y, 1.75) for y in as_tuple(outputs)]


def gradients(outputs, tensors, upstream):
    wanted = [x for x in tensors if x.requires_grad]
    pairs = [(y, g.to(y.dtype)) for y, g in zip(as_tuple(outputs), upstream, strict=True) if y.requires_grad]
    return torch.autograd.grad([y for y, _ in pairs], wanted, [g for _, g in pairs])


def assert_matches_reference(op, reference, tensors, lay_out=lambda x: x, lay_out_upstream=None):
    """`lay_out` changes the strides of what the op gets, and must keep the values."""
    ours_in, peer_in, exact_in = (
        leaves(tensors, lambda x: lay_out(x.clone())),
        leaves(tensors),
        leaves(tensors, to_double),
    )
    ours, peer, exact = as_tuple(op(*ours_in)), as_tuple(reference(*peer_in)), as_tuple(reference(*exact_in))
    upstream = [(lay_out_upstream or lay_out)(g) for g in upstream_for(peer)]
    pristine = [g.clone() for g in upstream]
    for index, (mine, theirs, truth) in enumerate(zip(ours, peer, exact, strict=True)):
        assert mine.dtype == theirs.dtype
        assert_as_accurate(mine, theirs, truth, FORWARD_FACTOR, f"output {index}")

    results = (
        gradients(ours, ours_in, upstream),
        gradients(peer, peer_in, pristine),
        gradients(exact, exact_in, pristine),
    )
    for index, (mine, theirs, truth) in enumerate(zip(*results, strict=True)):
        assert_as_accurate(mine, theirs, truth, GRADIENT_FACTOR, f"gradient {index}")
    for after, before in zip([*ours_in, *upstream], [*tensors, *pristine], strict=True):
        assert torch.equal(after, before), "an input or an upstream gradient was overwritten"


def reversed_strides(x):
    dims = list(range(x.dim()))[::-1]
    return x.permute(dims).contiguous().permute(dims)


def among_poison(x, shape):
    return x.new_full(shape, torch.nan if x.is_floating_point() else -(2**30) if x.itemsize > 2 else 99)


def every_other(x):
    return among_poison(x, (*x.shape, 2))[..., 0].copy_(x)


def off_by_one(x):
    return among_poison(x, (x.numel() + 2,))[1:-1].view(x.shape).copy_(x)


def padded_rows(x):
    return among_poison(x, (*x.shape[:-1], x.shape[-1] + 8))[..., :-8].copy_(x) if x.dim() else x


LAYOUTS = [reversed_strides, every_other, off_by_one, padded_rows]


def saved_in(layout):
    """Backward gets its saved tensors with other strides, as it does from `save_on_cpu`."""

    def pack(x):
        return layout(x.detach()) if x.layout == torch.strided else x

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)
