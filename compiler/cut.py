"""A choice of units to remove and of other rewrites, and what it does to every tensor and size."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .analysis import Analysis
from .barriers import Barrier
from .blocks import Block
from .graph import Array, Axis, Node, Shape, Value
from .groups import Group
from .heads import HeadWidth
from .sparsity import Pattern, SparseLayer
from .tokens import Trim

Weights = Mapping[Value, Array]

# Each has a `name`, a kind of `rewrite`, and `steps` of which it may keep fewer.
Rewritable = Barrier | Block | HeadWidth | SparseLayer | Trim


class Cut:
    """`rewrites` gives the steps that each keeps: none, or for heads their new width.

    `order` gives for each label the unit that takes its place, from the same cell.
    """

    def __init__(
        self,
        analysis: Analysis,
        removed: Iterable[Array] = (),
        rewrites: Mapping[Rewritable, int] | None = None,
        order: Array | None = None,
    ) -> None:
        self.analysis = analysis
        self.order = order if order is not None and (np.diff(order) != 1).any() else None
        self.rewrites = {r: kept for r, kept in (rewrites or {}).items() if kept < r.steps}
        self.gates = [r for r in self.rewrites if isinstance(r, Barrier)]
        self.blocks = [r for r in self.rewrites if isinstance(r, Block)]
        self.trims = [r for r in self.rewrites if isinstance(r, Trim)]
        self.heads = {r: kept for r, kept in self.rewrites.items() if isinstance(r, HeadWidth)}
        self.sparse = {r.node: r.pattern for r in self.rewrites if isinstance(r, SparseLayer)}
        self.trimmed = {node.output: trim for trim in self.trims for node in trim.nodes}
        # The last node of a gate or a block stands for one of its inputs; the rest is dropped.
        self.dropped = {node for r in self.gates + self.blocks for node in r.nodes[:-1]}
        bypassed = {gate.nodes[-1]: gate.features for gate in self.gates}
        bypassed |= {block.nodes[-1]: block.skip for block in self.blocks}
        self.bypassed = {node: v for node, v in bypassed.items() if node not in self.dropped}
        self.removed = np.zeros(analysis.labels.count, bool)
        for units in removed:
            self.removed[units] = True
        self._narrowed = np.zeros(analysis.head_labels.count if self.heads else 0, bool)
        for heads, width in self.heads.items():
            self._narrowed[heads.units[width:]] = True
        self._kept: dict[int, Array | None] = {}

    @property
    def is_empty(self) -> bool:
        return not self.changes_sizes and not self.sparse and self.order is None

    @property
    def changes_sizes(self) -> bool:
        return len(self.rewrites) > len(self.sparse) or bool(self.removed.any())

    @property
    def trimmed_layers(self) -> dict[Node, Trim]:
        return {n: trim for trim in self.trims for n in trim.layers if n not in self.dropped}

    def same_as(self, other: Cut) -> bool:
        return self.rewrites == other.rewrites and bool((self.removed == other.removed).all())

    def without(self, rewrites: Collection[Rewritable]) -> Cut:
        rest = {r: kept for r, kept in self.rewrites.items() if r not in rewrites}
        return Cut(self.analysis, [np.flatnonzero(self.removed)], rest, self.order)

    def including(self, rewrites: Mapping[Rewritable, int]) -> Cut:
        more = {**self.rewrites, **rewrites}
        return Cut(self.analysis, [np.flatnonzero(self.removed)], more, self.order)

    def permuted(self, order: Array) -> Cut:
        return Cut(self.analysis, [np.flatnonzero(self.removed)], self.rewrites, order)

    @property
    def pattern(self) -> Pattern | None:
        return next(iter(self.sparse.values()), None)

    def sources(self, axis: Axis) -> Array:
        """For each position, that whose contents move there. A unit's own keep their order."""
        labels = self.analysis.labels.of(axis)
        if self.order is None:
            return np.arange(len(labels))
        by_label = np.argsort(labels, kind="stable")
        ascending, sources = labels[by_label], np.empty_like(by_label)
        occurrence = np.arange(len(labels)) - np.searchsorted(ascending, ascending)
        sources[by_label] = by_label[np.searchsorted(ascending, self.order[ascending]) + occurrence]
        return sources

    def gone(self, axis: Axis) -> Array:
        """Marks the positions of an axis that are removed."""
        gone: Array = self.removed[self.analysis.labels.of(axis)]
        return gone | self._narrowed[self.analysis.head_labels.of(axis)] if self.heads else gone

    def kept(self, axis: Axis) -> Array | None:
        """The positions of an axis that stay, in their new order, or None if nothing changes."""
        labels = self.analysis.labels
        if not labels.knows(axis.value):
            return None
        kind = labels.kind(axis)
        if kind not in self._kept:
            kept = self.sources(axis)[~self.gone(axis)]
            self._kept[kind] = kept if len(kept) < axis.size or (np.diff(kept) < 0).any() else None
        return self._kept[kind]

    def size(self, axis: Axis) -> int:
        return self.offset(axis, axis.size)

    def offset(self, axis: Axis, position: int) -> int:
        """Where a boundary before `position` lies afterwards."""
        kept = self.kept(axis)
        return position if kept is None else int(np.count_nonzero(kept < position))

    def shape(self, value: Value) -> Shape:
        sizes = [self.size(axis) for axis in value.axes()]
        if bands := self.analysis.banded.get(value):
            sizes[1] = self.size(bands.axis) // bands.count
        return tuple(sizes)

    def changes(self, value: Value) -> bool:
        bands = self.analysis.banded.get(value)
        return any(self.kept(a) is not None for a in value.axes() + ([bands.axis] if bands else []))

    def width(self, group: Group) -> int:
        return int((~self.removed[group.units]).sum())

    def _index(self, value: Value, shape: Shape) -> tuple[Array, ...]:
        pairs = zip(shape, map(self.kept, value.axes()), strict=True)
        index = list(np.ix_(*(np.arange(size) if kept is None else kept for size, kept in pairs)))
        bands = self.analysis.banded.get(value)
        if bands and (kept := self.kept(bands.axis)) is not None:
            columns = (kept % value.shape[1]).reshape(bands.count, -1)
            rows = np.repeat(columns, index[0].size // bands.count, axis=0)
            index[1] = rows.reshape(rows.shape + (1,) * (value.rank - 2))
        return tuple(index)

    def take(self, value: Value, array: Array) -> Array:
        """The kept part of a tensor's contents."""
        if value in self.analysis.banded:
            return array[self._index(value, array.shape)]
        for axis in value.axes():
            if (kept := self.kept(axis)) is not None:
                array = array.take(kept, axis.dim)
        return array

    def put(self, value: Value, array: Array, part: Array) -> Array:
        """A copy of a tensor's contents with `part` as the kept part."""
        array = array.copy()
        array[self._index(value, array.shape)] = part
        return array

    def weights(self, refitted: Weights) -> dict[Value, Array]:
        """The new contents of each stored tensor that changes. `refitted` ones are compact."""
        return {
            value: refitted[value] if value in refitted else self.take(value, value.array())
            for value in self.analysis.graph.constants
            if value in refitted or self.changes(value)
        }


class SizeArgument(NamedTuple):
    """Integers in the source, such as a reshape's sizes, that have to follow a cut."""

    node: Any  # the front end's own handle
    slot: int | str
    old: list[int]
    resize: Callable[[Cut], list[int]]


def follow_sizes(old: Sequence[int], axes: Sequence[Axis]) -> Callable[[Cut], list[int]]:
    """Entries that spell out an axis's size follow it; wildcards such as -1 stay."""
    pairs = list(zip(old, axes, strict=True))
    return lambda cut: [cut.size(axis) if entry == axis.size else entry for entry, axis in pairs]


def follow_bounds(old: Sequence[int], axes: Sequence[Axis]) -> Callable[[Cut], list[int]]:
    """Slice bounds, which may count from the end or lie beyond it."""

    def moved(cut: Cut, bound: int, axis: Axis) -> int:
        if cut.kept(axis) is None or abs(bound) > axis.size:
            return bound
        if bound < 0:
            return cut.offset(axis, bound + axis.size) - cut.size(axis)
        return cut.offset(axis, bound)

    return lambda cut: [moved(cut, bound, axis) for bound, axis in zip(old, axes, strict=True)]


def kept_margins(cut: Cut, padded: Axis, before: int, after: int) -> tuple[int, int]:
    """The padding that remains at both ends of an axis."""
    if cut.kept(padded) is None:
        return before, after
    return cut.offset(padded, before), cut.size(padded) - cut.offset(padded, padded.size - after)
