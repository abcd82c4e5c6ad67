"""Runs a function in eager mode and through the backend, and compares all that a caller could see."""

import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import fastops
from fastops.backend import Graph, catalog, passes
from fastops.backend.reading import modes

EAGER = {"inductor": False}


def compiled(function, options=EAGER, **settings):
    torch.compiler.reset()
    fastops.backend.report(clear=True)
    return torch.compile(function, backend=fastops.backend.compile_graph, options=options or None, **settings)


def as_for_inductor(module, inputs):
    """The rewrites that precede Inductor, and then AOTAutograd alone, which takes a small part of its time."""
    work = passes.Passes(catalog.rewrites())
    work.run(Graph(module, modes.present_state(), True))
    fastops.backend.outcome.history.extend(work.report)
    return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(module, inputs)


def traced(function, **settings):
    compiled(None)
    return torch.compile(function, backend=as_for_inductor, **settings)


def rewrites():
    return dict(Counter(entry.what for entry in fastops.backend.report().rewritten))


def reasons():
    return " | ".join(f"{entry.what}: {entry.reason}" for entry in fastops.backend.report().left)


def normal(*shape, dtype=torch.float64, device="cpu", grad=True):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_(grad)


def observe(function, inputs):
    """The results, the inputs afterwards, and the gradients of a sum that weighs each element differently."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
    # A function may overwrite its inputs, which autograd forbids for a leaf.
    copies = [x.clone() if torch.is_tensor(x) else x for x in leaves]
    outputs = tree_leaves(function(*copies))
    seen = {f"result {place}": y.detach() for place, y in enumerate(outputs)}
    seen |= {f"input {place}": x.detach() for place, x in enumerate(copies) if torch.is_tensor(x)}
    terms = [
        (y * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum() for y in outputs if y.requires_grad
    ]
    if terms:
        sum(terms).backward()
    trained = {place: x for place, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad}
    return seen | {
        f"gradient {place}": torch.zeros_like(x) if x.grad is None else x.grad for place, x in trained.items()
    }


def assert_alike(ours, theirs, tolerance=1e-9):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        scale = (
            float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.is_floating_point() and expected.numel() else 0
        )
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=tolerance * max(scale, 1), msg=lambda text, n=name: f"{n}: {text}"
        )
        if name.startswith("result") and expected.numel():
            strides = [
                [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
                for x in (ours[name], expected)
            ]
            assert strides[0] == strides[1], f"the strides of {name}"


def check(function, *inputs, how=compiled, tolerance=1e-9, **settings):
    """Gives the number of each rewrite."""
    expected = observe(function, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastops.FallbackWarning)
        assert_alike(observe(how(function, **{"fullgraph": True, **settings}), inputs), expected, tolerance)
    assert "failed with" not in reasons()
    return rewrites()


def calls_of(target, function, *inputs, **settings):
    """The arguments of each call of `target` in the rewritten graph."""
    found = []

    def backend(module, examples):
        run = fastops.backend.compile_graph(module, examples, options=EAGER)
        graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        found.extend(node.args for graph in graphs for node in graph.nodes if node.target is target)
        return run

    def how(function, **settings):
        compiled(None)
        return torch.compile(function, backend=backend, **settings)

    check(function, *inputs, how=how, **settings)
    return found
