"""Converts a finished model to half precision or int8, with ONNX Runtime's own tools."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort

from ...compiler.edits import Convert
from ...compiler.errors import InputError, ParityError, first_line, quietly
from ...compiler.graph import Feeds
from ...compiler.tolerance import relative_error, tolerance
from .runtime import Probe, open_session, run_model, session_options
from .storage import is_large

PER_CHANNEL_OPSET = 13
# Between convolutions these stay in int8 too. A transformer's sums and norms would not survive it.
BETWEEN_CONVOLUTIONS = set("Add AveragePool Clip Concat GlobalAveragePool MaxPool Relu".split())
# A range covers the extremes of this share of the samples, so that one outlier does not set it.
COVERED = 0.9
HALF_RANGE_ITEMS = 8
MASKED = -1e8  # below this a score only stands for minus infinity

Ranges = dict[str, tuple[float, float]]


def converted(
    model: onnx.ModelProto, conversion: Convert, items: Sequence[Feeds]
) -> onnx.ModelProto:
    if is_large(model):
        raise InputError(f"a model of over 2 GB cannot be converted to {conversion.dtype}")
    try:
        with quietly():
            result = _halved(model) if conversion.dtype == "fp16" else _quantized(model, conversion)
        actual = run_model(result, items[0])
    except Exception as error:
        message = f"the model cannot be converted to {conversion.dtype}: {first_line(error)}"
        raise InputError(message) from error
    if conversion.dtype == "fp16":
        _check_half_range(model, items[:HALF_RANGE_ITEMS])
        pairs = zip(run_model(model, items[0]), actual, strict=True)
        worst = max(
            (relative_error(*pair) for pair in pairs if pair[0].dtype.kind == "f"), default=0
        )
        if worst > tolerance("float16"):
            raise ParityError(f"in fp16 the outputs differ by {worst:.2g}; nothing was written")
    return result


def _check_half_range(model: onnx.ModelProto, items: Sequence[Feeds]) -> None:
    """A CPU computes fp16 models in fp32, so running one there shows no overflow."""
    nodes = {name: node for node in model.graph.node for name in node.output if name}
    probe = Probe(model, nodes)
    for item in items:
        for name, array in probe(item).items():
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                largest = np.abs(array).max(initial=0, where=np.isfinite(array) & (array > MASKED))
                if largest > np.finfo(np.float16).max and array.size > 1:
                    where = f"{nodes[name].op_type} '{nodes[name].name}'"
                    raise InputError(f"{where} reaches {largest:.3g}, which overflows in fp16")


def _halved(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel

    editor = OnnxModel(onnx.load_from_string(model.SerializeToString()))
    editor.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    editor.topological_sort(is_deterministic=True)
    halved: onnx.ModelProto = editor.model
    return halved


def _frozen(model: onnx.ModelProto) -> onnx.ModelProto:
    """With norms and constants folded, so that each layer has one weight to quantise."""
    if (
        max(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        < PER_CHANNEL_OPSET
    ):
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    with TemporaryDirectory() as folder:
        options = session_options(optimize=True)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path := Path(folder, "frozen.onnx"))
        open_session(model, options)
        frozen = onnx.load(path)
    used = {node.domain for node in frozen.graph.node} | {""}
    imports = [entry for entry in frozen.opset_import if entry.domain in used]
    del frozen.opset_import[:]
    frozen.opset_import.extend(imports)
    for index, node in enumerate(frozen.graph.node):
        node.name = f"{node.name or node.op_type}_{index}"  # the quantiser selects by name
    return onnx.shape_inference.infer_shapes(frozen)


def _chosen(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    graph = model.graph
    weights = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    chosen, maps = [], set[str]()
    for node in graph.node:
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights
        operands = node.input[:1] if node.op_type == "Clip" else node.input
        if is_layer or (node.op_type in BETWEEN_CONVOLUTIONS and maps.issuperset(operands)):
            chosen.append(node)
            maps.update([] if node.op_type in ("Gemm", "MatMul") else node.output)
    return chosen


def calibrate_ranges(model: onnx.ModelProto, items: Sequence[Feeds]) -> Ranges:
    """Of the activations that int8 will round."""
    try:
        frozen = _frozen(model)
    except Exception as error:
        raise InputError(f"the model cannot be converted to int8: {first_line(error)}") from error
    stored = {tensor.name for tensor in frozen.graph.initializer} | {""}
    names = [n for node in _chosen(frozen) for n in (*node.input, *node.output) if n not in stored]
    if not names:
        raise InputError("the model has no layer with fp32 weights to quantise")
    probe = Probe(frozen, names)
    runs = map(probe, items)
    extremes = np.array([[(-a.min(), a.max()) for a in arrays.values()] for arrays in runs])
    bounds = np.quantile(extremes, COVERED, axis=0).tolist()
    return {name: (-low, high) for name, (low, high) in zip(probe.names, bounds, strict=True)}


def _quantized(model: onnx.ModelProto, conversion: Convert) -> onnx.ModelProto:
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData

    frozen = _frozen(model)
    nodes = _chosen(frozen)
    ranges = {name: tuple(map(np.float32, bounds)) for name, bounds in conversion.ranges.items()}
    quantizer = QDQQuantizer(
        frozen,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in nodes}),
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    quantized: onnx.ModelProto = quantizer.model.model
    return quantized
