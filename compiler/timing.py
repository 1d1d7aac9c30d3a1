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
SETTLED_ERROR = 0.002  # about the standard error of the median ratio


def time_in_turns(
    target: str,
    threads: int,
    before: Callable[[], object],
    after: Callable[[], object],
    seconds: float,
    most_turns: int = MOST_TURNS,
    settles: bool = False,
) -> Latency:
    """For up to `seconds`; one that `settles` ends once the speedup is known well enough."""
    runs = (before, after)
    for run in runs * WARM_UP_RUNS:
        run()
    turns: list[list[list[float]]] = []
    start = time.perf_counter()
    while True:
        turns.append([[milliseconds(run) for _ in range(RUNS_IN_A_TURN)] for run in runs])
        spent = time.perf_counter() - start
        is_settled = settles and spent > seconds / 2 and _is_settled(turns)
        if len(turns) >= FEWEST_TURNS and (
            spent >= seconds or len(turns) >= most_turns or is_settled
        ):
            break
    times = np.array(turns)
    medians = np.median(times, axis=2)
    ratios = medians[:, 0] / medians[:, 1]
    first, second = (_timing(times[:, side]) for side in (0, 1))
    speedup = float(np.median(ratios))
    return Latency(target, threads, first, second, speedup, _interval(ratios), times[:, 0].size)


def _is_settled(turns: list[list[list[float]]]) -> bool:
    before, after = np.median(turns, axis=2).T
    low, high = np.percentile(np.log(before / after), [25, 75])
    return bool((high - low) / len(turns) ** 0.5 < SETTLED_ERROR)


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
