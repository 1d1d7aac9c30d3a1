"""When two tensors count as the same."""

from __future__ import annotations

import numpy as np

from .graph import Array

TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}


def tolerance(dtype: str) -> float:
    return TOLERANCES.get(dtype, 1e-4)


def relative_error(expected: Array, actual: Array, scale: float = 1e-30) -> float:
    """The largest difference, over the largest magnitude or `scale`. Infinities must match."""
    if expected.shape != actual.shape:
        return np.inf
    expected, actual = (
        a if a.dtype == np.float32 else a.astype(np.float64) for a in (expected, actual)
    )
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return np.inf
        expected, actual = expected[finite], actual[finite]
    difference = float(np.abs(expected - actual).max(initial=0))
    if np.isnan(difference):
        return np.inf
    return difference and difference / max(float(np.abs(expected).max()), scale)
