"""Chooses a legal width for each group: the least loss within a latency budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .cost import CostModel
from .graph import Array
from .groups import Group


@dataclass(frozen=True)
class Ranking:
    """`order[i]` holds the units of a group's i-th step to go; `loss[n]` is that of n steps."""

    order: Array
    loss: Array

    def removed(self, kept_steps: int) -> Array:
        return self.order[: len(self.order) - kept_steps].ravel()


def search_widths(
    cost: CostModel,
    legal: Mapping[Group, list[int]],
    rankings: Mapping[Group, Ranking],
    budget: float,
) -> dict[Group, int]:
    """The steps that each group keeps. Short of the budget, the fastest widths found.

    Each move narrows the group that loses least for the time that it saves, given the others'
    widths. A layer's time is a product of two widths, which rules out a linear programme.
    """
    steps = {group: group.steps for group in legal}
    shares: dict[Group, float | Array] = dict.fromkeys(legal, 1.0)

    def moves(group: Group) -> tuple[Array, Array, Array]:
        widths = np.array([kept for kept in legal[group] if kept <= steps[group]])
        times = cost.latency({**shares, group: widths / group.steps}, cost.touching[group])
        saved = np.broadcast_to(times, widths.shape)[-1] - np.broadcast_to(times, widths.shape)
        loss = rankings[group].loss[group.steps - widths]
        useful = saved > 0
        return widths[useful], saved[useful], (loss - loss[-1])[useful]

    options = {group: moves(group) for group in legal}
    excess = float(cost.latency(shares)) - budget
    while excess > 0:
        # Time saved beyond the budget is worth nothing, which makes the last move a small one.
        rates = {
            group: loss / np.minimum(saved, excess)
            for group, (widths, saved, loss) in options.items()
            if len(widths)
        }
        if not rates:
            break
        group = min(rates, key=lambda candidate: rates[candidate].min())
        widths, saved, _ = options[group]
        best = len(widths) - 1 - int(rates[group][::-1].argmin())
        steps[group], excess = int(widths[best]), excess - float(saved[best])
        shares[group] = steps[group] / group.steps
        options.update((other, moves(other)) for other in cost.neighbours(group))
    return steps
