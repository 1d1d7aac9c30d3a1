"""Predicts latency for any widths, from kernels measured at a few tile-aligned ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import product

import numpy as np

from .analysis import Analysis
from .barriers import Barrier
from .cut import Cut
from .graph import Array, Axis, Shape, Value
from .groups import Group
from .kernels import Kernel, Region, find_regions
from .lut import Lut
from .progress import Progress
from .tiles import aligned_steps

# The shares of a width at which kernels are measured. From one tile-aligned width to another,
# time is close to linear in each width; within a tile, it is that of the whole tile.
MEASURED_SHARES = np.linspace(0, 1, 7)

# What the search decides on: how much of a group stays, or whether a gate does.
Choice = Group | Barrier
Shares = Mapping[Choice, float | Array]
# The share of an axis that each group holds. Axes with the same mix shrink in proportion.
Mix = frozenset[tuple[Group, Fraction]]


class Price:
    """One region's time, as a function of each of its widths."""

    def __init__(
        self, region: Region, analysis: Analysis, aligned: Mapping[Group, list[int]]
    ) -> None:
        self.region, self._analysis, self._aligned = region, analysis, aligned
        self._mixes = {axis: self._mix(axis) for value in region.values for axis in value.axes()}
        self.mixes = [mix for mix in dict.fromkeys(self._mixes.values()) if mix]
        self.grid = [self._points(mix) for mix in self.mixes]
        self.table: Array = np.zeros(())
        self.gate: Barrier | None = None  # with which it goes altogether
        self._terms = [[(group, float(part)) for group, part in mix] for mix in self.mixes]
        self._knots = [np.array(points, float) for points in self.grid]

    @property
    def choices(self) -> set[Choice]:
        groups: set[Choice] = {group for mix in self.mixes for group, _ in mix}
        return groups | ({self.gate} if self.gate else set())

    def _mix(self, axis: Axis) -> Mix:
        blocks = self._analysis.blocks.get(axis.value)
        axis = blocks.axis if blocks and axis.dim == 1 else axis
        shares = self._analysis.shares(axis).items()
        return frozenset(
            (g, Fraction(n, axis.size)) for g, n in shares if len(self._aligned[g]) > 1
        )

    def _points(self, mix: Mix) -> list[Fraction]:
        def removed(group: Group, share: float) -> Fraction:
            kept = min(self._aligned[group], key=lambda steps: abs(steps / group.steps - share))
            return 1 - Fraction(kept, group.steps)

        lost = (
            sum(part * removed(group, share) for group, part in mix) for share in MEASURED_SHARES
        )
        return sorted({Fraction(1) - share for share in lost})

    def kernels(self) -> list[Kernel]:
        return [self._kernel(dict(zip(self.mixes, p, strict=True))) for p in product(*self.grid)]

    def _kernel(self, scale: Mapping[Mix, Fraction]) -> Kernel:
        factors = {axis: float(scale[mix]) for axis, mix in self._mixes.items() if mix}

        def shape_of(value: Value) -> Shape:
            return tuple(round(axis.size * factors.get(axis, 1)) for axis in value.axes())

        return self.region.kernel(shape_of)

    def at(self, kept: Shares) -> Array:
        """Multilinear interpolation; one share may be an array of candidates."""
        corners: list[tuple[tuple[Array, ...], Array]] = [((), np.ones(()))]
        for terms, knots in zip(self._terms, self._knots, strict=True):
            scale = 1 - sum(part * (1 - kept.get(group, 1)) for group, part in terms)
            place = np.interp(scale, knots, np.arange(len(knots)))
            low = np.minimum(place.astype(int), len(knots) - 2)
            sides = ((low, low + 1 - place), (low + 1, place - low))
            corners = [((*at, i), weight * w) for at, weight in corners for i, w in sides]
        time = sum(weight * self.table[at] for at, weight in corners)
        return np.asarray(time * (kept.get(self.gate, 1) if self.gate else 1))


class CostModel:
    """What it measures depends on the model and the target alone, so one table serves any goal."""

    def __init__(self, analysis: Analysis, lut: Lut, progress: Progress) -> None:
        self._aligned = aligned_steps(analysis, lut)
        self.prices = [Price(r, analysis, self._aligned) for r in find_regions(analysis.graph)]
        times = lut.prices([price.kernels() for price in self.prices], progress)
        gates = {node: gate for gate in analysis.barriers if gate.gate for node in gate.nodes}
        self.touching: dict[Choice, list[Price]] = defaultdict(list)
        for price, measured in zip(self.prices, times, strict=True):
            price.table = np.reshape(measured, [len(points) for points in price.grid])
            price.gate = gates.get(price.region.nodes[0])
            for choice in price.choices:
                self.touching[choice].append(price)

    def share(self, choice: Choice, steps: int | Array) -> float | Array:
        """What keeping that many steps costs as: a tile that is begun counts in full."""
        if isinstance(choice, Barrier):
            return steps * 1.0
        aligned = np.array(self._aligned[choice])
        return np.asarray(aligned[np.searchsorted(aligned, steps)] / choice.steps)

    def shares(self, cut: Cut) -> dict[Choice, float | Array]:
        steps = {g: cut.width(g) * g.steps // g.width for g in self._aligned}
        shares: dict[Choice, float | Array] = {g: self.share(g, kept) for g, kept in steps.items()}
        return shares | dict.fromkeys(cut.gates, 0.0)

    def latency(self, kept: Shares, prices: Sequence[Price] | None = None) -> Array:
        """Milliseconds, of the whole graph or of some regions. What `kept` omits stays whole."""
        return np.asarray(sum(p.at(kept) for p in (self.prices if prices is None else prices)))

    def neighbours(self, choice: Choice) -> set[Choice]:
        """Those whose cost changes with this one, itself included."""
        return {choice}.union(*(price.choices for price in self.touching[choice]))
