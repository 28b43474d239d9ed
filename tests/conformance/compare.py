"""Ways to compare a result with what it should be."""

import torch

from kernels_common._tolerance import bits

# The largest relative error of one fp32 operation, also on hardware that truncates.
FP32_EPS = 2.0**-23


def assert_all(good, problem, **shown):
    """Fails with the first place where `good` is false, and the `shown` tensors' values there."""
    if not good.all():
        bad = (~good).nonzero()
        place = tuple(bad[0].tolist())
        values = ", ".join(f"{name} {tensor[place].item()}" for name, tensor in shown.items())
        raise AssertionError(f"{problem}: {len(bad)} of {good.numel()}, first at {place}: {values}")


def _assert_same_kind(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)


def assert_same_bits(got, want, problem="bits differ"):
    _assert_same_kind(got, want)
    got, want = bits(got), bits(want)
    assert_all(got == want, problem, got=got, want=want)


def assert_all_same_bits(got, want, problem="bits differ"):
    for position, (mine, theirs) in enumerate(zip(got, want, strict=True)):
        assert_same_bits(mine, theirs, f"tensor {position}: {problem}")


def assert_same_values(got, want):
    """Equality that takes any NaN for any other, and -0 for 0."""
    _assert_same_kind(got, want)
    assert_all((got == want) | (got.isnan() & want.isnan()), "values differ", got=got, want=want)


def assert_rounded_once(got, exact, error):
    """`got` is the rounding of some fp32 number within `error` of the float64 result `exact`.

    With an error at fp32's scale this leaves one possible 16-bit value nearly everywhere, so it
    refuses 16-bit arithmetic, a second rounding and a truncating conversion alike.
    """
    assert got.shape == exact.shape
    error = error.nan_to_num(nan=0.0, posinf=0.0)
    low, high = ((exact + sign * error).float().to(got.dtype) for sign in (-1, 1))
    good = ((low <= got) & (got <= high)) | (got.isnan() & exact.isnan())
    assert_all(good, "not the exact result rounded once", got=got, exact=exact, low=low, high=high)


def assert_agree(got, want):
    """Compares two lists of results: floats by torch's default tolerances, all else by bits."""
    for mine, theirs in zip(got, want, strict=True):
        mine = mine.to(theirs.device)
        if mine.is_floating_point() and mine.element_size() > 1:
            torch.testing.assert_close(mine, theirs)
        else:
            assert_same_bits(mine, theirs)
