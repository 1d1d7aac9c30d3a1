"""Measures the multiples at which a target's kernels run well, and aligns each group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

from .analysis import Analysis
from .graph import Axis, Node
from .groups import Group
from .kernels import Kernel, Operand, Step, is_windowed
from .lut import Lut
from .progress import Progress

# Time rises by a step at each multiple of the tile. So if BASE + size lies on the slope from BASE
# to BASE + 2 * size, a tile is at most that size; if it has taken most of the step, it is larger.
BASE, COARSEST = 64, 32
# For each size, how much is most. A tile of 32 is rare and costly to assume, so it needs the most.
SIZES = {16: 0.97, 8: 0.78, 4: 0.78}
SIDE = 28


def _conv(inputs: int, outputs: int, groups: int = 1) -> Step:
    attrs = {
        "dilations": (1, 1),
        "groups": groups,
        "pads": "SAME_UPPER",
        "strides": (1, 1),
        "transposed": False,
    }
    x, weight = (
        Operand((1, inputs, SIDE, SIDE), "tiled"),
        Operand((outputs, inputs // groups, 3, 3), "constant"),
    )
    return Step("conv", tuple(attrs.items()), (x, weight), (1, outputs, SIDE, SIDE), "tiled")


def _linear(width: int) -> Kernel:
    operands = (Operand((256, 1024), "plain"), Operand((1024, width), "constant"))
    return (Step("linear", (("transposed", False),), operands, (256, width), "plain"),)


def _pool(width: int) -> Kernel:
    attrs = {
        "dims": [2, 3],
        "fn": "MaxPool",
        "kernel": (3, 3),
        "pads": "SAME_UPPER",
        "strides": (1, 1),
    }
    shape = (1, width, 2 * SIDE, 2 * SIDE)
    return (Step("axiswise", tuple(attrs.items()), (Operand(shape, "tiled"),), shape, "tiled"),)


def _concat(width: int) -> Kernel:
    parts = tuple(
        Operand((1, width, 2 * SIDE, 2 * SIDE), "tiled", None, number) for number in (0, 1)
    )
    return (Step("concat", (), parts, (1, 2 * width, 2 * SIDE, 2 * SIDE), "tiled"),)


PROBES: dict[str, Callable[[int], Kernel]] = {
    "concat": _concat,
    "conv": lambda width: (_conv(2 * BASE, width),),
    "grouped": lambda width: (_conv(2 * width, 2 * width, 2),),
    "linear": _linear,
    "pool": _pool,
}


def measure_tile(lut: Lut, kind: str) -> int:
    widths = [BASE, BASE + COARSEST, *(BASE + size for size in SIZES)]
    ((base, double, *times),) = lut.prices([[PROBES[kind](width) for width in widths]], Progress())
    tile = COARSEST
    for size, time in zip(SIZES, times, strict=True):
        # With no slope to speak of, as where launching takes all the time, there is no step.
        if time - base > SIZES[size] * (double - base) and time > 1.02 * base:
            break
        tile, double = size, time
    return tile


def _demands(analysis: Analysis, node: Node) -> list[tuple[str, Axis, int]]:
    """The kind of kernel, each axis that it wants in tiles, and that axis's number of parts."""
    rule = analysis.rules[node]
    if not node.output.varies:
        return []
    if node.op == "concat" and node.output.rank == 4 and node.attrs["dim"] == 1:
        return [("concat", segment.part, 1) for segment in rule.segments]
    if node.op != "conv" and is_windowed(node):
        return [("pool", node.output.axis(1), 1)]
    kind = "conv" if node.op == "conv" else "linear"
    demands = [(kind, axis, 1) for axis in rule.produced + rule.contracted]
    return demands + [("grouped", b.axis, len(b.starts)) for b in rule.balances if b.required]


def aligned_steps(analysis: Analysis, lut: Lut) -> dict[Group, list[int]]:
    """For each prunable group, the steps at which every kernel that it touches has whole tiles."""
    tile = cache(partial(measure_tile, lut))
    spans: dict[Group, set[tuple[int, int]]] = defaultdict(set)
    for node in analysis.graph.nodes:
        for kind, axis, parts in _demands(analysis, node):
            # Parts of a tile or less are slow already, and could never shrink.
            if analysis.shares(axis) and (parts == 1 or axis.size > parts * tile(kind)):
                for group, span in analysis.shares(axis).items():
                    spans[group].add((span, tile(kind) * parts))
    return {group: group.legal_steps(spans[group]) for group in analysis.prunable}
