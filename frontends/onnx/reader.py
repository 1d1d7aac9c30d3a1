"""Walks an ONNX graph and lowers each node, with shapes taken from a real run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ...compiler.builder import Builder, Unsupported
from ...compiler.cut import Cut, SizeArgument, follow_sizes
from ...compiler.errors import InputError
from ...compiler.graph import Array, Attrs, Axis, Constant, Feeds, Graph, Node, Value
from .runtime import NodeRunner

# The shapes of what these return depend on the data, so nothing after them is analysed.
RAGGED = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}

RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{suffix}" for kind in ("Normal", "Uniform") for suffix in ("", "Like")
}
# The slot of sizes for which a node has to become a Reshape.
AS_RESHAPE = "as a reshape"

Lowering = Callable[["Site"], object]


class Use(NamedTuple):
    """One node's read of a constant. Exporters merge equal constants, so each read is cut apart."""

    value: Value
    node: int
    slot: int


def captured_names(node: onnx.NodeProto) -> Iterator[str]:
    """Every name that a node's subgraphs read."""
    for attribute in node.attribute:
        for graph in [attribute.g, *attribute.graphs]:
            yield from (output.name for output in graph.output)
            for inner in graph.node:
                yield from inner.input
                yield from captured_names(inner)


def read_names(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in (*node.input, *captured_names(node))}


def _layer_name(node: onnx.NodeProto) -> str:
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = [scope.strip("'") for scope in entry.value.strip("[]").split(", ")]
            if len(scopes) > 1 and scopes[-2]:
                return str(scopes[-2])
    return str(node.name or node.output[0])


