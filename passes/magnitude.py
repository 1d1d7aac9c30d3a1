"""Ranks units by the size of their weights, which needs no data."""

from __future__ import annotations

from collections.abc import Callable
from string import ascii_letters

import numpy as np

from ..compiler.analysis import Analysis
from ..compiler.graph import Array, Value
from ..compiler.ranking import Ranking
from .job import Job


def magnitudes(analysis: Analysis, read: Callable[[Value], Array] = Value.array) -> Array:
    """By label. Every weight matrix that holds a unit has an equal say, whatever its scale."""
    labels = analysis.labels
    scores = np.zeros(labels.count)
    for value in analysis.graph.constants:
        axes = [axis for axis in value.axes() if analysis.shares(axis)]
        if not axes or value.rank < 2:
            continue
        array, letters = read(value).astype(np.float32, copy=False), ascii_letters[: value.rank]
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
        job.rankings[group] = Ranking.of_scores(group, scores)
