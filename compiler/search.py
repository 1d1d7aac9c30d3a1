"""Chooses a legal width for each group: the least loss within a latency budget."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from typing import NamedTuple

import numpy as np

from .blocks import Block
from .cost import Choice, CostModel
from .cut import Cut
from .graph import Array
from .groups import Group
from .ranking import Ranking
from .report import Rewrite


def search_widths(
    cost: CostModel,
    legal: Mapping[Choice, list[int]],
    rankings: Mapping[Choice, Ranking],
    budget: float,
) -> dict[Choice, int]:
    """The steps that each group keeps. Short of the budget, the fastest widths found.

    A layer's time is a product of two widths, which rules out a linear programme. Greedy
    narrowing comes close; then each group tries to buy a width back at the others' expense.
    """
    best = _Widths(cost, legal, rankings, budget)
    best.narrow()
    for group in legal if best.excess <= 0 else ():
        for wider in [kept for kept in legal[group] if kept > best.steps[group]][:2]:
            trial = best.copy()
            trial.set(group, wider)
            trial.narrow(spared=group)
            if trial.excess <= 0 and trial.loss() < best.loss():
                best = trial
    return best.steps | {choice: choice.steps for choice in best.void()}


def rank_rewrites(
    cost: CostModel, legal: Mapping[Choice, list[int]], rankings: Mapping[Choice, Ranking], cut: Cut
) -> list[Rewrite]:
    """What the cut takes, and the next step of each choice, by loss for the time saved."""
    shares, rewrites = cost.shares(cut), []
    void = {choice for block in cut.blocks for choice in cost.inside(block)}
    for choice, widths in legal.items():
        if choice in void:
            continue
        if isinstance(choice, Group):
            unit = choice.width // choice.steps
            kind, kept = "narrow", cut.width(choice) // unit
        else:
            kind, unit, kept = choice.rewrite, 1, cut.rewrites.get(choice, choice.steps)
        narrower = [width for width in widths if width < kept]
        moves = [(choice.steps, kept)] * (kept < choice.steps) + [(kept, w) for w in narrower[-1:]]
        for move in map(np.array, moves):
            times = cost.latency(shares | {choice: cost.share(choice, move)}, cost.touching[choice])
            saved = -np.diff(np.broadcast_to(times, 2)).item()
            loss = np.diff(rankings[choice].loss[choice.steps - move]).item()
            before, after = (move * unit).tolist()
            rewrites.append(
                Rewrite(choice.name, kind, before, after, after == kept * unit, saved, loss)
            )
    return sorted(rewrites, key=lambda r: r.loss / r.saved_ms if r.saved_ms > 0 else np.inf)


class _Moves(NamedTuple):
    """For each legal width of a group, the time that it saves and the loss that it adds."""

    saved: Array
    lost: Array
    useful: Array  # the narrower widths that do save time, widest first


class _Widths:
    def __init__(
        self,
        cost: CostModel,
        legal: Mapping[Choice, list[int]],
        rankings: Mapping[Choice, Ranking],
        budget: float,
    ) -> None:
        self._cost, self._legal, self._rankings = cost, legal, rankings
        self.steps = {group: group.steps for group in legal}
        self._shares: dict[Choice, float | Array] = dict.fromkeys(legal, 1.0)
        self._inside = {
            block: [choice for choice in cost.inside(block) if choice in legal]
            for block in legal
            if isinstance(block, Block)
        }
        self.excess = float(cost.latency(self._shares)) - budget
        self._moves = {group: self._find_moves(group) for group in legal}

    def copy(self) -> _Widths:
        other = copy(self)
        other.steps, other._shares = dict(self.steps), dict(self._shares)
        other._moves = dict(self._moves)
        return other

    def void(self) -> list[Choice]:
        """The choices inside removed blocks."""
        return [
            c for block, inside in self._inside.items() if not self.steps[block] for c in inside
        ]

    def _lost(self, choices: Iterable[Choice]) -> float:
        return float(sum(self._rankings[c].loss[c.steps - self.steps[c]] for c in choices))

    def loss(self) -> float:
        return self._lost(self.steps) - self._lost(dict.fromkeys(self.void()))

    def _find_moves(self, group: Choice) -> _Moves:
        widths, now = np.array(self._legal[group]), self._legal[group].index(self.steps[group])
        candidates = {**self._shares, group: self._cost.share(group, widths)}
        times = np.broadcast_to(
            self._cost.latency(candidates, self._cost.touching[group]), widths.shape
        )
        loss = self._rankings[group].loss[group.steps - widths]
        if isinstance(group, Block):  # its loss replaces that of the cuts inside it
            loss = (loss - self._lost(self._inside[group])).clip(min=0)
        saved = times[now] - times
        return _Moves(saved, loss - loss[now], np.flatnonzero(saved[:now] > 0)[::-1])

    def set(self, group: Choice, kept: int) -> None:
        self.excess -= self._moves[group].saved[self._legal[group].index(kept)]
        self.steps[group], self._shares[group] = kept, self._cost.share(group, kept)
        affected = self._cost.neighbours(group) & self._legal.keys()
        self._moves.update((other, self._find_moves(other)) for other in affected)

    def narrow(self, spared: Choice | None = None) -> None:
        """Take the moves that lose least for the time that they save, until the budget is met."""
        while self.excess > 0:
            # Time saved beyond the budget is worth nothing, which makes the last move a small one.
            rates = {
                group: lost[useful] / np.minimum(saved[useful], self.excess)
                for group, (saved, lost, useful) in self._moves.items()
                if len(useful) and group is not spared
            }
            if not rates:
                return
            group = min(rates, key=lambda candidate: rates[candidate].min())
            self.set(group, self._legal[group][self._moves[group].useful[rates[group].argmin()]])