class Reader(Builder):
    """`arrays` holds every node output of a run on `example`."""

    def __init__(self, model: onnx.ModelProto, example: Feeds, arrays: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.arrays = model, {**arrays, **example}
        self.opset = max(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1
        )
        self.values = {name: self.describe(name) for name in example}
        for value in self.values.values():
            value.varies = True
        self.inputs = list(self.values.values())
        self.stored: dict[str, tuple[Value, Constant]] = {}
        self.uses: list[Use] = []
        self.sizes: list[SizeArgument] = []
        self.shape_reads: list[tuple[int, Value, slice]] = []
        self.ragged: set[Value] = set()
        self.has_one_head_width = False
        # A weight that is normalised by its own statistics must be cut alike in each of its reads.
        self._whole = {n.input[0] for n in model.graph.node if n.op_type.startswith("Reduce")}
        self.read_names = read_names(model.graph.node) | {o.name for o in model.graph.output}
        self._shared: dict[str, Value] = {}
        self._loaded: WeakValueDictionary[str, Array] = WeakValueDictionary()

    def read(self, lowerings: Mapping[str, Lowering]) -> Graph:
        surgeon = gs.import_onnx(self.model)
        for tensor in self.model.graph.initializer:
            self._store(tensor.name, tensor)
        for index, node in enumerate(surgeon.nodes):
            proto = self.model.graph.node[index]
            self.name, self.source_op = _layer_name(proto), node.op
            if node.op == "Constant":
                self._store_node(proto)
            elif node.op == "Identity" and proto.input[0] in self.stored:
                self.stored[proto.output[0]] = self.stored[proto.input[0]]
            else:
                prefix = "" if proto.domain in ("", "ai.onnx") else f"{proto.domain}."
                self._lower(Site(self, index, proto, node.attrs), lowerings.get(prefix + node.op))
        outputs = [self.values[o.name] for o in self.model.graph.output if o.name in self.values]
        graph = Graph(self.inputs, self.nodes, outputs, self.has_one_head_width)
        self._name_uses(graph)
        self.arrays = {}
        return graph

    def describe(self, name: str) -> Value:
        array = self.arrays[name]
        if not isinstance(array, np.ndarray):
            return Value(name, (), "sequence")
        return Value(name, array.shape, array.dtype.name)

    def named(self, name: str) -> Value:
        """A constant is a new value for each read."""
        if name not in self.stored:
            return self.values[name]
        model, held = self.stored[name]
        value = Value(
            model.name, model.shape, model.dtype, Constant(held.load, held.source), static=True
        )
        return self._shared.setdefault(name, value) if name in self._whole else value

    def _store(self, name: str, tensor: onnx.TensorProto) -> None:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
        constant = Constant(partial(self._array, name, tensor), name)
        self.stored[name] = Value(name, tuple(tensor.dims), dtype), constant

    def _array(self, name: str, tensor: onnx.TensorProto) -> Array:
        """Each read would be another copy, so executors share one for as long as any holds it."""
        if (array := self._loaded.get(name)) is None:
            array = self._loaded[name] = onnx.numpy_helper.to_array(tensor)
        return array

    def _store_node(self, node: onnx.NodeProto) -> None:
        (attribute,) = node.attribute
        if attribute.name == "sparse_value":
            raise InputError(f"the sparse constant '{node.output[0]}' is not supported")
        tensor = attribute.t
        if attribute.name != "value":
            dtype = np.float32 if "float" in attribute.name else None
            tensor = onnx.numpy_helper.from_array(
                np.array(onnx.helper.get_attribute_value(attribute), dtype)
            )
        self._store(node.output[0], tensor)

    def _lower(self, site: Site, lowering: Lowering | None) -> None:
        ragged = site.proto.op_type in RAGGED or any(
            self.values.get(name) in self.ragged for name in site.operand_names()
        )
        marks = len(self.nodes), len(self.sizes)
        if lowering is not None and not ragged:
            with suppress(Unsupported):
                lowering(site)
                return
        del self.nodes[marks[0] :], self.sizes[marks[1] :]
        site.outputs = list(site.results.values())
        node = site.foreign(
            "opaque", range(len(site.proto.input)), ragged=ragged, random=site.op in RANDOM
        )
        if ragged:
            self.ragged.update(node.outputs)

    def _name_uses(self, graph: Graph) -> None:
        read = set(graph.constants)
        self.uses = [use for use in self.uses if use.value in read]
        counts = Counter(value.name for value in {use.value for use in self.uses})
        for value, index, slot in self.uses:
            if counts[value.name] > 1:
                assert value.constant is not None
                # A second copy of a vector costs nothing, that of a matrix does.
                value.constant.shared = value.rank > 1
                value.name = f"{value.name}@{self.model.graph.node[index].output[0]}:{slot}"


class Site:
    """One ONNX node, as a lowering sees it."""

    def __init__(self, reader: Reader, index: int, proto: onnx.NodeProto, attrs: Attrs) -> None:
        self.build, self.index, self.proto, self.attrs = reader, index, proto, attrs
        self.op, self.opset = proto.op_type, reader.opset
        self.tensor = cache(self._tensor)
        self.results = {
            slot: reader.describe(name) for slot, name in enumerate(proto.output) if name
        }
        self.outputs = list(self.results.values())
        self.output = self.outputs[0]
        reader.values.update((value.name, value) for value in self.outputs)

    def has(self, slot: int) -> bool:
        return slot < len(self.proto.input) and bool(self.proto.input[slot])

    def _tensor(self, slot: int) -> Value:
        value = self.build.named(self.proto.input[slot])
        if value.constant:
            self.build.uses.append(Use(value, self.index, slot))
        return value

    def drop_unread_outputs(self) -> None:
        """For ops whose later outputs are by-products. Declines if something does read one."""
        if any(value.name in self.build.read_names for value in self.outputs[1:]):
            raise Unsupported
        self.outputs = self.outputs[:1]

    def optional(self, slot: int) -> Value | None:
        return self.tensor(slot) if self.has(slot) else None

    def tensors(self, slots: Sequence[int] | None = None) -> list[Value]:
        slots = range(len(self.proto.input)) if slots is None else slots
        return [self.tensor(slot) for slot in slots if self.has(slot)]

    def operand_names(self) -> list[str]:
        known = self.build.values.keys() | self.build.stored.keys() if self._has_graphs() else ()
        captured = (name for name in captured_names(self.proto) if name in known)
        return [*filter(None, self.proto.input), *dict.fromkeys(captured)]

    def _has_graphs(self) -> bool:
        return any(a.HasField("g") or a.graphs for a in self.proto.attribute)

    def array(self, slot: int) -> Array:
        """What an operand holds on the example, if the data has no say in it."""
        value = self.tensor(slot)
        if value.varies:
            raise Unsupported
        return value.array() if value.constant else np.asarray(self.build.arrays[value.name])

    def ints(self, slot: int, attribute: str = "") -> list[int] | None:
        """Integers that newer opsets take as an operand, and older ones as an attribute."""
        if attribute in self.attrs:
            return list(self.attrs[attribute])
        return [int(n) for n in self.array(slot).reshape(-1)] if self.has(slot) else None

    def emit(self, op: str, inputs: Sequence[Value], **attrs: Any) -> None:
        self.build.add(op, inputs, self.outputs, attrs)

    def emit_sized(
        self,
        op: str,
        slots: Sequence[int],
        attrs_at: Callable[..., Attrs],
        **attrs: Any,
    ) -> None:
        """Emit an op on the first operand, whose attributes come from the operands in `slots`."""
        present = [slot for slot in slots if self.has(slot)]
        example = attrs_at(*map(self.array, present))
        inputs, controls = [self.tensor(0)], self.tensors(present)
        self.build.add(op, inputs, self.outputs, {**attrs, **example}, controls, attrs_at=attrs_at)

    def finish(self, result: Value, slot: int = 0) -> None:
        if slot in self.results:
            self.build.finish(result, self.results[slot])

    def foreign(self, op: str, slots: Sequence[int], **attrs: Any) -> Node:
        """Emit an op that ONNX Runtime runs. Its rule sees the operands in `slots`."""
        inputs = [(self.proto.input[s], self.tensor(s)) for s in slots if self.has(s)]
        rest = [s for s in range(len(self.proto.input)) if s not in slots and self.has(s)]
        controls = [(self.proto.input[s], self.tensor(s)) for s in rest]
        captured = self.operand_names()[len(inputs) + len(controls) :]
        inputs += [(name, self._captured(name)) for name in captured]
        runner = NodeRunner(self.build.model, self.proto, inputs + controls, len(self.outputs))
        operands = ([value for _, value in pairs] for pairs in (inputs, controls))
        return self.build.add(
            op, next(operands), self.outputs, attrs, next(operands), run_numpy=runner
        )

    def _captured(self, name: str) -> Value:
        value = self.build.named(name)
        if value.constant:  # a subgraph's weights stay as they are, under their names
            value.name = f"{name}@{self.proto.output[0]}"
        return value

    def follow(
        self, slot: int | str, old: Sequence[int], resize: Callable[[Cut], list[int]]
    ) -> None:
        """Have the integers in an operand or attribute rewritten after a cut."""
        self.build.sizes.append(SizeArgument(self.index, slot, list(old), resize))

    def follow_axes(self, slot: int | str, axes: Sequence[Axis]) -> None:
        """For integers that are the sizes of these axes."""
        sizes = [axis.size for axis in axes]
        self.follow(slot, sizes, follow_sizes(sizes, axes))

    def place(self, slot: int, attribute: str) -> int | str:
        return attribute if attribute in self.attrs else slot
