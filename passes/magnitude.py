"""Ranks units by the size of their weights, which needs no data."""

from __future__ import annotations

from string import ascii_letters

import numpy as np

from ..compiler.analysis import Analysis
from ..compiler.graph import Array
from ..compiler.search import Ranking
from .job import Job


def magnitudes(analysis: Analysis) -> Array:
    """By label. Every weight matrix that holds a unit has an equal say, whatever its scale."""
    labels = analysis.labels
    scores = np.zeros(labels.count)
    for value in analysis.graph.constants:
        axes = [axis for axis in value.axes() if analysis.shares(axis)]
        if not axes or value.rank < 2:
            continue
        array, letters = value.array().astype(np.float32, copy=False), ascii_letters[: value.rank]
        if value.dtype == "uint8":
            array = array - np.median(array)
        for axis in axes:
            energy = np.nan_to_num(
                np.einsum(f"{letters},{letters}->{letters[axis.dim]}", array, array)
            )
            np.add.at(scores, labels.of(axis), energy / (energy.mean() or 1))
    return scores


def rank_by_magnitude(job: Job) -> None:
    scores = magnitudes(job.analysis)
    for group in job.groups:
        ranked = (cell[np.argsort(scores[cell], kind="stable")] for cell in group.cells)
        order = np.hstack([cell.reshape(group.steps, -1) for cell in ranked])
        job.rankings[group] = Ranking(order, np.cumsum([0, *scores[order].sum(1)]))
