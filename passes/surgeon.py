"""Ranks units by greedy Optimal Brain Surgeon elimination.

A unit's loss is what remains after the others have been refitted to stand in for it, weighed by
the Fisher information at the reading layer's output, which puts all groups on one scale.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..compiler.execute.executor import Executor
from ..compiler.execute.layers import Layer
from ..compiler.execute.moments import TrialCut, floored
from ..compiler.graph import Array
from ..compiler.groups import Group
from ..compiler.search import Ranking
from .job import Job

# Units go in about this many rounds. Two that duplicate each other can both go in one round,
# so rounds are small.
ROUNDS = 64
# Ridges, as shares of each column's variance. The second grows as rows get scarce, since a fit
# to few rows promises repairs that it cannot keep.
RIDGE, RIDGE_PER_COLUMN_AND_ROW = 0.005, 0.25
# The share of a group by whose removal its loss curve is later rescaled.
TRIAL_SHARE = 0.3


def rank_by_surgeon(job: Job) -> None:
    executor, saliency = Executor(job.analysis, ()), _saliency(job)
    for group in job.progress(job.groups, "Ranking channels"):
        readers = [
            _Reader(job, executor, Layer(node), group)
            for node in group.consumers
            if node in job.statistics.inputs
        ]
        ranking = job.rankings[group] = _eliminate(group, readers, saliency)
        if job.has_speed_goal and len(readers) == len(group.consumers):
            steps = max(1, round(group.steps * TRIAL_SHARE))
            units = ranking.order[:steps].ravel()
            changes = {reader.node: reader.change_without(units) for reader in readers}
            job.statistics.trials[group] = TrialCut(changes, float(ranking.loss[steps]))
    job.statistics.inputs.clear()
    job.statistics.gradients.clear()


def _saliency(job: Job) -> Array:
    """By label, the loss at the readers that cannot be refitted."""
    labels = job.analysis.labels
    loss = np.zeros(labels.count)
    for axis, saliency in job.statistics.saliency.items():
        np.add.at(loss, labels.of(axis), saliency.numpy())
    return loss


class _Reader:
    """One layer's view of a group: the inverse covariance and the weights of its columns."""

    def __init__(self, job: Job, executor: Executor, layer: Layer, group: Group) -> None:
        node, moments = layer.node, job.statistics.inputs[layer.node]
        labels = np.repeat(
            job.analysis.labels.of(job.analysis.rules[node].contracted[0]), layer.taps
        )
        own = np.flatnonzero(np.isin(labels, group.units))
        by_label = np.argsort(labels[own], kind="stable")
        self._labels, self._places = labels[own][by_label], torch.from_numpy(by_label)

        covariance = moments.scatter(moments.mean()) / moments.count
        ridge = RIDGE + RIDGE_PER_COLUMN_AND_ROW * layer.columns / moments.count
        variances = covariance.diagonal()
        variances += ridge * floored(variances, moments.mean(), 1)
        self._whole_inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        self.inverse = self._whole_inverse[own][:, own]
        self.node, self._all_labels, self._mean = node, labels, moments.mean()
        self._matrix = layer.matrix(executor.static(node.inputs[1]))

        gradients = job.statistics.gradients[node]
        fisher = gradients.scatter(gradients.origin)
        fisher.diagonal().add_(1e-3 * fisher.diagonal().mean() + 1e-30)
        weight = self._matrix[:, own].double()
        self.weight = weight.T @ torch.linalg.cholesky(fisher)

    def change_without(self, units: Array) -> tuple[Tensor, Tensor]:
        """What removing these units and refitting the rest adds to the matrix and the bias."""
        gone = np.flatnonzero(np.isin(self._all_labels, units))
        rows = self._whole_inverse[gone]
        lost = torch.cholesky_solve(
            self._matrix[:, gone].double().T, torch.linalg.cholesky(rows[:, gone])
        )
        change = -lost.T @ rows
        return change.float(), (-change @ self._mean).float()

    def columns(self, units: Array) -> Tensor:
        """One row for each unit of a cell; these all have equally many columns."""
        starts, ends = (np.searchsorted(self._labels, units, side) for side in ("left", "right"))
        return self._places[starts[:, None] + np.arange(ends[0] - starts[0])]

    def losses(self, units: Array) -> Array:
        columns = self.columns(units)
        if not columns.numel():
            return np.zeros(len(units))
        weight = self.weight[columns]
        blocks = self.inverse[columns[:, :, None], columns[:, None, :]]
        solved: Tensor = torch.linalg.solve(blocks, weight @ weight.mT)
        return (solved.diagonal(0, 1, 2).sum(1) / 2).numpy()

    def remove(self, units: list[Array]) -> float:
        """Refit the rest, and return the loss."""
        columns = torch.cat([self.columns(part).flatten() for part in units])
        rows = self.inverse[columns]
        factor = torch.linalg.cholesky(rows[:, columns])
        spread, lost = (
            torch.linalg.solve_triangular(factor, m, upper=False)
            for m in (rows, self.weight[columns])
        )
        self.inverse.addmm_(spread.T, spread, alpha=-1)
        self.weight.addmm_(spread.T, lost, alpha=-1)
        return float(lost.square().sum()) / 2


def _eliminate(group: Group, readers: list[_Reader], saliency: Array) -> Ranking:
    steps, remaining = group.steps, list(group.cells)
    per_step = [len(cell) // steps for cell in group.cells]
    order, losses = [], [np.zeros(1)]
    for done in range(0, steps, stride := max(1, steps // ROUNDS)):
        count = min(stride, steps - done)
        leaving, estimates = [], np.full(count, 1e-30)
        for index, (units, each) in enumerate(zip(remaining, per_step, strict=True)):
            scores = sum((reader.losses(units) for reader in readers), saliency[units])
            ranked = np.argsort(scores, kind="stable")
            leaving.append(units[ranked[: count * each]])
            estimates += scores[ranked[: count * each]].reshape(count, each).sum(1)
            remaining[index] = units[ranked[count * each :]]
        loss = (
            sum(reader.remove(leaving) for reader in readers)
            + saliency[np.concatenate(leaving)].sum()
        )
        order.append(np.hstack([units.reshape(count, -1) for units in leaving]))
        losses.append(loss * estimates / estimates.sum())
    return Ranking(np.vstack(order), np.cumsum(np.concatenate(losses)))
