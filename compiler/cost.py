"""Predicts latency for any widths, from kernels measured at a few of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import product

import numpy as np

from .analysis import Analysis
from .graph import Array, Axis, Shape, Value
from .groups import Group
from .kernels import Kernel, Region, find_regions
from .lut import Lut
from .progress import Progress

# The shares of a width at which kernels are measured. Between tile-aligned widths, time is close
# to linear in each width.
MEASURED_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)

# The share of an axis that each group holds. Axes with the same mix shrink in proportion.
Mix = frozenset[tuple[Group, Fraction]]
Shares = Mapping[Group, float | Array]


class Price:
    """One region's time, as a function of each of its widths."""

    def __init__(
        self, region: Region, analysis: Analysis, legal: Mapping[Group, list[int]]
    ) -> None:
        self.region, self._analysis, self._legal = region, analysis, legal
        mixes = (self._mix(axis) for value in region.values for axis in value.axes())
        self.mixes = [mix for mix in dict.fromkeys(mixes) if mix]
        self.grid = [self._points(mix) for mix in self.mixes]
        self.table: Array = np.zeros(())
        self._terms = [[(group, float(part)) for group, part in mix] for mix in self.mixes]
        self._knots = [np.array(points, float) for points in self.grid]

    def _mix(self, axis: Axis) -> Mix:
        blocks = self._analysis.blocks.get(axis.value)
        axis = blocks.axis if blocks and axis.dim == 1 else axis
        shares = self._analysis.shares(axis).items()
        return frozenset((g, Fraction(n, axis.size)) for g, n in shares if g in self._legal)

    def _points(self, mix: Mix) -> list[Fraction]:
        def removed(group: Group, share: float) -> Fraction:
            kept = min(self._legal[group], key=lambda steps: abs(steps / group.steps - share))
            return 1 - Fraction(kept, group.steps)

        return sorted(
            {
                Fraction(1) - sum(part * removed(group, share) for group, part in mix)
                for share in MEASURED_SHARES
            }
        )

    def kernels(self) -> list[Kernel]:
        return [self._kernel(dict(zip(self.mixes, p, strict=True))) for p in product(*self.grid)]

    def _kernel(self, scale: Mapping[Mix, Fraction]) -> Kernel:
        def shape_of(value: Value) -> Shape:
            return tuple(round(a.size * scale.get(self._mix(a), 1)) for a in value.axes())

        return self.region.kernel(shape_of)

    def at(self, kept: Shares) -> Array:
        """Multilinear interpolation; one group's share may be an array of candidates."""
        corners: list[tuple[tuple[Array, ...], Array]] = [((), np.ones(()))]
        for terms, knots in zip(self._terms, self._knots, strict=True):
            scale = 1 - sum(part * (1 - kept[group]) for group, part in terms)
            place = np.interp(scale, knots, np.arange(len(knots)))
            low = np.minimum(place.astype(int), len(knots) - 2)
            sides = ((low, low + 1 - place), (low + 1, place - low))
            corners = [((*at, i), weight * w) for at, weight in corners for i, w in sides]
        return np.asarray(sum(weight * self.table[at] for at, weight in corners))


class CostModel:
    """`legal` gives the steps that each searched group may keep; each has several."""

    def __init__(
        self, analysis: Analysis, legal: Mapping[Group, list[int]], lut: Lut, progress: Progress
    ) -> None:
        self.prices = [Price(region, analysis, legal) for region in find_regions(analysis.graph)]
        times = lut.prices([price.kernels() for price in self.prices], progress)
        self.touching: dict[Group, list[Price]] = defaultdict(list)
        for price, measured in zip(self.prices, times, strict=True):
            price.table = np.reshape(measured, [len(points) for points in price.grid])
            for group in {group for mix in price.mixes for group, _ in mix}:
                self.touching[group].append(price)

    def latency(self, kept: Shares, prices: Sequence[Price] | None = None) -> Array:
        """Milliseconds, of the whole graph or of some of its regions."""
        return np.asarray(sum(p.at(kept) for p in (self.prices if prices is None else prices)))

    def neighbours(self, group: Group) -> set[Group]:
        """The groups whose cost changes with this one's width, itself included."""
        mixes = (mix for price in self.touching[group] for mix in price.mixes)
        return {group} | {other for mix in mixes for other, _ in mix}
