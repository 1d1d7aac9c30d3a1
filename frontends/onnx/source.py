"""An ONNX model as a source for the passes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import onnx
import onnx.inliner
from onnx.external_data_helper import _get_all_tensors

from ...compiler.cut import Cut, Weights
from ...compiler.edits import Convert
from ...compiler.errors import InputError, first_line
from ...compiler.graph import Array, Feeds, Node, Shape, Value
from ...compiler.plan import Origin
from ...compiler.sparsity import Pattern
from .annotation import annotate, annotated_pattern
from .conversion import Ranges, calibrate_ranges, converted
from .inputs import candidate_examples, declared_inputs, other_sizes
from .lower_fused import FUSED
from .lower_layers import LAYERS
from .lower_movement import MOVEMENT
from .lower_quantized import QUANTIZED
from .patch import Patch
from .reader import Reader, captured_names
from .runtime import Probe, predictor
from .storage import is_large

LOWERINGS = LAYERS | MOVEMENT | QUANTIZED | FUSED
# Integer tensors up to this size may be shapes, and are remembered for patching.
LARGEST_SIZE_TENSOR = 64


class EmittedOnnx:
    form, notes = "onnx", ()

    def __init__(self, model: onnx.ModelProto, pattern: Pattern | None) -> None:
        self.model, self._pattern = annotate(model, pattern), pattern

    def run(self, feeds: Sequence[Feeds], taps: Sequence[Value]) -> list[dict[Value, Array]]:
        produced = {name for node in self.model.graph.node for name in node.output}
        present = [value for value in taps if value.name in produced]
        probe = Probe(self.model, (value.name for value in present))
        return [{value: arrays[value.name] for value in present} for arrays in map(probe, feeds)]

    def predictor(self) -> Callable[[Feeds], list[Array]]:
        return predictor(self.model)

    def ranges(self, items: Sequence[Feeds]) -> Ranges:
        return calibrate_ranges(self.model, items)

    def converted(self, conversion: Convert, items: Sequence[Feeds]) -> EmittedOnnx:
        return EmittedOnnx(converted(self.model, conversion, items), self._pattern)

    def obstacles(self) -> list[Node]:
        return []

    def onnx(self) -> onnx.ModelProto:
        return self.model


def _prepared(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with local functions inlined and nodes in running order."""
    if any(onnx.external_data_helper.uses_external_data(t) for t in _get_all_tensors(source)):
        raise InputError("the model's external weights are not loaded; pass its path")
    if source.functions and not is_large(source):
        model = onnx.inliner.inline_local_functions(source)
    else:
        model = onnx.ModelProto()
        model.CopyFrom(source)
    nodes = model.graph.node
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    edges = [
        (producers[name], index)
        for index, node in enumerate(nodes)
        for name in (*node.input, *captured_names(node))
        if name in producers
    ]
    if any(producer >= reader for producer, reader in edges):
        order = nx.DiGraph(edges)
        order.add_nodes_from(range(len(nodes)))
        if not nx.is_directed_acyclic_graph(order):
            raise InputError("the model's graph has a cycle")
        ordered = onnx.GraphProto(
            node=[nodes[i] for i in nx.lexicographical_topological_sort(order)]
        )
        model.graph.ClearField("node")
        model.graph.node.extend(ordered.node)
    return model


class OnnxSource:
    """`given` are example inputs and `shapes` the serving shapes; either may be incomplete."""

    unmovable = ()

    def __init__(self, model: onnx.ModelProto, given: Feeds, shapes: Mapping[str, Shape]) -> None:
        self._model = _prepared(model)
        self.pattern = annotated_pattern(self._model)
        self._declared = declared_inputs(self._model)
        self.example, arrays = self._first_run(given, shapes)
        self._reader = Reader(self._model, self.example, arrays)
        self.graph = self._reader.read(LOWERINGS)
        self._size_arrays = {
            name: array
            for name, array in arrays.items()
            if isinstance(array, np.ndarray) and not self._reader.values[name].varies
            if array.dtype.kind == "i" and array.size <= LARGEST_SIZE_TENSOR
        }

    def _first_run(self, given: Feeds, shapes: Mapping[str, Shape]) -> tuple[Feeds, dict[str, Any]]:
        """Shape inference gives up on computed shapes, so every tensor's shape comes from a run."""
        weights = {tensor.name for tensor in self._model.graph.initializer}
        names: list[str] = []
        for node in self._model.graph.node:
            if node.op_type == "Constant" or (
                node.op_type == "Identity" and node.input[0] in weights
            ):
                weights.update(node.output)
            else:
                names += filter(None, node.output)
        try:
            probe = Probe(self._model, names)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load the model: {first_line(error)}") from error
        failures = []
        for example in candidate_examples(self._declared, given, shapes):
            try:
                return example, probe(example)
            except Exception as error:
                sizes = ", ".join(f"{name}={list(array.shape)}" for name, array in example.items())
                failures.append(f"the model does not run on {sizes}: {first_line(error)}")
        raise InputError(f"{failures[0]}. Pass --input-shape or example inputs that it takes")

    def check_item(self, item: Feeds) -> None:
        for spec in self._declared:
            spec.check(item[spec.name].shape)

    def origin(self) -> Origin:
        structure, weights = hashlib.sha256(), hashlib.sha256()
        for node in self._model.graph.node:
            structure.update(repr((node.op_type, list(node.input), list(node.output))).encode())
        for tensor in _get_all_tensors(self._model):
            structure.update(repr((tensor.name, list(tensor.dims), tensor.data_type)).encode())
            weights.update(tensor.raw_data or onnx.numpy_helper.to_array(tensor).tobytes())
        return Origin(
            frontend="onnx",
            structure=structure.hexdigest(),
            weights=weights.hexdigest(),
            input_shapes={name: array.shape for name, array in self.example.items()},
        )

    @cached_property
    def _other_runs(self) -> list[tuple[Feeds, dict[str, Array]]]:
        """The other input sizes that the model takes, each with its size tensors."""
        alternatives = [options for options in other_sizes(self._declared, self.example) if options]
        if not alternatives:
            return []
        outputs = [output.name for output in self._model.graph.output]
        probe, runs = Probe(self._model, [*self._size_arrays, *outputs]), []
        for options in alternatives:
            for feeds in options:
                with suppress(Exception):  # a declared axis is not always really dynamic
                    arrays = probe(feeds)
                    runs.append((feeds, {name: arrays[name] for name in self._size_arrays}))
                    break
        return runs

    def other_examples(self) -> list[Feeds]:
        return [feeds for feeds, _ in self._other_runs]

    def _probe_size(self, name: str) -> tuple[Array, Array]:
        if name in self._reader.stored:
            array = self._reader.stored[name][1].load()
            return array, np.zeros(array.shape, bool)
        array = self._size_arrays[name]
        moves = np.zeros(array.shape, bool)
        for _, arrays in self._other_runs:
            moves |= arrays[name] != array
        return array, moves

    def emit(self, cut: Cut, refitted: Weights) -> EmittedOnnx:
        model = Patch(self._reader, self._probe_size).apply(cut, refitted)
        return EmittedOnnx(model, cut.pattern or self.pattern)
