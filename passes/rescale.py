"""Corrects each group's loss curve by the effect that one real cut of it has on the outputs.

The ranking treats the error at each position, and at each reading layer, as independent of the
others. They add up coherently, by a factor that differs from layer to layer. Here a trial cut's
whole error is projected on each sample's gradient, which leaves nothing out to first order.
"""

from __future__ import annotations

from collections import defaultdict

import torch

from ..compiler.execute.gradients import Gradients
from ..compiler.execute.layers import Layer
from ..compiler.groups import Group
from ..compiler.search import Ranking
from .job import Job

ITEMS = 192


def rescale_losses(job: Job) -> None:
    trials = job.statistics.trials
    if not trials:
        return
    nodes = dict.fromkeys(node for trial in trials.values() for node in trial.changes)
    sources, seen = [node.output for node in nodes], [node.inputs[0] for node in nodes]
    gradients = Gradients(job.analysis, sources, seen, torch.Generator().manual_seed(job.seed + 1))
    # The last chunks, which the ranking has not seen if there are enough.
    chunks = job.chunks[-max(1, ITEMS // len(job.chunks[0])) :]
    squares: dict[Group, float] = defaultdict(float)
    for chunk in job.progress(chunks, "Weighing groups"):
        tensors, slopes = gradients.run(chunk)
        for group, trial in trials.items():
            effect = torch.zeros(len(chunk))
            for node, (matrix, shift) in trial.changes.items():
                error = Layer(node).apply(tensors[node.inputs[0]].float(), matrix, shift)
                effect += (error * slopes[node.output]).flatten(1).sum(1)
            squares[group] += float(effect.square().sum())
    for group, trial in trials.items():
        ranking, measured = job.rankings[group], squares[group] / 2 / sum(map(len, chunks))
        if measured > 0 and trial.loss > 0:
            job.rankings[group] = Ranking(ranking.order, ranking.loss * measured / trial.loss)
    trials.clear()
