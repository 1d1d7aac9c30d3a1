"""The solver: turns rules into one label for each position of each axis. It knows no op names.

Positions with one label stay or go together. Whole axes are joined first, because most ops only
pass axes through; segments and products then join single positions.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .custom import lacks_rule
from .graph import Array, Axis, Graph, Node, Value
from .rules import Product, Rule

FREE = np.iinfo(np.int32).max


class Pin(NamedTuple):
    """Why an axis keeps its size."""

    reason: str
    axis: Axis
    node: Node | None = None


def _components(count: int, left: Iterable[int] | Array, right: Iterable[int] | Array) -> Array:
    rows, columns = np.asarray(left, np.int32), np.asarray(right, np.int32)
    edges = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(count, count))
    return np.asarray(connected_components(edges, directed=False)[1])


class Labels:
    """`of(axis)` gives the labels; `pin[label]` indexes `pins`, or is `FREE`.

    A position of a projection lies in a head and at a place inside it, and has one label for
    each: the usual labelling pins the places, and that `inside_heads` pins the heads.
    """

    def __init__(
        self, graph: Graph, rules: Mapping[Node, Rule], inside_heads: bool = False
    ) -> None:
        self._join_axes(graph, rules)
        self._label = np.arange(self._starts[-1])
        self.pins: list[Pin] = []
        self.pin = np.full(len(self._label), FREE)
        self.is_head = self._marked(axis for rule in rules.values() for axis in rule.heads)
        self.in_statistic = self._marked(a for rule in rules.values() for a in rule.statistics)
        self._pin_ends_and_unmentioned(graph, rules, inside_heads)
        segments = [segment for rule in rules.values() for segment in rule.segments]
        self._join([(self.of(p), self.of(w)[start : start + p.size]) for p, w, start in segments])
        self._resolve([(node, product) for node, r in rules.items() for product in r.products])

    @property
    def count(self) -> int:
        return len(self.pin)

    def kind(self, axis: Axis) -> int:
        """A number that axes share if they are tied position by position."""
        return self._kinds[self._first_axis[axis.value] + axis.dim]

    def of(self, axis: Axis) -> Array:
        kind = self.kind(axis)
        return self._label[self._starts[kind] : self._starts[kind + 1]]

    def knows(self, value: Value) -> bool:
        return value in self._first_axis

    def by_kind(self) -> tuple[Array, Array]:
        """The label and the kind of every distinct position."""
        sizes = np.diff(self._starts)
        return self._label, np.repeat(np.arange(len(sizes)), sizes)

    def hold(self, labels: Array, pin: Pin) -> None:
        self.pin[labels] = np.minimum(self.pin[labels], len(self.pins))
        self.pins.append(pin)

    def _join_axes(self, graph: Graph, rules: Mapping[Node, Rule]) -> None:
        values = dict.fromkeys(graph.inputs + graph.outputs)
        for node, rule in rules.items():
            values.update(dict.fromkeys(node.inputs + node.outputs))
            values.update((axis.value, None) for axis in rule.mentioned())
        self._first_axis: dict[Value, int] = {}
        sizes: list[int] = []
        for value in values:
            self._first_axis[value] = len(sizes)
            sizes += value.shape
        left, right = [], []
        for node, rule in rules.items():
            for a, b in rule.same:
                assert a.size == b.size, f"the rule of {node} ties axes of different sizes"
                if a.size > 1:
                    left.append(self._first_axis[a.value] + a.dim)
                    right.append(self._first_axis[b.value] + b.dim)
        kinds = _components(len(sizes), left, right)
        kind_sizes = np.zeros(kinds.max(initial=-1) + 1, np.int64)
        kind_sizes[kinds] = sizes
        self._kinds: list[int] = kinds.tolist()
        self._starts: list[int] = [0, *np.cumsum(kind_sizes).tolist()]

    def _marked(self, axes: Iterable[Axis]) -> Array:
        marks = np.zeros(self.count, bool)
        for axis in axes:
            marks[self.of(axis)] = True
        return marks

    def _pin_ends_and_unmentioned(
        self, graph: Graph, rules: Mapping[Node, Rule], inside_heads: bool
    ) -> None:
        pins = [
            Pin(f"model {role} '{value.name}'", axis)
            for role, values in (("input", graph.inputs), ("output", graph.outputs))
            for value in values
            for axis in value.axes()
        ]
        for node, rule in rules.items():
            reason = f"no rule for {node}" if lacks_rule(node) else f"fixed by {node}"
            fixed = rule.pinned(node) + (rule.heads if inside_heads else rule.paired)
            pins += [Pin(reason, axis, node) for axis in fixed if axis.size > 1]
            # An axis of one may be broadcast, so it is tied to nothing and has to stay.
            single = [s.part for s in rule.segments] + rule.produced
            pins += [Pin(f"one channel at {node}", a, node) for a in single if a.size == 1]
        first: dict[int, Pin] = {}
        for pin in pins:
            first.setdefault(self.kind(pin.axis), pin)
        for pin in first.values():
            self.hold(self.of(pin.axis), pin)

    def _join(self, pairs: list[tuple[Array, Array]]) -> None:
        if not pairs:
            return
        merged = _components(self.count, *map(np.concatenate, zip(*pairs, strict=True)))
        count = merged.max(initial=-1) + 1
        pin = np.full(count, FREE)
        np.minimum.at(pin, merged, self.pin)
        self.pin, self._label = pin, merged[self._label]
        self.is_head = np.bincount(merged, self.is_head, count) > 0
        self.in_statistic = np.bincount(merged, self.in_statistic, count) > 0

    def _resolve(self, pending: list[tuple[Node, Product]]) -> None:
        """Let each product shrink along one factor, deciding the least doubtful ones first."""
        while pending:
            choices = [self._choose(product) for _, product in pending]
            least = min(doubt for doubt, _ in choices)
            pairs, undecided = [], []
            for (node, product), (doubt, chosen) in zip(pending, choices, strict=True):
                if doubt > least:
                    undecided.append((node, product))
                else:
                    pairs += self._follow(node, product, chosen)
            self._join(pairs)
            pending = undecided

    def _is_open(self, axis: Axis | int) -> bool:
        return isinstance(axis, Axis) and axis.size > 1 and self.pin[self.of(axis)].max() == FREE

    def _choose(self, product: Product) -> tuple[int, Axis | None]:
        """How doubtful the choice is, and the factor that shrinks."""
        open_ = [f for f in product.factors if isinstance(f, Axis) and self._is_open(f)]
        if not open_ or not self._is_open(product.whole):
            return 0, None
        if len(open_) == 1:
            return 0, open_[0]
        heads = [factor for factor in open_ if self.is_head[self.of(factor)].any()]
        if heads or self.is_head[self.of(product.whole)].any():
            return 1, (heads or open_)[0]

        # Ranked by what tied axes share, so that a split and its inverse choose alike.
        def merit(factor: Axis) -> tuple[bool, int, int]:
            return not self.in_statistic[self.of(factor)].any(), factor.size, -self.kind(factor)

        return 2, max(open_, key=merit)

    def _follow(
        self, node: Node, product: Product, chosen: Axis | None
    ) -> list[tuple[Array, Array]]:
        """Pin all but the chosen factor, and return the positions that it joins."""
        axes = [factor for factor in product.factors if isinstance(factor, Axis)]
        if chosen is None:
            labels = np.concatenate([self.of(axis) for axis in (product.whole, *axes)])
            cause = self.pin[self.of(product.whole)].max(initial=0)
            cause = self.pin[labels].min() if cause == FREE else cause
            if cause == FREE:
                self.hold(labels, Pin(f"fixed by {node}", product.whole, node))
            else:
                self.pin[labels] = np.minimum(self.pin[labels], cause)
            return []
        for axis in axes:
            if axis != chosen and self._is_open(axis):
                self.hold(self.of(axis), Pin(f"{node} shrinks along another axis", axis, node))
        sizes = [f.size if isinstance(f, Axis) else f for f in product.factors]
        place = product.factors.index(chosen)
        spread = np.tile(np.repeat(self.of(chosen), prod(sizes[place + 1 :])), prod(sizes[:place]))
        return [(self.of(product.whole), spread)]
