"""Splits a graph into the pieces that a runtime runs as one, and describes them for timing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from .counts import MACS
from .graph import Graph, Node, Shape, Value

EPILOGUES = {"map", "batch_norm"}
BOOKKEEPING = {"bool", "int64", "scalar", "sequence"}
VIEWS = {"reshape", "shape"}
# Ops that a target rebuilds. Others are priced as a product of as many MACs, or else as a copy.
REBUILT = EPILOGUES | set(
    "attention axiswise conv linear matmul normalize reduce transpose".split()
)


class Operand(NamedTuple):
    """A tensor from outside the kernel. Runtimes fuse by the values of scalars, so those count."""

    shape: Shape
    origin: str  # "constant", "plain", or "tiled" for a map in the layout that convolutions leave
    scalar: float | None = None
    number: int = 0  # tells apart operands that look alike


class Step(NamedTuple):
    op: str
    attrs: tuple[tuple[str, Any], ...]
    operands: tuple[int | Operand, ...]  # a number is the result of that earlier step
    shape: Shape
    leaves: str | None  # "plain" or "tiled" if it is read outside the kernel
    dtype: str = "float32"


Kernel = tuple[Step, ...]


def _starts_with_layer(kernel: Kernel) -> bool:
    weight = kernel[0].operands[1] if kernel[0].op in ("conv", "linear") else None
    return isinstance(weight, Operand) and weight.origin == "constant"


def in_int8(kernel: Kernel) -> Kernel:
    """Its layer is quantised; any other kernel is priced as it is."""
    return (kernel[0]._replace(dtype="int8"), *kernel[1:]) if _starts_with_layer(kernel) else kernel


def with_sparsity(pattern: str, kernel: Kernel) -> Kernel:
    return (kernel[0]._replace(attrs=(*kernel[0].attrs, ("sparsity", pattern))), *kernel[1:])


def is_fused_affine(kernel: Kernel, index: int) -> bool:
    """Whether a step is the scale or the shift that a norm before it applies itself."""
    step = kernel[index]
    if dict(step.attrs).get("fn") not in ("Add", "Mul") or len(step.operands) != 2:
        return False
    previous, vector = step.operands
    if previous != index - 1 or isinstance(vector, int) or vector.origin != "constant":
        return False
    return kernel[index - 1].op == "normalize" or is_fused_affine(kernel, index - 1)


@dataclass(eq=False)
class Region:
    """A layer with the elementwise ops that follow it, and the layouts in which data meets it."""

    nodes: list[Node]
    tiled: set[Value] = field(default_factory=set)
    escaping: set[Value] = field(default_factory=set)

    @property
    def is_estimated(self) -> bool:
        return self.nodes[0].op not in REBUILT

    @property
    def values(self) -> list[Value]:
        """The tensors whose shapes decide its time."""
        if self.is_estimated and self.nodes[0].op not in MACS:
            return [self.nodes[0].output]
        return [v for node in self.nodes for v in (*node.inputs, node.output)]

    def _layout(self, value: Value) -> str:
        return "tiled" if value in self.tiled else "plain"

    def kernel(self, shape_of: Callable[[Value], Shape]) -> Kernel:
        first = self.nodes[0]
        if self.is_estimated and first.op in MACS:
            *rows, width = shape = shape_of(first.output) or (1,)
            depth = MACS[first.op](first, [shape_of(v) for v in first.inputs], shape) // prod(shape)
            sides = Operand((prod(rows), depth), "plain"), Operand((depth, width), "plain", None, 1)
            return (Step("matmul", (), sides, (prod(rows), width), "plain", first.output.dtype),)
        if self.is_estimated:
            shape, layout = shape_of(first.output), self._layout(first.output)
            copy = Step("copy", (), (Operand(shape, layout),), shape, layout, first.output.dtype)
            return (copy,) * len(first.outputs)
        known: dict[Value, int | Operand] = {}
        steps: list[Step] = []
        for node in self.nodes:
            for value in node.inputs:
                if value not in known:
                    scalar = float(value.array()) if value.constant and not value.rank else None
                    origin = self._layout(value) if value.varies else "constant"
                    known[value] = Operand(shape_of(value), origin, scalar, len(known))
            attrs = dict(node.attrs)
            attrs.pop("scales_by_width", None)  # costs nothing
            if node.op == "conv" and not attrs["transposed"]:
                attrs["groups"] = shape_of(node.inputs[0])[1] // shape_of(node.inputs[1])[1]
            if node.source_op.startswith("Global"):
                attrs["pooling"] = True
            y, operands = node.output, tuple(known[value] for value in node.inputs)
            known[y] = len(steps)
            leaves = self._layout(y) if y in self.escaping else None
            steps.append(
                Step(node.op, tuple(sorted(attrs.items())), operands, shape_of(y), leaves, y.dtype)
            )
        return tuple(steps)


def is_windowed(node: Node) -> bool:
    """Whether a runtime may want this op's maps in tiles of channels."""
    pools = "kernel" in node.attrs or node.source_op.startswith("Global")
    return node.output.rank == 4 and (pools or (node.op == "conv" and not node.attrs["transposed"]))


