"""Compares a patched model with the stock one that it was copied from."""

import contextlib
import copy
import warnings

import torch

import fastops
from tests.tolerance import GRADIENT_FACTOR

# Both sides round through a whole model in float32, in different orders.
FLOAT32_RELATIVE_ERROR = 1e-4


def patched_copy(stock, **options):
    model = copy.deepcopy(stock)
    fastops.patch(model, **options)
    return model


def patched_names(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


@contextlib.contextmanager
def falls_back(*reasons):
    """The block says each of these once, in this order, and nothing else."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(each.message) for each in caught if each.category is fastops.FallbackWarning]
    assert len(said) == len(reasons) and all(map(str.__contains__, said, reasons)), said


def results_of(model, run):
    """The scalar that `run(model)` gives, and every gradient."""
    model.zero_grad()
    loss = run(model)
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.requires_grad}}


def assert_same(ours, theirs, relative_error=FLOAT32_RELATIVE_ERROR):
    ours, theirs = ({"the result": x} if isinstance(x, torch.Tensor) else x for x in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        allowed = relative_error * float(expected.detach().abs().max())
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=allowed, msg=lambda text, n=name: f"{n}: {text}")


def assert_trains_alike(model, stock, run):
    assert_same(results_of(model, run), results_of(stock, run))


def assert_gradients_as_accurate(ours, peer, exact):
    """In half precision, by the norm of each error, since the largest of a few dozen is too erratic."""
    assert ours["loss"].dtype == peer["loss"].dtype
    assert (abs(ours["loss"] - exact["loss"]) <= torch.finfo(torch.bfloat16).eps * exact["loss"]).all()
    for name in exact.keys() - {"loss"}:
        assert ours[name].dtype == peer[name].dtype, name
        error, peer_error = ((side[name].double() - exact[name]).norm() for side in (ours, peer))
        assert error <= GRADIENT_FACTOR * peer_error, name


def ops_called(run):
    """The names of our ops and torch's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return {event.name for event in profile.events()}


def fuses_loss(run):
    return "fastops::summarize_logits" in ops_called(run)


def runs_our_ops(run):
    return any(name.startswith("fastops::") for name in ops_called(run))
