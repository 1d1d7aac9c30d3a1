"""Paired timing of two callables."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from ...compiler.report import Timing

WARM_UP_RUNS = 3
# Each turn has a few runs, so that a model is also timed with its own weights in the cache.
RUNS_IN_A_TURN = 3
FEWEST_TURNS = 6
MOST_TURNS = 400


def time_in_turns(
    before: Callable[[], object], after: Callable[[], object], seconds: float
) -> tuple[Timing, Timing, float, int]:
    """Both timings, the speedup, and how often each was run."""
    runs = (before, after)
    for run in runs * WARM_UP_RUNS:
        run()
    turns: list[list[list[float]]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < FEWEST_TURNS or (time.perf_counter() < deadline and len(turns) < MOST_TURNS):
        turns.append([[_milliseconds(run) for _ in range(RUNS_IN_A_TURN)] for run in runs])
    times = np.array(turns)
    medians = np.median(times, axis=2)
    first, second = (
        Timing(*map(float, np.percentile(times[:, side], [50, 99]))) for side in (0, 1)
    )
    return first, second, float(np.median(medians[:, 0] / medians[:, 1])), times[:, 0].size


def _milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3
