"""Lets calibration, the refit and recovery compute in bfloat16, where that is fast and harmless."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..compiler.analysis import Analysis
from ..compiler.errors import InputError
from ..compiler.execute.batching import chunked
from ..compiler.execute.executor import Executor
from ..compiler.execute.outputs import Output
from ..compiler.execute.precision import gains_by_rounding
from ..compiler.graph import Feeds
from .job import Job

# The squared error, as a share of an output's variance between samples.
HARMLESS_ERROR = 0.005
TRIED_ITEMS = 4


def choose_precision(job: Job) -> None:
    job.is_rough = job.samples is not None and tolerates_rounding(job.analysis, job.samples.fit)


def tolerates_rounding(analysis: Analysis, items: Sequence[Feeds]) -> bool:
    if not gains_by_rounding(analysis):
        return False
    graph = analysis.graph
    outputs = [Output.of(graph, value) for value in graph.observed]
    wanted = graph.observed + [output.mask for output in outputs if output.mask]
    alike = [item for item in items if _shapes(item) == _shapes(items[0])]
    chunks = chunked(graph, alike[:TRIED_ITEMS])
    executors = (Executor(analysis, wanted, rough=rough) for rough in (False, True))
    try:
        runs = [list(map(executor.run, chunks)) for executor in executors]
    except InputError:  # torch lacks some kernels in bfloat16
        return False
    for output in outputs:
        exact, rounded = (torch.cat(list(map(output.rows, run))) for run in runs)
        spread = torch.dist(exact, exact.mean(0))
        if not torch.dist(exact, rounded) <= HARMLESS_ERROR**0.5 * spread:
            return False
    return True


def _shapes(item: Feeds) -> list[tuple[int, ...]]:
    return [array.shape for array in item.values()]
