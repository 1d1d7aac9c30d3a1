"""The order of the passes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import torch

from ..compiler.counts import count_macs, count_parameters
from ..compiler.cut import Cut
from ..compiler.errors import InputError
from ..compiler.report import Change, Latency, Report, Width
from .calibrate import calibrate
from .compact import remove_dead_units
from .gates import offer_gates
from .job import Job
from .magnitude import rank_by_magnitude
from .masks import account_for_masks
from .parity import check_executor, check_parity, check_unchanged
from .quality import judge_quality
from .refit import refit
from .rescale import rescale_losses
from .surgeon import rank_by_surgeon
from .trims import offer_trims
from .widths import choose_widths, price_kernels, unreachable

Pass = Callable[[Job], None]

FINAL_SECONDS = 8.0
MOST_MISSES = 3


def rank(job: Job) -> None:
    (rank_by_surgeon if job.samples else rank_by_magnitude)(job)


def emit(job: Job) -> None:
    job.emitted = job.source.emit(job.cut, job.refitted)
    job.model = job.emitted.model


def measure(job: Job) -> None:
    assert job.emitted is not None
    if not (job.measure or job.has_speed_goal):
        return
    seconds = FINAL_SECONDS if job.has_speed_goal else 1.0
    try:
        job.latency = job.time(job.cut, job.emitted, seconds)
    except InputError as error:
        if job.has_speed_goal:
            raise
        job.notes.append(f"Latency was not measured: {error}.")


PREPARE: Sequence[Pass] = (
    check_executor,
    offer_gates,
    offer_trims,
    price_kernels,
    calibrate,
    rank,
    rescale_losses,
)
REWRITE: Sequence[Pass] = (choose_widths, refit, judge_quality)
FINISH: Sequence[Pass] = (emit, check_parity, measure)


def _meets(job: Job, latency: Latency) -> bool:
    """A latency goal that is met by a model slower than its source is not met."""
    assert job.goal is not None
    return job.goal.margin(latency) >= 1 and (latency.speedup >= 1 or job.cut.is_empty)


def compile_job(job: Job) -> Report:
    assert job.goal is not None
    _run(job, PREPARE)
    while True:
        _run(job, [*REWRITE, *FINISH])
        if not job.has_speed_goal or job.latency is None or _meets(job, job.latency):
            return _report(job)
        job.misses += 1
        if job.misses == MOST_MISSES:
            raise unreachable(job, job.latency)
        job.notes.clear()


def compact_job(job: Job) -> Report:
    _run(job, [remove_dead_units, *FINISH, check_unchanged, account_for_masks])
    return _report(job)


def replay_job(job: Job) -> Report:
    """For a job whose cut and refitted weights are given."""
    _run(job, FINISH)
    return _report(job)


def _run(job: Job, passes: Sequence[Pass]) -> None:
    # Leaving inference mode switches gradients on, hence the order.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for step in passes:
            start = time.perf_counter()
            step(job)
            spent = time.perf_counter() - start
            job.seconds[step.__name__] = job.seconds.get(step.__name__, 0) + spent


def _report(job: Job) -> Report:
    assert job.emitted is not None and job.parity is not None
    whole, cut = Cut(job.analysis), job.cut
    return Report(
        widths=[
            Width(g.name, g.kind, g.width, cut.width(g), g.pinned_by) for g in job.analysis.groups
        ],
        parameters=Change(count_parameters(whole), count_parameters(cut)),
        macs=Change(count_macs(whole), count_macs(cut)),
        parity=job.parity,
        input_shapes={name: list(array.shape) for name, array in job.source.example.items()},
        form=job.emitted.form,
        latency=job.latency,
        quality=job.quality,
        masks=job.masks,
        rewrites=job.rewrites,
        unknown_ops=job.analysis.unknown_ops,
        notes=[*job.notes, *job.emitted.notes],
        seconds=job.seconds,
    )
