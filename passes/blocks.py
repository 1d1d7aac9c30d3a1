"""Lets the search remove whole residual blocks."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from ..compiler.blocks import Block
from ..compiler.execute.moments import Trial
from ..compiler.graph import Value
from ..compiler.ranking import Ranking
from .job import Job


def offer_blocks(job: Job) -> None:
    if not job.has_speed_goal:
        return
    observed = set(job.analysis.graph.needed_for(job.analysis.graph.observed))
    # A decoder's own code takes its position from the key/value cache of its first attention.
    attending = (
        b for b in job.analysis.blocks if any(job.analysis.rules[n].heads for n in b.nodes)
    )
    first = next(attending, None) if job.baseline.form != "onnx" else None
    for block in job.analysis.blocks:
        if (
            block is not first
            and block.nodes[-1] in observed
            and not job.kept.intersection(block.nodes)
        ):
            job.legal[block], job.rankings[block] = [0, 1], Ranking.of_curve(np.arange(2.0))
            total = block.nodes[-1].output
            job.statistics.trials[block] = Trial([total], [block.branch], partial(_effect, block))


def floor_block_losses(job: Job) -> None:
    """First order flatters a cut this large. It costs at least what emptying one layer does."""
    for block in (choice for choice in job.legal if isinstance(choice, Block)):
        choices = [block, *(choice for choice in job.cost.inside(block) if choice in job.legal)]
        loss = max(job.rankings[choice].loss[-1] for choice in choices)
        job.rankings[block] = Ranking.of_curve(np.array([0, loss]))


def _effect(
    block: Block, tensors: Mapping[Value, Tensor], slopes: Mapping[Value, Tensor]
) -> Tensor:
    return -(tensors[block.branch].float() * slopes[block.nodes[-1].output]).flatten(1).sum(1)
