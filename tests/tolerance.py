"""How close a result must be: against float64, about as close as PyTorch's own in the same dtype."""

import torch

FORWARD_FACTOR, GRADIENT_FACTOR = 2, 3
# In float64, PyTorch's result is the reference itself, so its error says nothing.
FLOAT64_RELATIVE_ERROR = 1e-12
# How many rows on each side vouch for a row, since one row's error in PyTorch may be small by luck.
NEIGHBOURS = 8


def assert_as_accurate(ours, peer, exact, factor=FORWARD_FACTOR, what="the result"):
    """Our error is at most `factor` times the peer's, plus two rounding steps: at its largest, and in each row."""
    assert ours.shape == exact.shape, what
    dtype = ours.dtype
    ours, peer, exact = (x.detach().to(exact.device, torch.float64) for x in (ours, peer, exact))
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite], exact[~finite], equal_nan=True, msg=f"{what} has the wrong inf or NaN")
    if not finite.any():
        return
    errors = [(x - exact).where(finite, 0).abs() for x in (ours, peer.where(peer.isfinite(), exact))]
    sizes = exact.where(finite, 0).abs()
    error, peer_error = (float(x.max()) for x in errors)
    allowed = factor * peer_error + 2 * _step(dtype) * float(sizes.max())
    assert error <= allowed, f"{what} is off by {error:.3g}; PyTorch's is off by {peer_error:.3g}"
    if exact.dim() > 1:
        _assert_rows_as_accurate(*errors, sizes, dtype, factor, what)


def _step(dtype):
    return FLOAT64_RELATIVE_ERROR / 2 if dtype == torch.float64 else torch.finfo(dtype).eps


def _assert_rows_as_accurate(errors, peer_errors, sizes, dtype, factor, what):
    """A few large rows, such as causal attention's first, must not excuse a fault in the small ones."""
    error, peer_error, size = (x.flatten(0, -2).square().mean(1).sqrt() for x in (errors, peer_errors, sizes))
    nearby = torch.nn.functional.max_pool1d(peer_error[None], 2 * NEIGHBOURS + 1, 1, NEIGHBOURS)[0]
    # A row that cancels to nothing still has the rounding of a usual row, of a subnormal, and of the accumulators.
    rounding = 2 * _step(dtype) * (size + size.median() + torch.finfo(dtype).tiny)
    accumulators = 16 * _step(torch.promote_types(dtype, torch.float32)) * sizes.max()
    allowed = factor * nearby.clamp(min=peer_error.mean()) + rounding + accumulators
    row = int((error / allowed).nan_to_num().argmax())
    assert error[row] <= allowed[row], (
        f"row {row} of {what} is off by {error[row]:.3g}; PyTorch's, by {nearby[row]:.3g}"
    )
