"""Corrects each group's loss curve by the effect that one real cut of it has on the outputs.

The ranking treats the error at each position, and at each reading layer, as independent of the
others. They add up coherently, by a factor that differs from layer to layer. Here a trial cut's
whole error is projected on each sample's gradient, which leaves nothing out to first order.
The loss of fixing a gate at its mean is found in the same way.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch

from ..compiler.cost import Choice
from ..compiler.execute.gradients import Gradients
from ..compiler.execute.layers import Layer
from ..compiler.search import Ranking
from .job import Job


def rescale_losses(job: Job) -> None:
    trials, gates = job.statistics.trials, job.statistics.gate_means
    if not trials and not gates:
        return
    nodes = dict.fromkeys(node for trial in trials.values() for node in trial.changes)
    sources, seen = [node.output for node in nodes], [node.inputs[0] for node in nodes]
    sources += [gate.nodes[-1].output for gate in gates]
    seen += [gate.features for gate in gates]
    gradients = Gradients(job.analysis, sources, seen, torch.Generator().manual_seed(job.seed + 1))
    chunks = job.weighing_chunks or job.chunks
    squares: dict[Choice, float] = defaultdict(float)
    for chunk in job.progress(chunks, "Weighing groups"):
        tensors, slopes = gradients.run(chunk)
        for group, trial in trials.items():
            effect = torch.zeros(len(chunk))
            for node, (matrix, shift) in trial.changes.items():
                error = Layer(node).apply(tensors[node.inputs[0]].float(), matrix, shift)
                effect += (error * slopes[node.output]).flatten(1).sum(1)
            squares[group] += float(effect.square().sum())
        for gate, mean in gates.items():
            axis, y = gate.channels, gate.nodes[-1].output
            assert axis is not None
            fixed = tensors[gate.features] * mean.view(-1, *[1] * (y.rank - 1 - axis.dim))
            squares[gate] += float(
                ((fixed - tensors[y]) * slopes[y]).flatten(1).sum(1).square().sum()
            )
    losses = {choice: total / 2 / sum(map(len, chunks)) for choice, total in squares.items()}
    for gate in gates:
        job.rankings[gate] = Ranking(np.zeros((1, 0), int), np.array([0, losses[gate]]))
    for group, trial in trials.items():
        ranking, measured = job.rankings[group], losses[group]
        if measured > 0 and trial.loss > 0:
            job.rankings[group] = Ranking(ranking.order, ranking.loss * measured / trial.loss)
    trials.clear()
