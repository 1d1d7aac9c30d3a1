"""The order in which a choice loses its steps, and what each costs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .graph import Array
from .groups import Group


@dataclass(frozen=True)
class Ranking:
    """`order[i]` holds the units of a group's i-th step to go; `loss[n]` is that of n steps."""

    order: Array
    loss: Array

    @classmethod
    def of_curve(cls, loss: Array) -> Ranking:
        """For a choice that has no units to order."""
        return cls(np.zeros((len(loss) - 1, 0), int), loss)

    @classmethod
    def of_scores(cls, group: Group, scores: Array) -> Ranking:
        """`scores` is indexed by label; the lowest of each cell go first."""
        ranked = (cell[np.argsort(scores[cell], kind="stable")] for cell in group.cells)
        order = np.hstack([cell.reshape(group.steps, -1) for cell in ranked])
        return cls(order, np.cumsum([0, *scores[order].sum(1)]))

    def removed(self, kept_steps: int) -> Array:
        return self.order[: len(self.order) - kept_steps].ravel()
