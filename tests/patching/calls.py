"""Compares one call of a module that gives tensors, in its outputs and in the gradients of all that it reads."""

import copy

import torch

from tests.patching.comparison import assert_same, falls_back, patched_copy
from tests.tolerance import FLOAT64_RELATIVE_ERROR, GRADIENT_FACTOR

# What a patched model must no longer run on the CPU either, where our ops' plain implementations use simpler ones.
TORCH_ATTENTION = {
    "aten::scaled_dot_product_attention",
    "aten::baddbmm",
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd",
}


def randomised(module, device, dtype=torch.float64):
    """Biases start as zeros and norms as ones, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module.to(device, dtype)


def outcome(module, *args, **options):
    """The outputs, and the gradients of the parameters and of each floating-point argument."""
    leaves = {}

    def leaf(x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and torch.is_grad_enabled()):
            return x
        return leaves.setdefault(id(x), x.detach().requires_grad_())  # One tensor, given twice, stays one.

    outputs = module(*map(leaf, args), **{name: leaf(x) for name, x in options.items()})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"output {place}": y for place, y in enumerate(outputs) if y is not None}
    if torch.is_grad_enabled():
        wanted = {f"input {place}": x for place, x in enumerate(leaves.values())}
        wanted |= {name: p for name, p in module.named_parameters() if p.requires_grad}
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in results.values()]
        grads = torch.autograd.grad(list(results.values()), list(wanted.values()), upstream, allow_unused=True)
        results |= {name: grad for name, grad in zip(wanted, grads, strict=True) if grad is not None}
    return results


def assert_alike(model, stock, *args, says=(), **options):
    """In float64. `says` are the reasons for which `model` falls back."""
    with falls_back(*says):
        ours = outcome(model, *args, **options)
    theirs = outcome(stock, *args, **options)
    assert_same(ours, theirs, FLOAT64_RELATIVE_ERROR)
    return ours, theirs


def assert_alike_under_autocast(stock, *args, **options):
    """`stock` and the arguments are float32. By the norm of each error, as for whole models."""

    def wide(x):
        return widened.setdefault(id(x), x.double()) if torch.is_tensor(x) and x.is_floating_point() else x

    widened, model = {}, patched_copy(stock)
    exact = outcome(copy.deepcopy(stock).double(), *map(wide, args), **{name: wide(x) for name, x in options.items()})

    def under_autocast(module):
        module.forward = torch.autocast(args[0].device.type, torch.bfloat16)(module.forward)
        return outcome(module, *args, **options)

    with falls_back():
        ours = under_autocast(model)
    peer = under_autocast(copy.deepcopy(stock))
    assert ours.keys() == peer.keys()
    for name in exact:
        error, peer_error = ((side[name].double() - exact[name]).norm() for side in (ours, peer))
        assert ours[name].dtype == peer[name].dtype and error <= GRADIENT_FACTOR * peer_error, name


def our_nodes(y):
    """The names of those in its history."""
    pending, nodes = [y.grad_fn], set()
    while pending:
        nodes.add(node := pending.pop())
        pending += [source for source, _ in node.next_functions if source and source not in nodes]
    return [node.name() for node in nodes if node.name().startswith("Fastops")]


def padding(batch, length, device):
    """True where there is no token: each row has one more of those than the last."""
    return (torch.arange(length) >= length - torch.arange(batch)[:, None]).to(device)


def causal(queries, keys, device):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)


def additive(mask, dtype=torch.float64):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
