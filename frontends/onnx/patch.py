"""Applies a cut to a copy of the source proto, leaving all else as it was.

Computed sizes keep the values that they had in the source, since some serve as scales. Only the
operands that set a shape are then changed.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...compiler.cut import Cut, SizeArgument, Weights
from ...compiler.graph import Array
from ...compiler.tokens import Trim
from .reader import AS_RESHAPE, Reader, read_names

# For size tensors: what each holds on the example, and which entries differ on other inputs.
SizeProbe = Callable[[str], tuple[Array, Array]]


def _retain(field: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(field))):
        if not wanted(field[index]):
            del field[index]


def _make_identity(node: onnx.NodeProto, source: str) -> None:
    node.op_type, node.input[:] = "Identity", [source]


class Patch:
    def __init__(self, reader: Reader, probe: SizeProbe) -> None:
        self.reader, self._probe = reader, probe
        self.model = onnx.ModelProto()
        self.model.CopyFrom(reader.model)
        self.graph = self.model.graph
        self._nodes = list(self.graph.node)
        self._producers = {name: node for node in self._nodes for name in node.output}
        self._taken = {*self._producers, *reader.stored, *reader.values}
        self._before: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._added: dict[str, Array] = {}
        # Who reads each name, with the source node that the reader is, or stands before.
        self._readers: dict[str, list[tuple[onnx.NodeProto, onnx.NodeProto]]] = defaultdict(list)
        for node in self._nodes:
            self._note_reads(node, node)

    def apply(self, cut: Cut, refitted: Weights) -> onnx.ModelProto:
        for argument in self.reader.sizes:
            if (new := argument.resize(cut)) != argument.old:
                self._set_size(argument, new)
        for index, value, part in self.reader.shape_reads:
            if value.constant or cut.shape(value)[part] != value.shape[part]:
                self._restore_shape(self._nodes[index], value.shape[part], cut.shape(value)[part])
        for node, survivor in cut.bypassed.items():
            _make_identity(self._producers[node.output.name], survivor.name)
        for layer, trim in cut.trimmed_layers.items():
            self._trim(self._producers[layer.output.name], trim)
        origins = self._replace_weights(cut.weights(refitted))
        self._assemble(origins)
        stale = {
            value.name
            for value in self.reader.values.values()
            if cut.changes(value) or value in cut.trimmed
        }
        stale |= self._added.keys()
        present = {name for node in self.graph.node for name in node.output}
        _retain(self.graph.value_info, lambda info: info.name in present and info.name not in stale)
        return self.model

    def _fresh(self, stem: str) -> str:
        name = next(f"{stem}_{n}" for n in count(1) if f"{stem}_{n}" not in self._taken)
        self._taken.add(name)
        return name

    def _constant(self, stem: str, array: Array) -> str:
        name = self._fresh(stem)
        self._added[name] = array
        return name

    def _insert(self, before: onnx.NodeProto, op: str, inputs: Sequence[str], **attrs: Any) -> str:
        name = self._fresh(f"{before.output[0]}_size")
        node = helper.make_node(op, inputs, [name], name, **attrs)
        self._before[before.output[0]].append(node)
        self._note_reads(node, before)
        return name

    def _note_reads(self, node: onnx.NodeProto, anchor: onnx.NodeProto) -> None:
        for name in set(node.input):
            self._readers[name].append((node, anchor))

    def _rescaled(self, reader: onnx.NodeProto, name: str, now: Array, wanted: Array) -> str:
        """A tensor that holds `wanted` where `name` holds `now`, and scales with it."""
        same = now == wanted
        top, bottom = (
            self._constant(name, np.where(same, 1, a).astype(now.dtype)) for a in (wanted, now)
        )
        return self._insert(reader, "Div", [self._insert(reader, "Mul", [name, top]), bottom])

    def _resized(self, reader: onnx.NodeProto, name: str, new: Sequence[int]) -> str:
        old, moves = self._probe(name)
        wanted = np.array(new, old.dtype).reshape(old.shape)
        if (wanted == old).all():
            return name
        if not moves.any():
            return self._constant(name, wanted)
        source = self._producers[name]
        if source.op_type != "Concat":
            return self._rescaled(reader, name, old, wanted)
        ends = np.cumsum([self._probe(piece)[0].size for piece in source.input])
        pieces = zip(source.input, np.split(wanted, ends[:-1]), strict=True)
        return self._insert(
            reader, "Concat", [self._resized(reader, n, p.tolist()) for n, p in pieces], axis=0
        )

    def _trim(self, layer: onnx.NodeProto, trim: Trim) -> None:
        bounds = {"starts": [trim.index], "ends": [2**62 if trim.index else 1], "axes": [trim.dim]}
        if self.reader.opset < 10:
            layer.input[0] = self._insert(layer, "Slice", layer.input[:1], **bounds)
            return
        operands = [self._constant(layer.output[0], np.array(b, np.int64)) for b in bounds.values()]
        layer.input[0] = self._insert(layer, "Slice", [layer.input[0], *operands])

    def _set_size(self, argument: SizeArgument, new: list[int]) -> None:
        node, slot = self._nodes[argument.node], argument.slot
        if slot == AS_RESHAPE:
            node.op_type, node.input[1] = (
                "Reshape",
                self._constant(node.output[0], np.array(new, np.int64)),
            )
            node.ClearField("attribute")
        elif isinstance(slot, str):
            was_list = slot in ("split", "starts", "ends", "pads", "qkv_hidden_sizes")
            _retain(node.attribute, lambda attribute: attribute.name != slot)
            node.attribute.append(helper.make_attribute(slot, new if was_list else new[0]))
        elif slot < len(node.input) and node.input[slot]:
            node.input[slot] = self._resized(node, node.input[slot], new)
        elif len(set(new)) > 1:  # an equal split that has become unequal
            _retain(node.attribute, lambda attribute: attribute.name != "num_outputs")
            node.input[slot:] = [self._constant(node.output[0], np.array(new, np.int64))]

    def _restore_shape(self, shape: onnx.NodeProto, old: Sequence[int], new: Sequence[int]) -> None:
        """Let whatever reads a Shape go on seeing the source's sizes."""
        name, before, after = shape.output[0], np.array(old, np.int64), np.array(new, np.int64)
        for reader, anchor in list(self._readers[name]):
            if not self._probe(name)[1].any() or (
                reader is anchor
                and reader.op_type in ("Gather", "Slice")
                and not self._probe(reader.output[0])[1].any()
            ):
                replacement = self._constant(name, before)
            elif (
                reader.op_type == "Gather"
                and reader.input[1] in self.reader.stored
                and ((before == after)[self._probe(reader.input[1])[0]].all())
            ):
                continue
            else:
                earlier = self._before.pop(anchor.output[0], [])
                replacement = self._rescaled(anchor, name, after, before)
                self._before[anchor.output[0]] += earlier
            reader.input[:] = [replacement if read == name else read for read in reader.input]

    def _replace_weights(self, weights: Weights) -> dict[str, str]:
        """Give each changed read its tensor, equal ones the same. Returns the tensors' sources."""
        names: dict[object, str] = {}
        origins, spent = {}, []
        for value, index, slot in self.reader.uses:
            if value not in weights or self._nodes[index].op_type == "Shape":
                continue
            assert value.constant is not None and value.constant.source is not None
            source, array = (
                value.constant.source,
                np.asarray(weights[value], value.dtype, order="C"),
            )
            digest = hashlib.sha256(array.tobytes()).digest() if "@" in value.name else None
            if (key := (source, array.shape, digest)) not in names:
                names[key] = self._constant(source, array)
                origins[names[key]] = source
            self._nodes[index].input[slot] = names[key]
            if self._nodes[index].op_type == "Mul" and (array == 1).all():
                spent.append((self._nodes[index], 1 - slot))
        for node, other in spent:  # a mask with nothing left to mask
            kept = self.reader.values.get(node.input[other])
            if kept and kept.shape == self.reader.values[node.output[0]].shape:
                _make_identity(node, kept.name)
        return origins

    def _assemble(self, origins: dict[str, str]) -> None:
        """Put new nodes and tensors in, and take out what nothing reads any more."""
        graph = self.graph
        needed = {output.name for output in graph.output}
        live = []
        for original in reversed(self._nodes):
            for node in reversed([*self._before.get(original.output[0], ()), original]):
                if needed.intersection(node.output):
                    live.append(node)
                    needed |= read_names([node])
        listed = {info.name for info in graph.input}
        unread = {tensor.name for tensor in graph.initializer} - needed
        _retain(graph.initializer, lambda tensor: tensor.name not in unread)
        _retain(graph.input, lambda info: info.name not in unread)

        # A tensor takes its source's name back wherever that is free again.
        renamed = {}
        for name, source in origins.items():
            if name in needed and source not in needed:
                needed.add(source)
                renamed[name] = source
        for node in live:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        ordered = onnx.GraphProto(node=live[::-1])
        graph.ClearField("node")
        graph.node.extend(ordered.node)
        for name, array in self._added.items():
            if name in needed:
                tensor = numpy_helper.from_array(array, renamed.get(name, name))
                graph.initializer.append(tensor)
                if self.model.ir_version < 4 or tensor.name in listed:
                    graph.input.append(
                        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                    )
