"""Compares the pruned model with the original on held-back samples; drops a refit that hurts."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compiler.execute.batching import chunked
from ..compiler.execute.executor import Executor
from ..compiler.execute.outputs import Output
from ..compiler.report import Quality
from ..compiler.samples import CHECKED_SAMPLES
from .job import Job


def judge_quality(job: Job) -> None:
    if job.samples is None or job.teachers:
        return
    graph, items = job.analysis.graph, job.samples.held_back[:CHECKED_SAMPLES]
    outputs = [Output.of(graph, value) for value in graph.observed]
    wanted = graph.observed + [output.mask for output in outputs if output.mask]
    original = Executor(job.analysis, wanted)
    choices = {job.refitted is not job.folded: job.refitted}
    choices |= {} if job.recovered else {False: job.folded}
    candidates = {
        refitted: _Tally(Executor(job.analysis, wanted, job.cut, weights))
        for refitted, weights in sorted(choices.items())
    }
    for chunk in job.progress(chunked(graph, items), "Checking quality"):
        expected = original.run(chunk)
        for tally in candidates.values():
            actual = tally.executor.run(chunk)
            for output in outputs:
                tally.add(output, output.rows(expected), output.rows(actual))
    count = len(items) * job.samples.batch_size
    qualities = [tally.quality(count, refitted) for refitted, tally in candidates.items()]
    job.quality = min(qualities, key=lambda quality: quality.divergence)
    if True in choices and not job.quality.refitted:
        job.refitted = job.folded
        job.notes.append(
            "The refit was dropped: plain slicing did better on the held-back samples."
        )


def judge_recovery(job: Job) -> None:
    if job.recovered and job.recovered.best_step:
        judge_quality(job)


class _Tally:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._divergences: dict[Output, list[Tensor]] = {}
        self._agreements: list[Tensor] = []
        self._cosines: list[Tensor] = []

    def add(self, output: Output, expected: Tensor, actual: Tensor) -> None:
        self._divergences.setdefault(output, []).append(output.divergence(expected, actual))
        self._cosines.append(F.cosine_similarity(expected, actual, dim=-1))
        if output.kind != "features":
            self._agreements.append(expected.argmax(-1) == actual.argmax(-1))

    def quality(self, samples: int, refitted: bool) -> Quality:
        def mean(parts: list[Tensor]) -> float:
            return float(torch.cat(parts).double().mean().nan_to_num(1e30))

        agreement = mean(self._agreements) if self._agreements else None
        divergence = sum(map(mean, self._divergences.values()))
        cosine = mean(self._cosines) if self._cosines else 1.0
        return Quality(samples, divergence, agreement, cosine, refitted)
