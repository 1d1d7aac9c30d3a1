"""Paired timing of two callables."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from .report import Latency, Timing

WARM_UP_RUNS = 3
# Each turn has a few runs, so that a model is also timed with its own weights in the cache.
RUNS_IN_A_TURN = 3
FEWEST_TURNS = 6
MOST_TURNS = 400
RESAMPLES = 1000


def time_in_turns(
    target: str,
    threads: int,
    before: Callable[[], object],
    after: Callable[[], object],
    seconds: float,
    most_turns: int = MOST_TURNS,
) -> Latency:
    runs = (before, after)
    for run in runs * WARM_UP_RUNS:
        run()
    turns: list[list[list[float]]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < FEWEST_TURNS or (time.perf_counter() < deadline and len(turns) < most_turns):
        turns.append([[milliseconds(run) for _ in range(RUNS_IN_A_TURN)] for run in runs])
    times = np.array(turns)
    medians = np.median(times, axis=2)
    ratios = medians[:, 0] / medians[:, 1]
    first, second = (_timing(times[:, side]) for side in (0, 1))
    speedup = float(np.median(ratios))
    return Latency(target, threads, first, second, speedup, _interval(ratios), times[:, 0].size)


def _timing(turns: np.ndarray) -> Timing:
    median, p90, p99 = np.percentile(turns, [50, 90, 99]).tolist()
    return Timing(median, p90, p99, _interval(np.median(turns, axis=1)))


def _interval(samples: np.ndarray) -> tuple[float, float]:
    """A 95% bootstrap interval of the median. Turns are resampled, as runs in one are alike."""
    resampled = np.random.default_rng(0).choice(samples, (RESAMPLES, len(samples)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return float(low), float(high)


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3
