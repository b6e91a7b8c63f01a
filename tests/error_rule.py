"""A kernel is right when its error against float64 is at most twice PyTorch's own in the same type."""


def assert_error_rule(ours, pytorch, exact):
    assert ours.shape == exact.shape
    assert ours.dtype == pytorch.dtype
    error, allowed = ((values.double() - exact).abs().max().item() for values in (ours, pytorch))
    assert error <= 2 * allowed, f"{error=} {allowed=}"  # false for NaN
