"""The one graph that both front ends produce: functional SSA over a small vocabulary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .errors import InputError

Array = NDArray[Any]
Shape = tuple[int, ...]
Feeds = dict[str, Array]
Attrs = Mapping[str, Any]

MOST_ELEMENTS = 2**30  # of one input or activation


def check_size(name: str, shape: Sequence[int]) -> None:
    if prod(shape) > MOST_ELEMENTS:
        raise InputError(
            f"the tensor '{name}' of shape {list(shape)} has over {MOST_ELEMENTS:,} elements, "
            "which is the limit"
        )


@dataclass(eq=False)
class Constant:
    """A stored tensor, loaded when asked for."""

    load: Callable[[], Array]
    source: str | None = None  # None for a literal that only the graph holds
    shared: bool = False  # other values read the same stored tensor


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, with the shape that it has on the example inputs."""

    name: str
    shape: Shape
    dtype: str
    constant: Constant | None = None
    producer: Node | None = None
    varies: bool = False  # depends on the contents of the inputs
    static: bool = False  # depends on constants alone, not even on the inputs' sizes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_stored(self) -> bool:
        return self.constant is not None and self.constant.source is not None

    def array(self) -> Array:
        assert self.constant is not None, self
        return self.constant.load()

    def axis(self, position: int) -> Axis:
        return Axis(self, position % self.rank)

    def axes(self) -> list[Axis]:
        return [Axis(self, position) for position in range(self.rank)]

    def __repr__(self) -> str:
        return f"{self.name}{list(self.shape)}"


class Axis(NamedTuple):
    value: Value
    dim: int

    @property
    def size(self) -> int:
        return self.value.shape[self.dim]


@dataclass(eq=False, repr=False)
class Node:
    """One op. `attrs` hold for the example inputs; `controls` carry sizes computed at run time."""

    op: str
    name: str  # the layer's name in the user's model
    source_op: str
    inputs: list[Value]
    outputs: list[Value]
    attrs: Attrs = field(default_factory=dict)
    controls: list[Value] = field(default_factory=list)
    # The attributes that change with the inputs' sizes, given the arrays of `controls`.
    attrs_at: Callable[..., Attrs] | None = None
    # Either one stands in for the executor's kernel, and is given inputs, then controls.
    run_torch: Callable[..., Any] | None = None
    run_numpy: Callable[..., Sequence[Any]] | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        return self.inputs + self.controls

    def computes(self, *functions: str) -> bool:
        return self.attrs.get("fn") in functions

    @property
    def is_sum(self) -> bool:
        """Whether this adds two activations of one shape, as a residual connection does."""
        return (
            self.computes("Add")
            and len(self.inputs) == 2
            and all(v.varies and v.is_float and v.shape == self.output.shape for v in self.inputs)
        )

    def __repr__(self) -> str:
        return f"{self.source_op} '{self.name}'"


def first_weight(nodes: Iterable[Node]) -> Value | None:
    """The first stored tensor that a layer among these multiplies by."""
    for value in (node.inputs[1] for node in nodes if node.op in ("conv", "linear")):
        while value.producer and value.producer.inputs:
            value = value.producer.inputs[0]
        if value.is_stored:
            return value
    return None


def common_name(nodes: Iterable[Node]) -> str:
    """The module that holds these layers, or else the first of them."""
    names = [node.name for node in nodes if node.op in ("conv", "linear")]
    mark = "/" if "/" in names[0] else "."
    shared = []
    for parts in zip(*(name.split(mark)[:-1] for name in names), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return mark.join(shared) or names[0]


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    has_one_head_width: bool = False  # for queries, keys and values, as a module's code has

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    @cached_property
    def constants(self) -> list[Value]:
        """The stored tensors, in order of first use."""
        return list(dict.fromkeys(v for node in self.nodes for v in node.inputs if v.is_stored))

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def needed_for(self, values: Iterable[Value]) -> list[Node]:
        """The nodes that `values` depend on, in order."""
        wanted, needed = set(values), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                needed.append(node)
                wanted.update(node.operands)
        return needed[::-1]

    @cached_property
    def observed(self) -> list[Value]:
        """The float tensors that decide the outputs: those before any ArgMax or NMS."""
        found: dict[Value, None] = {}
        pending, seen = self.outputs[::-1], set()
        while pending:
            value = pending.pop()
            node = value.producer
            if value in seen or node is None or not value.varies:
                continue
            seen.add(value)
            if value.is_float and not node.attrs.get("ragged"):
                found[value] = None
            else:
                pending.extend(node.operands[::-1])
        return list(found)
