"""Finds the widths inside attention heads that can shrink: of queries and keys, and of values.

Only linear maps lie between the projections and the attention here, so each head's basis is free.
It can be turned until the last directions matter least, and then every head drops those.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .graph import Array, Axis, Graph, Node, Value, first_weight
from .labels import FREE, Labels
from .rules import Rule

# Fused attention kernels take widths in multiples of this.
HEAD_TILE = 8

_PARTING = {"gather", "slice", "split"}
_MOVING = _PARTING | {"expand", "reshape", "shuffle", "transpose"}

Part = Literal["query-key", "value", "both"]


@dataclass(frozen=True)
class Projection:
    """A linear layer. `output` has its biases added, and is rearranged into `operand`."""

    layer: Node
    biases: tuple[Value, ...]
    output: Value
    operand: Axis  # the width inside a head


@dataclass(frozen=True)
class Space:
    """Queries with their keys, or values with the layer that reads what is made of them."""

    node: Node
    projections: tuple[Projection, ...]
    reader: Node | None = None

    @property
    def axis(self) -> Axis:
        return self.projections[0].operand

    @property
    def layers(self) -> list[Node]:
        return [p.layer for p in self.projections] + ([self.reader] if self.reader else [])


@dataclass(eq=False, repr=False)
class HeadWidth:
    """Spaces that keep one width. `units[i]` holds the labels of their i-th directions."""

    spaces: list[Space]
    units: Array

    rewrite = "narrow-heads"

    @property
    def steps(self) -> int:
        return len(self.units)

    @property
    def legal_steps(self) -> list[int]:
        return [*range(HEAD_TILE, self.steps, HEAD_TILE), self.steps]

    @property
    def part(self) -> Part:
        if len(self.spaces) > 1:
            return "both"
        return "value" if self.spaces[0].reader else "query-key"

    @property
    def nodes(self) -> list[Node]:
        return [node for space in self.spaces for node in (*space.layers, space.node)]

    @property
    def name(self) -> str:
        return f"{self.nodes[0].name} ({'head' if self.part == 'both' else self.part} width)"

    @property
    def anchor(self) -> Value | None:
        return first_weight(self.nodes)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.steps}>"


def _readers(graph: Graph, value: Value) -> list[Node]:
    return [node for node in graph.readers[value] if node.op != "shape"]


def _moved(node: Node) -> Value | None:
    """The activation that a node only rearranges or scales."""
    activations = [value for value in node.operands if value.varies]
    scales = node.computes("Mul") or (node.computes("Div") and not node.inputs[-1].varies)
    is_scaled = scales and all(value.varies or value.size == 1 for value in node.inputs)
    is_linear = node.op in _MOVING or node.computes("Cast", "Identity") or is_scaled
    return activations[0] if is_linear and len(activations) == 1 else None


def _is_layer(node: Node) -> bool:
    return node.op == "linear" and node.inputs[1].static


def _projection(graph: Graph, operand: Axis) -> Projection | None:
    value, output, biases = operand.value, None, list[Value]()
    while node := value.producer:
        readers = _readers(graph, value)
        if len(readers) > 1 and any(reader.op not in _PARTING for reader in readers):
            return None
        if _is_layer(node):
            return Projection(node, (*biases, *node.inputs[2:]), output or value, operand)
        vectors = [v for v in node.inputs if v.static and v.shape[-1:] == (v.size,)]
        if node.computes("Add") and len(vectors) == 1 and len(node.inputs) == 2:
            output, biases = output or value, biases + vectors
            value = next(v for v in node.inputs if v is not vectors[0])
        elif not biases and (source := _moved(node)):
            value = source
        else:
            return None
    return None


def _reader(graph: Graph, value: Value) -> Node | None:
    while len(readers := _readers(graph, value)) == 1:
        (node,) = readers
        if _is_layer(node):
            return node
        if node.op in _PARTING or not _moved(node):
            return None
        value = node.output
    return None


def _spaces(graph: Graph, node: Node) -> Iterator[Space]:
    if node.op == "attention":
        query, key, value = (operand.axis(-1) for operand in node.inputs[:3])
    elif node.op == "matmul" and all(v.varies and v.rank > 2 for v in node.inputs):
        left, right = node.inputs
        query, key, value = left.axis(-1), right.axis(-2), right.axis(-1)
    else:
        return
    queries, keys, values = (_projection(graph, axis) for axis in (query, key, value))
    if queries and keys:
        yield Space(node, (queries, keys))
    if (
        values
        and (node.op == "attention" or not queries)
        and (reader := _reader(graph, node.output))
    ):
        yield Space(node, (values,), reader)


def find_head_widths(
    graph: Graph, rules: Mapping[Node, Rule], channels: Labels
) -> tuple[Labels, list[HeadWidth]]:
    """With a second labelling, in which a position stands for its place inside its head."""
    spaces = [space for node in graph.nodes for space in _spaces(graph, node)]
    if not spaces:
        return channels, []
    labels, joined = Labels(graph, rules, inside_heads=True), list[list[Space]]()
    for space in spaces:
        units = labels.of(space.axis)
        is_free = (labels.pin[units] == FREE).all() and len(np.unique(units)) == len(units)
        if not is_free or (channels.pin[channels.of(space.axis)] == FREE).any():
            continue
        last = joined[-1][-1] if joined else space
        follows = space.reader and not last.reader and last.axis.size == len(units)
        if follows and (graph.has_one_head_width or (labels.of(last.axis) == units).all()):
            joined[-1].append(space)
        else:
            joined.append([space])
    widths = [HeadWidth(own, np.stack([labels.of(s.axis) for s in own], 1)) for own in joined]
    return labels, [width for width in widths if _is_closed(width, rules, labels)]


def _is_closed(width: HeadWidth, rules: Mapping[Node, Rule], labels: Labels) -> bool:
    """A fused projection ties values to queries, which may not be free to turn."""
    ends = {space.reader or space.node for space in width.spaces}
    own = np.zeros(labels.count, bool)
    own[width.units] = True
    return all(
        node in ends or not own[labels.of(axis)].any()
        for node, rule in rules.items()
        for axis in rule.contracted + rule.paired + rule.statistics
    )