def _continues(node: Node, latest: Value) -> bool:
    """Elementwise ops do, and so do the pieces of a layer norm that is spelled out."""
    made = latest.producer
    shapes = {v.shape for v in made.inputs if v.varies} if made and made.computes("Mul") else ()
    if latest.rank > 3 and len(shapes) > 1:
        return False  # a gate's product is priced alone, since it may be removed
    if node.op == "reduce":
        return (
            node.attrs["keepdims"] and node.attrs["dims"] == [latest.rank - 1] and latest.rank == 3
        )
    broadcasts = latest.rank == 3 and latest.shape[:-1] == node.output.shape[:-1]
    return node.op in EPILOGUES and (latest.shape == node.output.shape or broadcasts)


def find_regions(graph: Graph) -> list[Region]:
    """Every part of the graph that takes time on activations."""
    regions: list[Region] = []
    home: dict[Value, Region] = {}
    order = {value: index for index, node in enumerate(graph.nodes) for value in node.outputs}
    for node in graph.nodes:
        if not node.output.varies or node.output.dtype in BOOKKEEPING or node.op in VIEWS:
            continue
        activations = (value for value in node.inputs if value.varies)
        latest = max(activations, key=lambda value: order.get(value, -1), default=node.output)
        region = home.get(latest)
        if region is None or not _continues(node, latest):
            if node.computes("Identity", "Cast"):
                continue
            regions.append(region := Region([]))
        region.nodes.append(node)
        if node.op in REBUILT:
            home[node.output] = region
    for value, region in home.items():
        readers = graph.readers[value]
        if not readers or value in graph.outputs or any(r not in region.nodes for r in readers):
            region.escaping.add(value)
    _assign_layouts(graph, regions)
    return regions


def _assign_layouts(graph: Graph, regions: list[Region]) -> None:
    """Only says where maps would be tiled; the runtime decides where that forces a reorder."""
    tiled: set[Value] = set()
    for node in graph.nodes:
        maps = [v for v in node.inputs if v.varies and v.shape[2:] == node.output.shape[2:]]
        passes = node.op in (*EPILOGUES, "concat") and maps and tiled.issuperset(maps)
        if (
            is_windowed(node)
            or (passes and node.output.rank == 4)
            or (node.computes("Resize") and node.inputs[0] in tiled)
        ):
            tiled.add(node.output)
    # A map is reordered once, by the first region that needs it plain.
    reordered: set[Value] = set()
    for region in regions:
        first = region.nodes[0]
        reads = {v for node in region.nodes for v in node.inputs if v in tiled}
        region.tiled = reads if is_windowed(first) else reads - reordered
        if first.op in ("reduce", "transpose") and not is_windowed(first):
            reordered.add(first.inputs[0])
        for value in (node.output for node in region.nodes):
            wanted = first.op not in EPILOGUES or any(map(is_windowed, graph.readers[value]))
            if value in tiled and (
                wanted or all(v.shape == value.shape for v in first.inputs if v.varies)
            ):
                region.tiled.add(value)
            else:
                region.tiled.discard(value)
                reordered.add(value)
