"""Ranks units by greedy Optimal Brain Surgeon elimination.

A unit's loss is what remains after the others have been refitted to stand in for it, weighed by
the Fisher information at the reading layer's output, which puts all groups on one scale.
Another criterion changes the order in which units go, and not how their loss is found.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..compiler.criteria import CRITERIA, MAGNITUDE, Criterion, Evidence
from ..compiler.errors import InputError
from ..compiler.execute.executor import Executor
from ..compiler.execute.layers import Layer
from ..compiler.execute.moments import Trial, floored, ridge_for, trial_steps
from ..compiler.execute.ops import product
from ..compiler.graph import Array, Value
from ..compiler.groups import Group
from ..compiler.ranking import Ranking
from .job import Job
from .magnitude import magnitudes

# Units go in about this many rounds. Two that duplicate each other can both go in one round,
# so rounds are small.
ROUNDS = 64
LIVE_SHARE = 0.8  # below this, the matrices drop the columns that have gone


def rank_by_surgeon(job: Job, groups: Sequence[Group]) -> None:
    executor, statistics = Executor(job.analysis, ()), job.statistics
    saliency, criterion = _saliency(job), job.settings.criterion
    scores = magnitudes(job.analysis) if criterion == MAGNITUDE else None
    uses = Counter(layer.node for group in groups for layer in job.readers(group))
    for group in job.progress(groups, "Ranking channels"):
        readers = []
        for node in (layer.node for layer in job.readers(group) if layer.node in statistics.inputs):
            readers.append(_Reader(job, executor, Layer(node), group))
            uses[node] -= 1
            if not uses[node]:
                del statistics.inputs[node], statistics.gradients[node]
        if criterion in CRITERIA:
            scores = sum((reader.scores(CRITERIA[criterion]) for reader in readers), saliency)
        ranking = job.rankings[group] = _eliminate(group, readers, saliency, scores)
        if job.has_speed_goal and readers and all(map(Layer.fits, group.consumers)):
            steps, nodes = trial_steps(group.steps), [reader.layer.node for reader in readers]
            units = ranking.order[:steps].ravel()
            changes = {reader.layer: reader.change_without(units) for reader in readers}
            sources, seen = [node.output for node in nodes], [node.inputs[0] for node in nodes]
            statistics.trials[group] = Trial(
                sources, seen, partial(_effect, changes, len(group.consumers) / len(readers)), steps
            )
    for gathered in (
        statistics.inputs,
        statistics.gradients,
        statistics.saliency,
        statistics.first_order,
    ):
        gathered.clear()


def _effect(
    changes: Mapping[Layer, tuple[Tensor, Tensor]],
    thinning: float,
    tensors: Mapping[Value, Tensor],
    slopes: Mapping[Value, Tensor],
) -> Tensor:
    each = [layer.effect(*change, tensors, slopes) for layer, change in changes.items()]
    return torch.stack(each).sum(0) * thinning


def _saliency(job: Job) -> Array:
    """By label, the loss at the readers that cannot be refitted."""
    labels = job.analysis.labels
    loss = np.zeros(labels.count)
    for axis, saliency in job.statistics.saliency.items():
        np.add.at(loss, labels.of(axis), saliency.numpy(force=True))
    return loss


class _Reader:
    """One layer's view of a group: the inverse covariance and the weights of its columns."""

    def __init__(self, job: Job, executor: Executor, layer: Layer, group: Group) -> None:
        node, moments = layer.node, job.statistics.inputs[layer.node]
        axis = job.analysis.rules[node].contracted[0]
        labels = np.repeat(job.analysis.labels.of(axis), layer.taps)
        own = np.flatnonzero(np.isin(labels, group.units))
        by_label = np.argsort(labels[own], kind="stable")
        self._labels, self._places = labels[own][by_label], torch.as_tensor(by_label)

        self.layer, self._all_labels, self._mean = layer, labels, moments.mean().float()
        self._trial_type = torch.bfloat16 if job.is_rough else torch.float32
        self._own, self._label_count = own, job.analysis.labels.count
        self._first_order = job.statistics.first_order.get(axis)
        self._matrix = layer.matrix(executor.static(node.inputs[1])).float()

        # Columns are scaled to one size, which lets single precision do.
        centre = layer.absorbed(executor, moments.mean())
        covariance, self._centre = moments.scatter(centre) / moments.count, centre.float()
        self._variances = (covariance.diagonal() - (moments.mean() - centre) ** 2).clamp_min(0)
        spread = floored(covariance.diagonal(), centre, 1)
        self._scale = spread.sqrt().float()
        covariance = covariance.div_(spread.sqrt()).div_(spread.sqrt()[:, None]).float()
        covariance.diagonal().add_(ridge_for(layer.columns, moments.count))
        self._whole_inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        self.inverse = _principal(self._whole_inverse, torch.as_tensor(own))
        self._live = torch.ones(len(own), dtype=torch.bool)

        gradients = job.statistics.gradients[node]
        fisher = gradients.scatter(gradients.origin)
        fisher.diagonal().add_(1e-3 * fisher.diagonal().mean() + 1e-30)
        root = torch.linalg.cholesky(fisher).float()
        weight = root[own] if layer.widens else product(self._matrix.T[own], root.T)
        self.weight = (weight * self._scale[own, None]).contiguous()

    def scores(self, criterion: Criterion) -> Array:
        """By label."""
        own, taps = self._own, self.layer.taps
        first = (
            self._mean * 0
            if self._first_order is None
            else self._first_order.repeat_interleave(taps) / taps
        )
        curvature = self.weight.square().sum(1) / self._scale[own].square()
        parts = (self._matrix[:, own], self._mean[own], self._variances[own], curvature, first[own])
        scores = np.asarray(
            criterion(Evidence(self.layer.node.name, *(t.numpy(force=True) for t in parts)))
        )
        if scores.shape != own.shape or not np.isfinite(scores).all():
            raise InputError(
                f"the criterion must give {len(own)} finite scores for {self.layer.node}"
            )
        return np.bincount(self._all_labels[own], scores, self._label_count)

    def change_without(self, units: Array) -> tuple[Tensor, Tensor]:
        """What removing these units and refitting the rest adds to the matrix and the bias."""
        gone = np.flatnonzero(np.isin(self._all_labels, units))
        rows, weight = self._whole_inverse[gone], (self._matrix[:, gone] * self._scale[gone]).T
        lost = torch.cholesky_solve(weight, torch.linalg.cholesky(rows[:, gone]))
        change = (product(-lost.T, rows.T) / self._scale).to(self._trial_type)
        return change, (-change.float() @ self._centre).to(self._trial_type)

    def columns(self, units: Array) -> Tensor:
        """One row for each unit of a cell; these all have equally many columns."""
        starts, ends = (np.searchsorted(self._labels, units, side) for side in ("left", "right"))
        return self._places[starts[:, None] + np.arange(ends[0] - starts[0])]

    def losses(self, units: Array) -> Array:
        columns = self.columns(units)
        if not columns.numel():
            return np.zeros(len(units))
        weight = self.weight.index_select(0, columns.flatten()).unflatten(0, columns.shape)
        blocks = self.inverse[columns[:, :, None], columns[:, None, :]]
        solved: Tensor = torch.linalg.solve(blocks, weight @ weight.mT)
        return (solved.diagonal(0, 1, 2).sum(1) / 2).numpy(force=True)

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
        self._live[columns] = False
        if self._live.sum() < LIVE_SHARE * len(self._live):
            live = self._live.nonzero()[:, 0]
            self.inverse, self.weight = _principal(self.inverse, live), self.weight[live]
            self._places = (self._live.cumsum(0) - 1)[self._places]
            self._live = self._live[live]
        return float(lost.square().sum()) / 2


def _principal(symmetric: Tensor, kept: Tensor) -> Tensor:
    """Whole rows are copied fastest, and a transposed symmetric matrix is itself."""
    rows = symmetric if symmetric.is_contiguous() else symmetric.T
    return rows.index_select(0, kept).T.contiguous().index_select(0, kept)


def _eliminate(
    group: Group, readers: list[_Reader], saliency: Array, fixed: Array | None
) -> Ranking:
    """`fixed` scores, if given, decide the order."""
    steps, remaining = group.steps, list(group.cells)
    per_step = [len(cell) // steps for cell in group.cells]
    order, losses = [], [np.zeros(1)]
    for done in range(0, steps, stride := max(1, steps // ROUNDS)):
        count = min(stride, steps - done)
        leaving, estimates = [], np.full(count, 1e-30)
        for index, (units, each) in enumerate(zip(remaining, per_step, strict=True)):
            scores = sum((reader.losses(units) for reader in readers), saliency[units])
            ranked = np.argsort(scores if fixed is None else fixed[units], kind="stable")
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
