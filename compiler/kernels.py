"""Splits a graph into the pieces that a runtime runs as one, and describes them for timing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .graph import Graph, Node, Shape, Value

EPILOGUES = {"map", "batch_norm"}
BOOKKEEPING = {"bool", "int64", "scalar", "sequence"}
VIEWS = {"reshape", "shape"}
# Ops that a target rebuilds. The others move data, and are priced as a copy of their output.
REBUILT = EPILOGUES | {
    "attention",
    "axiswise",
    "conv",
    "linear",
    "matmul",
    "normalize",
    "reduce",
    "transpose",
}


class Operand(NamedTuple):
    """A tensor from outside the kernel. Runtimes fuse by the values of scalars, so those count."""

    shape: Shape
    constant: bool
    scalar: float | None = None
    number: int = 0  # tells apart operands that look alike


class Step(NamedTuple):
    op: str
    attrs: tuple[tuple[str, Any], ...]
    operands: tuple[int | Operand, ...]  # a number is the result of that earlier step
    shape: Shape
    escapes: bool  # read outside the kernel


Kernel = tuple[Step, ...]


@dataclass(eq=False)
class Region:
    """A layer with the elementwise ops that follow it."""

    nodes: list[Node]
    escaping: set[Value]

    @property
    def values(self) -> list[Value]:
        """The tensors whose shapes decide its time."""
        if self.nodes[0].op not in REBUILT:
            return [self.nodes[0].output]
        return [v for node in self.nodes for v in (*node.inputs, node.output)]

    def kernel(self, shape_of: Callable[[Value], Shape]) -> Kernel:
        first = self.nodes[0]
        if first.op not in REBUILT:
            shape = shape_of(first.output)
            return (Step("copy", (), (Operand(shape, False),), shape, True),) * len(first.outputs)
        known: dict[Value, int | Operand] = {}
        steps: list[Step] = []
        for node in self.nodes:
            for value in node.inputs:
                if value not in known:
                    literal = value.constant is not None and value.rank == 0
                    scalar = float(value.array()) if literal else None
                    known[value] = Operand(shape_of(value), not value.varies, scalar, len(known))
            attrs = dict(node.attrs)
            if node.op == "conv" and not attrs["transposed"]:
                attrs["groups"] = shape_of(node.inputs[0])[1] // shape_of(node.inputs[1])[1]
            operands = tuple(known[value] for value in node.inputs)
            known[node.output] = len(steps)
            shape, escapes = shape_of(node.output), node.output in self.escaping
            steps.append(Step(node.op, tuple(sorted(attrs.items())), operands, shape, escapes))
        return tuple(steps)


def find_regions(graph: Graph) -> list[Region]:
    """Every part of the graph that takes time on activations."""
    regions: list[Region] = []
    home: dict[Value, Region] = {}
    order = {value: index for index, node in enumerate(graph.nodes) for value in node.outputs}
    for node in graph.nodes:
        if not node.outputs or not node.output.varies or node.output.dtype in BOOKKEEPING:
            continue
        if node.op in VIEWS or node.computes("Identity", "Cast"):
            continue
        activations = (value for value in node.inputs if value.varies)
        latest = max(activations, key=lambda value: order.get(value, -1), default=node.output)
        region = home.get(latest)
        if node.op not in EPILOGUES or region is None or latest.shape != node.output.shape:
            regions.append(region := Region([], set()))
        region.nodes.append(node)
        if node.op in REBUILT:
            home[node.output] = region
    for value, region in home.items():
        readers = graph.readers[value]
        if not readers or value in graph.outputs or any(r not in region.nodes for r in readers):
            region.escaping.add(value)
    return regions
