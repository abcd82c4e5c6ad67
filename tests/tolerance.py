"""How close a result must be: against float64, about as close as PyTorch's own in the same dtype."""

import torch

FORWARD_FACTOR, GRADIENT_FACTOR = 2, 3
# In float64, PyTorch's result is the reference itself, so its error says nothing.
FLOAT64_RELATIVE_ERROR = 1e-12


def assert_as_accurate(ours, peer, exact, factor=FORWARD_FACTOR, what="the result"):
    """Our largest error is at most `factor` times the peer's, plus two rounding steps."""
    assert ours.shape == exact.shape, what
    step = FLOAT64_RELATIVE_ERROR / 2 if ours.dtype == torch.float64 else torch.finfo(ours.dtype).eps
    ours, peer, exact = (x.detach().to(exact.device, torch.float64) for x in (ours, peer, exact))
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite], exact[~finite], equal_nan=True, msg=f"{what} has the wrong inf or NaN")
    if finite.any():
        error, peer_error = (float((x - exact)[finite].abs().max()) for x in (ours, peer.where(peer.isfinite(), exact)))
        allowed = factor * peer_error + 2 * step * float(exact[finite].abs().max())
        assert error <= allowed, f"{what} is off by {error:.3g}; PyTorch's is off by {peer_error:.3g}"
