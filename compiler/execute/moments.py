"""Streaming means and covariances."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..barriers import Barrier
from ..cost import Choice
from ..graph import Axis, Node, Value
from ..heads import HeadWidth
from .bases import Basis
from .ops import product

# Rows wait until there are this many, as each product also costs a pass over the sums.
BLOCK_ROWS = 1024
# Only the lower triangle is computed, in bands of this many columns.
BAND = 384
# The share of a group by whose removal its loss curve is rescaled.
TRIAL_SHARE = 0.35


def ridge_for(columns: int, rows: int) -> float:
    """As a share of each variance. A fit to few rows promises repairs that it cannot keep."""
    return 0.005 + 0.25 * columns / rows


def floored(spread: Tensor, mean: Tensor, count: int) -> Tensor:
    """What to scale a ridge by. Columns that barely vary, even all of them, still get one."""
    return spread + 1e-3 * spread.mean() + 1e-4 * count * mean.square().mean() + 1e-30


class Moments:
    """Sums of rows and of their outer products, taken about `origin` to keep float32 accurate."""

    def __init__(self, origin: Tensor) -> None:
        self.origin, self.count = origin.float(), 0
        self._sum = torch.zeros_like(origin, dtype=torch.float64)
        self._lower = self.origin.new_zeros(len(origin), len(origin))
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)
        self._waiting.append(rows.float() - self.origin)
        if sum(map(len, self._waiting)) >= min(BLOCK_ROWS, 2 * len(self.origin)):
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            self._sum += rows.sum(0)
            columns = rows.T.contiguous()
            for start in range(0, len(columns), BAND):
                band = slice(start, start + BAND)
                self._lower[start:, band] += product(columns[start:], columns[band])

    def mean(self) -> Tensor:
        self._flush()
        return self.origin + self._sum / max(self.count, 1)

    def scatter(self, about: Tensor) -> Tensor:
        """The sum of outer products of the rows less `about`, in float64."""
        self._flush()
        shift = (self.origin - about).double()
        total = (self._lower.tril() + self._lower.tril(-1).T).double()
        middle = self._sum + self.count * shift / 2
        return total.addr_(middle, shift).addr_(shift, middle)


def trial_steps(steps: int) -> int:
    return max(1, round(steps * TRIAL_SHARE))


@dataclass
class Trial:
    """One real cut, by `steps`.

    `effect` takes the tensors of some items, and their gradients at `sources`. It gives the
    first-order change of each item's outputs.
    """

    sources: list[Value]
    seen: list[Value]
    effect: Callable[[Mapping[Value, Tensor], Mapping[Value, Tensor]], Tensor]
    steps: int = 1


@dataclass
class Statistics:
    """What calibration learns about the unpruned model."""

    inputs: dict[Node, Moments] = field(default_factory=dict)
    # Of the gradients at each layer's output, or at its columns if those are fewer, scaled so
    # that their scatter is one item's Fisher information.
    gradients: dict[Node, Moments] = field(default_factory=dict)
    # The loss of zeroing each position, on axes that something other than a plain layer reads.
    saliency: dict[Axis, Tensor] = field(default_factory=dict)
    first_order: dict[Axis, Tensor] = field(default_factory=dict)  # the same, at plain layers
    spreads: dict[Node, Tensor] = field(default_factory=dict)  # of a sparse layer's columns
    # For each layer and calibrated chunk, how much each item's rows matter; 0 for padding.
    row_weights: dict[Node, list[Tensor]] = field(default_factory=dict)
    trials: dict[Choice, Trial] = field(default_factory=dict)
    gate_means: dict[Barrier, Tensor] = field(default_factory=dict)
    bases: dict[HeadWidth, list[Basis]] = field(default_factory=dict)

    def weights_of(self, layer: Node, chunk: int, items: int, rows: int) -> Tensor:
        """A chunk that was not calibrated gets the mean weight of each position."""
        known = self.row_weights[layer]
        if chunk < len(known):
            return known[chunk]
        alike = [weights for weights in known[:16] if weights.shape[1] == rows]
        return (torch.cat(alike).mean(0) if alike else torch.ones(rows)).expand(items, rows)
