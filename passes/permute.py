"""Reorders each group's channels so that an N:M pattern keeps more of the weights that read them.

Every tensor that holds the channels is stored in the new order, so it costs nothing at run time.
"""

from __future__ import annotations

from math import ceil

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..compiler.execute.executor import Executor
from ..compiler.execute.layers import Layer
from ..compiler.graph import Array, Node
from ..compiler.sparsity import Pattern
from .job import Job
from .sparsity import is_sparse

# Rows are thinned out where one round would compare more elements than this.
COMPARISONS = 2e8


def permute_channels(job: Job) -> None:
    pattern, cut = job.settings.pattern, job.cut
    if pattern is None or not pattern.bundle or not cut.sparse:
        return
    executor, order = Executor(job.analysis, ()), np.arange(job.analysis.labels.count)
    axes = (axis for value in job.source.unmovable for axis in value.axes())
    unmovable = {group for axis in axes for group in job.analysis.shares(axis)}
    for group in job.progress(job.analysis.prunable, "Ordering channels"):
        readers = [node for node in group.consumers if node in cut.sparse]
        is_fixed = (
            group in unmovable
            or job.kept.intersection(group.producers)
            or any(
                Layer.fits(node) and is_sparse(executor, node, pattern) for node in group.consumers
            )
        )
        for cell in [] if is_fixed else group.cells:
            if found := _scores(job, executor, cell, readers, pattern):
                units, scores = found
                order[units] = units[best_order(scores, pattern)]
    job.cut = cut.permuted(order)


def _scores(
    job: Job, executor: Executor, cell: Array, readers: list[Node], pattern: Pattern
) -> tuple[Array, Tensor] | None:
    """The kept units, and a row of weight sizes for each, from layers that read whole bundles."""
    units, parts = None, []
    for node in readers:
        layer, axis = Layer(node), job.analysis.rules[node].contracted[0]
        labels = job.analysis.labels.of(axis)
        kept = np.flatnonzero(~job.cut.gone(axis))
        places = np.flatnonzero(np.isin(labels[kept], cell))
        own = labels[kept[places]]
        is_bundled = len(own) > pattern.bundle and not len(own) % pattern.bundle
        if not is_bundled or len(np.unique(own)) < len(own) or np.ptp(places) >= len(own):
            continue
        if places[0] % pattern.bundle or (units is not None and (own != units).any()):
            continue
        units, matrix = own, layer.matrix(executor.static(node.inputs[1])).float()
        energy = matrix.square() * job.statistics.spreads.get(node, torch.ones(()))
        energy = (
            energy.view(len(matrix), -1, layer.taps)[:, kept[places]].transpose(0, 1).flatten(1)
        )
        parts.append(energy / energy.sum().clamp_min(1e-30))
    return None if units is None else (units, torch.cat(parts, 1))


def best_order(scores: Tensor, pattern: Pattern) -> Array:
    """Deals the channels out by strength, then reassigns one from each bundle at a time."""
    size, kept = pattern.bundle, round((1 - pattern.zeros) * pattern.bundle)
    ranked = scores.sum(1).argsort(descending=True, stable=True).view(size, -1)
    bundles = torch.stack([row.flip(0) if i % 2 else row for i, row in enumerate(ranked)], 1)
    some = scores[:, :: ceil(len(bundles) ** 2 * scores.shape[1] / COMPARISONS)].contiguous()
    for slot in range(size):
        others = some[bundles[:, torch.arange(size) != slot]]
        # A channel adds what it has above the weakest that the others would keep. Up to terms
        # that no assignment changes, that is half of its distance from that threshold.
        thresholds = others.sort(1, descending=True).values[:, kept - 1]
        gains = torch.cdist(thresholds, some[bundles[:, slot]], p=1)
        _, chosen = linear_sum_assignment(gains.numpy(force=True), maximize=True)
        bundles[:, slot] = bundles[:, slot][chosen]

    def retained(order: Tensor) -> float:
        return float(scores[order.view(-1, size)].topk(kept, 1).values.double().sum())

    return max(torch.arange(len(scores)), bundles.flatten(), key=retained).numpy(force=True)
