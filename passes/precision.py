"""Lets calibration, the refit and recovery compute in bfloat16, where that is fast and harmless."""

from __future__ import annotations

from contextlib import suppress

from ..compiler.errors import InputError
from ..compiler.execute.executor import Executor
from ..compiler.execute.outputs import Output
from ..compiler.execute.precision import gains_by_rounding
from .job import Job

# Well below what any useful cut loses.
HARMLESS_DIVERGENCE = 0.003
TRIED_ITEMS = 4


def choose_precision(job: Job) -> None:
    if not job.chunks or not gains_by_rounding(job.analysis):
        return
    graph, items = job.analysis.graph, job.chunks[0][:TRIED_ITEMS]
    outputs = [Output.of(graph, value) for value in graph.observed]
    wanted = graph.observed + [output.mask for output in outputs if output.mask]
    runs = (Executor(job.analysis, wanted, rough=rough).run(items) for rough in (False, True))
    with suppress(InputError):  # torch lacks some kernels in bfloat16
        exact, rounded = runs
        divergences = (y.divergence(y.rows(exact), y.rows(rounded)).mean() for y in outputs)
        job.is_rough = all(divergence < HARMLESS_DIVERGENCE for divergence in divergences)
