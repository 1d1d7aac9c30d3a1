"""Gathers labels into groups: the things that a search gives a width to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import gcd

import networkx as nx
import numpy as np

from .graph import Array, Axis, Graph, Node
from .labels import FREE, Labels, Pin
from .rules import Balance, Rule

# An optional balance is dropped where it would leave a group fewer widths than this.
FEWEST_STEPS = 4


@dataclass(eq=False, repr=False)
class Group:
    """Units (channels or heads) that occur in the same places.

    Where a balance spans them, they fall into several `cells`. Every cell then loses the same
    share, which keeps any equal counts equal.
    """

    cells: list[Array]
    pin: Pin | None = None
    name: str = ""
    kind: str = "channels"  # or "heads", or "stream" for channels that run through residual sums
    producers: list[Node] = field(default_factory=list)
    consumers: list[Node] = field(default_factory=list)
    spans: set[int] = field(default_factory=set)  # the channels that it has in each layer

    @property
    def units(self) -> Array:
        return np.concatenate(self.cells)

    @property
    def width(self) -> int:
        return sum(map(len, self.cells))

    @property
    def steps(self) -> int:
        """Into how many equal parts the group divides."""
        return gcd(*map(len, self.cells))

    @property
    def pinned_by(self) -> str | None:
        return self.pin.reason if self.pin else None

    def first_units(self, steps: int) -> Array:
        """That many steps' worth of units, for when it does not matter which."""
        return np.concatenate([cell[: len(cell) // self.steps * steps] for cell in self.cells])

    def legal_steps(self, tiles: Collection[tuple[int, int]]) -> list[int]:
        """The numbers of steps that it may keep, ascending: all, or those that fill whole tiles.

        `tiles` pairs the channels that it has in some kernel with the multiple wanted there.
        """
        steps = self.steps
        aligned = [
            kept
            for kept in range(1, steps)
            if all(span * kept // steps % tile == 0 for span, tile in tiles)
        ]
        return [*aligned, steps]

    def steps_aligned_to(self, multiple: int) -> list[int]:
        return self.legal_steps([(span, multiple) for span in self.spans])

    def steps_at(self, ratio: float, legal: Sequence[int]) -> int:
        """What stays when that share is removed, rounded up."""
        return next(kept for kept in legal if kept >= (1 - ratio) * self.steps - 1e-9)

    def __repr__(self) -> str:
        pinned = f", pinned: {self.pinned_by}" if self.pin else ""
        return f"<{self.name}: {self.width} {self.kind}{pinned}>"


def find_groups(graph: Graph, rules: Mapping[Node, Rule], labels: Labels) -> list[Group]:
    """Every group that a layer produces or reads, pinned ones too, in the order of the model."""
    _pin_unread(graph, rules, labels)
    balances = [(n, b) for n, rule in rules.items() for b in rule.balances if _binds(labels, b)]
    while True:
        groups, faulty = _gather(labels, balances)
        if not faulty:
            return _describe(groups, rules, labels)
        optional = [entry for entry in faulty if not entry[1].required]
        for node, balance in [] if optional else faulty:
            pin = Pin(f"{node} needs equal groups", balance.axis, node)
            labels.hold(labels.of(balance.axis), pin)
        dropped = set(optional or faulty)
        balances = [entry for entry in balances if entry not in dropped]


def _pin_unread(graph: Graph, rules: Mapping[Node, Rule], labels: Labels) -> None:
    """Only what a stored tensor holds and a weight reads can be removed."""
    read, stored = np.zeros((2, labels.count), bool)
    for rule in rules.values():
        for axis in rule.contracted:
            read[labels.of(axis)] = True
    for value in graph.constants:
        for axis in value.axes():
            stored[labels.of(axis)] = True
    idle = np.flatnonzero(~(read & stored) & (labels.pin == FREE))
    if len(idle):
        labels.hold(idle, Pin("no layer reads these channels", Axis(graph.outputs[0], 0)))


def _ranges(labels: Labels, balance: Balance) -> Array:
    return labels.of(balance.axis)[np.add.outer(balance.starts, np.arange(balance.length))]


def _binds(labels: Labels, balance: Balance) -> bool:
    """False if it holds whatever is removed, as in the thirds of a fused qkv."""
    ranges = _ranges(labels, balance)
    ranges = np.sort(np.where(labels.pin[ranges] == FREE, ranges, -1))
    return bool((ranges != ranges[0]).any())


def _gather(
    labels: Labels, balances: list[tuple[Node, Balance]]
) -> tuple[list[Group], list[tuple[Node, Balance]]]:
    """The groups under these balances, and the balances that cannot be kept."""
    random = np.random.default_rng(0)

    def tokens(count: int) -> Array:
        return random.integers(2**64, size=count, dtype=np.uint64)

    # Sums of random tokens are equal for labels that occur equally often in the same places.
    positions, kinds = labels.by_kind()
    signature = labels.pin.astype(np.uint64)
    np.add.at(signature, positions, tokens(kinds.max(initial=0) + 1)[kinds])
    for _, balance in balances:
        ranges = _ranges(labels, balance)
        marks = tokens(len(ranges))[:, None] * (labels.pin[ranges] == FREE)
        np.add.at(signature, ranges, marks)
    _, cell_of, sizes = np.unique(signature, return_inverse=True, return_counts=True)
    cells = np.split(np.argsort(cell_of, kind="stable"), np.cumsum(sizes)[:-1])

    linked = nx.empty_graph(len(sizes))
    spanned = []
    for _, balance in balances:
        units = _ranges(labels, balance).ravel()
        spanned.append(np.unique(cell_of[units[labels.pin[units] == FREE]]).tolist())
        nx.add_path(linked, spanned[-1])
    groups, group_of = [], {}
    for members in nx.connected_components(linked):
        group = Group(sorted((cells[member] for member in members), key=lambda cell: cell[0]))
        if (cause := labels.pin[group.cells[0][0]]) != FREE:
            group.pin = labels.pins[cause]
        groups.append(group)
        group_of.update(dict.fromkeys(members, group))

    faulty = []
    for (node, balance), touched in zip(balances, spanned, strict=True):
        movable = (labels.pin[_ranges(labels, balance)] == FREE).sum(axis=1)
        fewest = 2 if balance.required else FEWEST_STEPS
        if touched and (len(set(movable)) > 1 or group_of[touched[0]].steps < fewest):
            faulty.append((node, balance))
    return groups, faulty


def _describe(groups: list[Group], rules: Mapping[Node, Rule], labels: Labels) -> list[Group]:
    """Give each group its layers, kind and name, and drop those that no layer has."""
    owner = np.zeros(labels.count, np.int64)
    for index, group in enumerate(groups):
        owner[group.units] = index

    def on(axis: Axis) -> list[tuple[Group, int]]:
        indices, counts = np.unique(owner[labels.of(axis)], return_counts=True)
        return [(groups[i], n) for i, n in zip(indices.tolist(), counts.tolist(), strict=True)]

    listed: dict[Group, None] = {}
    summed: dict[int, Axis] = {}
    for node, rule in rules.items():
        for axes, role in ((rule.contracted, "consumers"), (rule.produced, "producers")):
            for group, count in (entry for axis in axes for entry in on(axis)):
                layers = getattr(group, role)
                layers += [node] if layers[-1:] != [node] else []
                group.spans.add(count)
                if role == "producers" or not group.pin:
                    listed[group] = None
        if node.is_sum:
            summed.update((labels.kind(axis), axis) for axis in node.output.axes())
    for axis in summed.values():
        for group, _ in on(axis):
            group.kind = "stream"

    seen: Counter[str] = Counter()
    for group in listed:
        if labels.is_head[group.units].all() and (group.width not in group.spans):
            group.kind = "heads"
        name = (group.producers or group.consumers)[0].name
        seen[name] += 1
        group.name = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return list(listed)
