"""Running models, and single nodes, on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ...compiler.graph import Array, Value
from .storage import is_large, write_model

CPU = "CPUExecutionProvider"


def session_options(*, optimize: bool, threads: int = 0) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = threads
    # An idle pool that spins disturbs whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def open_session(
    model: onnx.ModelProto, options: ort.SessionOptions, provider: str = CPU
) -> ort.InferenceSession:
    providers = list(dict.fromkeys([provider, CPU]))
    if not is_large(model):
        return ort.InferenceSession(model.SerializeToString(), options, providers=providers)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_model(model, Path(folder, "model.onnx"))
        return ort.InferenceSession(Path(folder, "model.onnx"), options, providers=providers)


@contextmanager
def _exposing(model: onnx.ModelProto, names: Iterable[str]) -> Iterator[None]:
    outputs = model.graph.output
    count, present = len(outputs), {output.name for output in outputs}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    try:
        yield
    finally:
        del outputs[count:]


class Probe:
    """A session without fusions that returns inner tensors."""

    def __init__(self, model: onnx.ModelProto, names: Iterable[str]) -> None:
        self.names = list(dict.fromkeys(names))
        with _exposing(model, self.names):
            self._session = open_session(model, session_options(optimize=False))

    def __call__(self, feeds: dict[str, Array]) -> dict[str, Any]:
        return dict(
            zip(
                self.names,
                self._session.run(self.names, accepted(self._session, feeds)),
                strict=True,
            )
        )


class NodeRunner:
    """Runs one node that the executor has no kernel for."""

    def __init__(
        self,
        model: onnx.ModelProto,
        node: onnx.NodeProto,
        operands: list[tuple[str, Value]],
        outputs: int,
    ):
        self._model, self._node, self._operands, self._outputs = model, node, operands, outputs

    @cached_property
    def _session(self) -> ort.InferenceSession:
        inputs = [
            onnx.helper.make_tensor_value_info(
                name, _element_type(value), value.shape if value.static else None
            )
            for name, value in dict(self._operands).items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._node.output if name]
        graph = onnx.helper.make_graph([self._node], "node", inputs, outputs)
        model = onnx.helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )
        return open_session(model, session_options(optimize=False, threads=1))

    def __call__(self, *arrays: Array) -> Sequence[Any]:
        feeds = {name: array for (name, _), array in zip(self._operands, arrays, strict=True)}
        results: Sequence[Any] = self._session.run(None, feeds)
        return results[: self._outputs]


def _element_type(value: Value) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))


def accepted(session: ort.InferenceSession, feeds: dict[str, Array]) -> dict[str, Array]:
    """Exporters drop inputs that nothing reads."""
    return {spec.name: feeds[spec.name] for spec in session.get_inputs()}


def predictor(model: onnx.ModelProto) -> Callable[[dict[str, Array]], list[Array]]:
    """Gives the outputs as a user gets them, with all optimisations on."""
    session = open_session(model, session_options(optimize=True))
    return lambda feeds: list(session.run(None, accepted(session, feeds)))


def run_model(model: onnx.ModelProto, feeds: dict[str, Array]) -> list[Array]:
    return predictor(model)(feeds)
