"""The criteria by which the units of a group are put in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .graph import Array


@dataclass(frozen=True)
class Evidence:
    """What calibration saw at a layer that reads a group. Arrays have an entry for each column."""

    layer: str
    weight: Array  # (outputs, columns)
    mean: Array
    variance: Array
    curvature: Array  # of the divergence from the original, in each input
    first_order: Array  # the mean square of an input times its gradient


# Scores each column. A unit's score is the sum over its columns and layers; the lowest goes first.
Criterion = Callable[[Evidence], Array]

# Optimal Brain Surgeon scores anew after each removal, and magnitude also reads the producers.
SURGEON, MAGNITUDE = "obs", "magnitude"

CRITERIA: dict[str, Criterion] = {
    "activation": lambda seen: (seen.variance + seen.mean**2) * (seen.weight**2).sum(0),
    "taylor": lambda seen: seen.first_order,
    "obd": lambda seen: seen.variance * seen.curvature,
}


def register_criterion(name: str, criterion: Criterion) -> None:
    """Make a criterion available as `criterion=name`."""
    CRITERIA[name] = criterion
