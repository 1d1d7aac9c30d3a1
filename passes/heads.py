"""Lets the search narrow the queries, keys and values inside attention heads."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..compiler.execute.bases import Basis, OutputMap, find_bases
from ..compiler.execute.executor import Executor
from ..compiler.execute.moments import Trial, trial_steps
from ..compiler.graph import Node, Value
from ..compiler.heads import HeadWidth
from ..compiler.ranking import Ranking
from .job import Job


def offer_heads(job: Job) -> None:
    if not job.has_speed_goal:
        return
    widths = [
        width
        for width in job.analysis.head_widths
        if len(width.legal_steps) > 1 and not job.kept.intersection(width.nodes)
    ]
    if not widths:
        return
    spaces = [space for width in widths for space in width.spaces]
    bases = find_bases(job.analysis, spaces, job.source.example)
    for width in widths:
        steps = [kept for kept in width.legal_steps[:-1] if kept % (job.settings.align or 1) == 0]
        if steps and all(space in bases for space in width.spaces):
            job.legal[width] = [*steps, width.steps]
            job.statistics.bases[width] = [bases[space] for space in width.spaces]


def rank_heads(job: Job) -> None:
    for width, bases in job.statistics.bases.items():
        losses = torch.stack([basis.losses for basis in bases]).sum(0).numpy(force=True)
        job.rankings[width] = Ranking.of_curve(np.cumsum([0, *losses]))
        steps, probes = trial_steps(width.steps), [basis.probe for basis in bases]
        job.statistics.trials[width] = Trial(probes, [], partial(_effect, bases, steps), steps)


def _effect(
    bases: list[Basis],
    steps: int,
    tensors: Mapping[Value, Tensor],
    slopes: Mapping[Value, Tensor],
) -> Tensor:
    each = torch.stack([b.effects(tensors[b.probe], slopes[b.probe]) for b in bases]).sum(0)
    return each[:, :steps].sum(1)


def turn_heads(
    executor: Executor, bases: Mapping[HeadWidth, list[Basis]]
) -> tuple[list[Value], list[tuple[Node, OutputMap]]]:
    """Turns the heads that the executor's cut narrows, as `Basis.write` does."""
    written, maps = [], []
    for heads, width in executor.cut.heads.items():
        for basis in bases[heads]:
            values, own = basis.write(executor, width)
            written += values
            maps += own
    return written, maps
