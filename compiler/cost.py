"""Predicts latency for any widths, from kernels measured at tile-aligned ones."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from fractions import Fraction
from functools import partial
from itertools import product
from math import ceil, prod

import numpy as np

from .analysis import Analysis
from .barriers import Barrier
from .blocks import Block
from .cut import Cut, Rewritable
from .graph import Array, Axis, Node, Shape, Value
from .groups import Group
from .heads import HeadWidth
from .kernels import Kernel, Region, find_regions, in_int8, with_sparsity
from .lut import Lut
from .progress import Progress
from .sparsity import Pattern, SparseLayer
from .tiles import aligned_steps
from .tokens import Trim

# A kernel's widths are measured against each other at these shares, which shows how they interact.
# Each is also measured alone at every step of its staircase, which shows the cliffs.
MEASURED_SHARES = np.linspace(0, 1, 5)
# A step that is off the grid's slope by less than this is put down to noise.
CLIFF = 0.05
# A staircase is thinned out where all its kernels' tensors would have more elements than this.
STAIRCASE_ELEMENTS = 2**30

# What the search decides on.
Choice = Group | Rewritable
Shares = Mapping[Choice, float | Array]
# The share of an axis that each group holds. Axes with the same mix shrink in proportion.
Mix = frozenset[tuple[Group | HeadWidth, Fraction]]
Aligned = Mapping[Group | HeadWidth, list[int]]


class Price:
    """One region's time, as a function of each of its widths.

    An axis of heads times their width is measured by heads, and shrinks by both shares. An axis
    of that width alone is measured only if `inside_heads`, and otherwise priced as whole.
    """

    def __init__(
        self, region: Region, analysis: Analysis, aligned: Aligned, inside_heads: bool = True
    ) -> None:
        self.region, self._analysis, self._aligned = region, analysis, aligned
        self._mixes: dict[Axis, Mix] = {}
        factors: dict[Mix, list[Mix]] = {}
        for axis in (axis for value in region.values for axis in value.axes()):
            bands = analysis.banded.get(axis.value)
            source = bands.axis if bands and axis.dim == 1 else axis
            outer = self._mix(analysis.shares(source).items(), source)
            inner = self._mix(analysis.head_shares(source).items(), source)
            if mix := outer or (inner if inside_heads else None):
                self._mixes[axis] = mix
                factors.setdefault(mix, [outer, inner])
        self.mixes = list(factors)
        self.grid = [self._points(mix, MEASURED_SHARES) for mix in self.mixes]
        self.stairs = [self._points(mix, self._every_step(mix)) for mix in self.mixes]
        self._table: Array = np.zeros(())
        self._cliffs: list[tuple[int, Array, Array]] = []
        self.styles: list[Callable[[Kernel], Kernel]] = []
        self.sparse: Price | None = None  # the same region with a pattern of zeros
        self.sparse_choice: SparseLayer | None = None
        self.switches: list[Barrier | Block | Trim] = []  # with any of these it goes altogether
        self._factors = [
            [[(choice, float(part)) for choice, part in factor] for factor in own if factor]
            for own in factors.values()
        ]
        self._knots = [np.array(points, float) for points in self.grid]

    @property
    def choices(self) -> set[Choice]:
        widths = (choice for own in self._factors for terms in own for choice, _ in terms)
        return {*widths, *self.switches, *filter(None, [self.sparse_choice])}

    def _mix(self, shares: Iterable[tuple[Group | HeadWidth, int]], axis: Axis) -> Mix:
        return frozenset(
            (g, Fraction(n, axis.size)) for g, n in shares if len(self._aligned[g]) > 1
        )

    def _every_step(self, mix: Mix) -> Array:
        """Groups side by side on one axis take their steps together."""
        group = max((group for group, _ in mix), key=lambda g: (len(self._aligned[g]), g.name))
        shares: Array = np.array(self._aligned[group]) / group.steps
        elements = len(shares) * sum(value.size for value in set(self.region.values))
        return shares[:: -ceil(elements / STAIRCASE_ELEMENTS) or -1]

    def _points(self, mix: Mix, shares: Array) -> list[Fraction]:
        def removed(group: Group | HeadWidth, share: float) -> Fraction:
            aligned = self._aligned[group]
            kept = aligned[min(bisect_left(aligned, round(share * group.steps)), len(aligned) - 1)]
            return 1 - Fraction(kept, group.steps)

        lost = (sum(part * removed(group, share) for group, part in mix) for share in shares)
        return sorted({Fraction(1) - share for share in lost})

    def kernels(self) -> list[Kernel]:
        """The grid, then each staircase with the other widths whole."""
        grid = [dict(zip(self.mixes, point, strict=True)) for point in product(*self.grid)]
        whole = dict.fromkeys(self.mixes, Fraction(1))
        pairs = zip(self.mixes, self.stairs, strict=True)
        stairs = [whole | {mix: scale} for mix, scales in pairs for scale in scales]
        return [self._kernel(scale) for scale in grid + stairs]

    def styled(self, style: Callable[[Kernel], Kernel]) -> Price:
        """The same region, as yet unmeasured, with other kernels."""
        other = copy(self)
        other.styles, other._cliffs = [*self.styles, style], []
        return other

    def take_times(self, times: Sequence[float]) -> None:
        """Those of `kernels`, in their order."""
        shape = [len(points) for points in self.grid]
        ends = np.cumsum([prod(shape), *map(len, self.stairs)])
        grid, *stairs = np.split(np.array(times), ends[:-1])
        self._table = grid.reshape(shape)
        for index, measured in enumerate(stairs):
            scales = np.array(self.stairs[index], float)
            ratios = measured / self._on_grid(
                [scales if i == index else 1 for i in range(len(shape))]
            )
            if (steep := abs(ratios - 1) > CLIFF).any():
                self._cliffs.append((index, scales, np.where(steep, ratios, 1)))

    def _kernel(self, scale: Mapping[Mix, Fraction]) -> Kernel:
        factors = {axis: float(scale[mix]) for axis, mix in self._mixes.items()}

        def shape_of(value: Value) -> Shape:
            return tuple(round(axis.size * factors.get(axis, 1)) for axis in value.axes())

        kernel = self.region.kernel(shape_of)
        for style in self.styles:
            kernel = style(kernel)
        return kernel

    def _on_grid(self, scales: Sequence[float | Array]) -> Array:
        """Multilinear interpolation."""
        corners: list[tuple[tuple[Array, ...], Array]] = [((), np.ones(()))]
        for scale, knots in zip(scales, self._knots, strict=True):
            place = np.interp(scale, knots, np.arange(len(knots)))
            low = np.minimum(np.asarray(place, int), len(knots) - 2)
            sides = ((low, low + 1 - place), (low + 1, place - low))
            corners = [((*at, i), weight * w) for at, weight in corners for i, w in sides]
        return np.asarray(sum(weight * self._table[at] for at, weight in corners))

    def at(self, kept: Shares) -> Array:
        """One share may be an array of candidates."""
        scales = [
            prod(1 - sum(part * (1 - kept.get(g, 1)) for g, part in terms) for terms in own)
            for own in self._factors
        ]
        time = self._on_grid(scales)
        for scale, knots, own in zip(scales, self._knots, self._factors, strict=True):
            if len(own) > 1:  # narrow heads can lead below the fewest heads
                time = time * np.minimum(scale / knots[0], 1)
        for index, steps, ratios in self._cliffs:
            time = time * np.interp(scales[index], steps, ratios)
        if self.sparse and self.sparse_choice:
            dense = kept.get(self.sparse_choice, 1)
            time = time * dense + self.sparse.at(kept) * (1 - dense)
        return np.asarray(time * prod(kept.get(switch, 1) for switch in self.switches))


class CostModel:
    """What it measures depends on the model and the target alone, so one table serves any goal."""

    def __init__(
        self,
        analysis: Analysis,
        lut: Lut,
        progress: Progress,
        pattern: Pattern | None = None,
        int8: bool = False,
    ) -> None:
        self._groups = aligned_steps(analysis, lut)
        aligned: dict[Group | HeadWidth, list[int]] = {
            w: w.legal_steps for w in analysis.head_widths
        }
        aligned.update(self._groups.items())
        self.prices = []
        for region in find_regions(analysis.graph):
            price = Price(region, analysis, aligned)
            # A stored table may lack the widths inside heads.
            if lut.target is None and not int8 and not lut.can_price(price.kernels()):
                price = Price(region, analysis, aligned, inside_heads=False)
            self.prices.append(price.styled(in_int8) if int8 else price)
        self._layers = {price.region.nodes[0]: price for price in self.prices}
        for node, price in self._layers.items():
            if pattern and node.op in ("conv", "linear") and lut.runs_sparse(pattern.name, node.op):
                sparse = price.styled(partial(with_sparsity, pattern.name))
                price.sparse = sparse if lut.can_price(sparse.kernels()) else None
        measured = self.prices + [price.sparse for price in self.prices if price.sparse]
        times = lut.prices([price.kernels() for price in measured], progress)
        for price, own in zip(measured, times, strict=True):
            price.take_times(own)
        gates: list[Barrier | Block | Trim] = [b for b in analysis.barriers if b.gate]
        switches: dict[Node, list[Barrier | Block | Trim]] = defaultdict(list)
        for switch in gates + analysis.trims + analysis.blocks:
            for node in switch.layers if isinstance(switch, Trim) else switch.nodes:
                switches[node].append(switch)
        self.touching: dict[Choice, list[Price]] = defaultdict(list)
        for price in self.prices:
            price.switches = switches[price.region.nodes[0]]
            for choice in price.choices:
                self.touching[choice].append(price)

    def offer(self, layer: SparseLayer) -> None:
        """Make a layer's pattern a choice, if the target has a sparse path for it."""
        if (price := self._layers.get(layer.node)) and price.sparse:
            price.sparse_choice = layer
            self.touching[layer].append(price)

    def sparse_gain(self, layer: Node, cut: Cut) -> float | None:
        """A layer's speed with the pattern over its dense speed, at a cut's widths."""
        if not (price := self._layers.get(layer)) or not price.sparse:
            return None
        widths: Shares = {
            c: kept for c, kept in self.shares(cut).items() if isinstance(c, Group | HeadWidth)
        }
        return float(price.at(widths) / price.sparse.at(widths))

    def share(self, choice: Choice, steps: int | Array) -> float | Array:
        """What keeping that many steps costs as: a tile that is begun counts in full."""
        if not isinstance(choice, Group):
            return steps / choice.steps
        aligned = np.array(self._groups[choice])
        return np.asarray(aligned[np.searchsorted(aligned, steps)] / choice.steps)

    def shares(self, cut: Cut) -> dict[Choice, float | Array]:
        steps = {g: cut.width(g) * g.steps // g.width for g in self._groups}
        shares: dict[Choice, float | Array] = {g: self.share(g, kept) for g, kept in steps.items()}
        return shares | {r: self.share(r, kept) for r, kept in cut.rewrites.items()}

    def latency(self, kept: Shares, prices: Sequence[Price] | None = None) -> Array:
        """Milliseconds, of the whole graph or of some regions. What `kept` omits stays whole."""
        return np.asarray(sum(p.at(kept) for p in (self.prices if prices is None else prices)))

    def neighbours(self, choice: Choice) -> set[Choice]:
        """Those whose cost changes with this one, itself included."""
        return {choice}.union(*(price.choices for price in self.touching[choice]))

    def inside(self, block: Block) -> list[Choice]:
        """The choices that go with a block."""
        others = self.neighbours(block) - {block}
        return [
            choice
            for choice, prices in self.touching.items()
            if choice in others and all(block in price.switches for price in prices)
        ]
