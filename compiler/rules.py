"""A rule is data that says how one node ties the axes of its tensors together.

An axis that the rule does not mention is pinned, so an incomplete rule prunes less, never wrongly.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from string import ascii_letters
from typing import NamedTuple

from .graph import Axis, Node, Value


class Segment(NamedTuple):
    """`part` holds the positions of `whole` from `start` on."""

    part: Axis
    whole: Axis
    start: int


class Product(NamedTuple):
    """`whole` runs over `factors`, outermost first. A plain number never shrinks."""

    whole: Axis
    factors: tuple[Axis | int, ...]


class Balance(NamedTuple):
    """The ranges of `axis` that begin at `starts` must keep equally many positions."""

    axis: Axis
    starts: tuple[int, ...]
    length: int
    required: bool  # if not, it only spares the user's code from unequal sizes


class Bands(NamedTuple):
    """Each of `count` bands of a weight's rows has its own range of `axis` as columns."""

    weight: Value
    axis: Axis
    count: int  # type: ignore[assignment]


@dataclass
class Rule:
    same: list[tuple[Axis, Axis]] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    balances: list[Balance] = field(default_factory=list)
    bands: list[Bands] = field(default_factory=list)
    produced: list[Axis] = field(default_factory=list)  # a layer's output channels
    contracted: list[Axis] = field(default_factory=list)  # summed against a weight
    paired: list[Axis] = field(default_factory=list)  # summed against another activation
    statistics: list[Axis] = field(default_factory=list)  # spanned by a mean, norm or maximum
    heads: list[Axis] = field(default_factory=list)  # counts independent activation products
    free: list[Axis] = field(default_factory=list)  # takes any size

    def tie(self, left: Iterable[Axis], right: Iterable[Axis]) -> Rule:
        self.same.extend(zip(left, right, strict=True))
        return self

    def broadcast(self, small: list[Axis], large: list[Axis]) -> Rule:
        """Tie axes from the right, as numpy aligns them, except those that are stretched."""
        pairs = zip(small[::-1], large[::-1], strict=False)
        self.same.extend((a, b) for a, b in pairs if a.size == b.size)
        return self

    def mentioned(self) -> Iterator[Axis]:
        for pair in self.same:
            yield from pair
        for segment in self.segments:
            yield from (segment.part, segment.whole)
        for product in self.products:
            yield product.whole
            yield from (factor for factor in product.factors if isinstance(factor, Axis))
        yield from self.produced + self.contracted + self.statistics + self.heads + self.free

    def pinned(self, node: Node) -> list[Axis]:
        mentioned = set(self.mentioned())
        axes = (axis for value in node.inputs + node.outputs for axis in value.axes())
        return [axis for axis in axes if axis not in mentioned]


def describe(node: Node, rule: Rule) -> str:
    """One line in the manner of an einsum: a letter for tied axes, a dot for a pinned one."""
    tied = {axis: {axis} for axis in rule.mentioned()}
    for left, right in rule.same:
        union = tied[left] | tied[right]
        tied.update(dict.fromkeys(union, union))
    letters: dict[frozenset[Axis], str] = {}

    def name(axis: Axis | int) -> str:
        if isinstance(axis, int):
            return str(axis)
        if axis not in tied:
            return "."
        return letters.setdefault(frozenset(tied[axis]), ascii_letters[len(letters)])

    def names(values: list[Value]) -> str:
        return ",".join("".join(map(name, value.axes())) for value in values)

    parts = [f"{names(node.inputs)}->{names(node.outputs)}"]
    parts += [f"{name(p)}={name(w)}[{at}:{at + p.size}]" for p, w, at in rule.segments]
    parts += [f"{name(whole)}={'*'.join(map(name, factors))}" for whole, factors in rule.products]
    parts += [f"balance {name(b.axis)}/{len(b.starts)}" for b in rule.balances]
    for role in ("contracted", "paired", "statistics", "heads"):
        if axes := getattr(rule, role):
            parts.append(f"{role} {''.join(map(name, axes))}")
    return "; ".join(parts)
