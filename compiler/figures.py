"""Figures with 95% intervals, and those that labels give. A negative label marks no class."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest, norm

from .graph import Array
from .limits import DROP, recall_name
from .report import Figure

# Labels are for another task if the original predicts them no better than this above chance, or
# if renumbering the classes that have enough samples would gain this much.
ABOVE_CHANCE, RENUMBERING_GAIN, ENOUGH_SAMPLES = 0.05, 0.1, 10


def mean_figure(samples: Array, through: Callable[[float], float] = float) -> Figure:
    """Each sample is one item's figure, or its paired difference."""
    mean = float(np.mean(samples))
    margin = float(norm.ppf(0.975) * np.std(samples)) / max(len(samples) - 1, 1) ** 0.5
    low, high = sorted((through(mean - margin), through(mean + margin)))
    return Figure(through(mean), (low, high))


def _share(hits: Array) -> Figure:
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return Figure(float(hits.mean()), (float(low), float(high)))


def labels_fit(predicted: Array, labels: Array, classes: int) -> bool:
    if len(labels) != len(predicted) or not 0 <= labels.max() < classes:
        return False
    predicted, labels = predicted[labels >= 0].astype(int), labels[labels >= 0]
    common = np.flatnonzero(np.bincount(labels) >= ENOUGH_SAMPLES)
    confusion = np.array([np.bincount(predicted[labels == c], minlength=classes) for c in common])
    renumbered = confusion[linear_sum_assignment(confusion, maximize=True)] if len(common) else ()
    gain = (sum(renumbered) - np.isin(labels[predicted == labels], common).sum()) / len(labels)
    return bool(
        np.mean(predicted == labels) > 1 / classes + ABOVE_CHANCE and gain < RENUMBERING_GAIN
    )


def label_figures(before: Array, after: Array, labels: Array) -> dict[str, Figure]:
    was_right, is_right = ((own == labels)[labels >= 0] for own in (before, after))
    figures = {"accuracy": _share(is_right), "original_accuracy": _share(was_right)}
    figures[DROP] = mean_figure(100 * (was_right.astype(float) - is_right))
    known = labels[labels >= 0]
    return figures | {
        recall_name(c): _share(is_right[known == c]) for c in np.unique(known).tolist()
    }
