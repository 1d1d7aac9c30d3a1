"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from ..compiler.counts import count_macs, count_parameters
from ..compiler.cut import Cut
from ..compiler.errors import InputError, first_line
from ..compiler.goal import Goal
from ..compiler.report import Change, Latency, Report, Width
from .blocks import floor_block_losses, offer_blocks
from .compact import remove_dead_units
from .convert import convert, measure_levers
from .excite import offer_gates
from .gating import Gating
from .heads import offer_heads
from .job import Job
from .masks import account_for_masks
from .parity import check_executor, check_parity, check_unchanged
from .permute import permute_channels
from .precision import choose_precision
from .quality import judge_quality, judge_recovery
from .rank import rank
from .recover import recover
from .refit import refit
from .sparsity import account_for_sparsity, mask_by_magnitude, offer_sparsity
from .trims import offer_trims
from .widths import choose_widths, price_kernels, unreachable

Pass = Callable[[Job], None]

FINAL_SECONDS = 8.0
MOST_MISSES = 3


def emit(job: Job) -> None:
    job.emitted = job.source.emit(job.cut, job.refitted)
    job.emitted.model  # noqa: B018  (a module is built on first use)


def measure(job: Job) -> None:
    assert job.emitted is not None
    if not (job.settings.measure or job.has_speed_goal):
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
    offer_trims,
    offer_gates,
    offer_blocks,
    offer_heads,
    offer_sparsity,
    price_kernels,
    choose_precision,
    rank,
    floor_block_losses,
)
REWRITE: Sequence[Pass] = (
    choose_widths,
    permute_channels,
    refit,
    mask_by_magnitude,
    judge_quality,
    recover,
    judge_recovery,
)
FINISH: Sequence[Pass] = (emit, check_parity, convert, measure)
ACCOUNT: Sequence[Pass] = (measure_levers, account_for_sparsity, account_for_masks)
# These work on the samples, and so on the user's choice of device.
ON_DEVICE = {
    offer_heads,
    choose_precision,
    rank,
    permute_channels,
    refit,
    judge_quality,
    recover,
    judge_recovery,
}


def _meets(job: Job, latency: Latency) -> bool:
    """A latency goal that is met by a model slower than its source is not met."""
    assert job.goal is not None
    return job.goal.margin(latency) >= 1 and (latency.speedup >= 1 or not job.cut.changes_sizes)


def compile_jobs(job: Job, goals: Sequence[Goal]) -> Iterator[Job]:
    """One finished job for each goal. The job's own goal is the hardest of them."""
    check_device(job.settings.device)
    with _isolated():
        gating = Gating(job) if job.settings.limits else None
    _run(job, PREPARE)
    for goal in goals:
        with _isolated():
            finished = gating.search(goal, _reach) if gating else _reach(job.towards(goal))
        _run(finished, ACCOUNT)
        yield finished


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:
        raise InputError(f"cannot use the device '{device}': {first_line(error)}") from error


def _is_only_marked(job: Job) -> bool:
    pattern = job.cut.pattern
    return pattern is not None and not pattern.everywhere and not job.cut.changes_sizes


def _reach(job: Job) -> Job:
    while True:
        _run(job, [*REWRITE, *FINISH])
        assert job.goal is not None
        if job.latency and job.latency.speedup < 1 and _is_only_marked(job):
            job.notes.append("The whole model measured slower with the pattern, so it has none.")
            job.sparse = []
            continue
        if not job.goal.is_promise or job.latency is None or _meets(job, job.latency):
            return job
        job.misses, job.recovered = job.misses + 1, None
        if job.misses == MOST_MISSES:
            raise unreachable(job, job.latency)


def compact_job(job: Job) -> None:
    _run(job, [remove_dead_units, *FINISH, check_unchanged, account_for_masks])


def replay_job(job: Job) -> None:
    """For a job whose cut and refitted weights are given."""
    _run(job, FINISH)


def recover_job(job: Job) -> None:
    """For a job whose teachers are given."""
    check_device(job.settings.device)
    _run(job, [check_executor, choose_precision, recover, *FINISH])


@contextmanager
def _isolated() -> Iterator[None]:
    """From the caller's grad mode and random numbers. Leaving inference mode enables gradients."""
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


def _run(job: Job, passes: Sequence[Pass]) -> None:
    with _isolated():
        for step in passes:
            device = torch.device(job.settings.device if step in ON_DEVICE else "cpu")
            is_current = device == torch.get_default_device()
            with job.stage(step.__name__), nullcontext() if is_current else device:
                step(job)
                job.close_baseline()


def report(job: Job) -> Report:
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
        sparsity=job.sparsity,
        recovery=job.recovered,
        acceptance=job.acceptance,
        dtype=job.conversion.dtype if job.conversion else None,
        levers=job.levers,
        rewrites=job.rewrites,
        unknown_ops=job.analysis.unknown_ops,
        notes=list(dict.fromkeys([*job.notes, *job.emitted.notes])),
        seconds=job.seconds,
    )
