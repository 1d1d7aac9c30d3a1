"""Builds the small ONNX model with which a kernel is timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...compiler.graph import Array, Feeds, Shape
from ...compiler.kernels import Kernel, Operand, Step, is_fused_affine

OPSET, IR_VERSION = 20, 9
# The nodes that stand in for the rest of the model have this prefix, and are not timed.
SCAFFOLD = "scaffold"
# A node that does next to nothing, and so shows what a profiler adds to each.
IDLE = f"{SCAFFOLD}_idle"
SINK_CHANNELS = 4
WAKING_SIDE = 256

UNARY = set("Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Neg Relu Sigmoid Sqrt Tanh".split())
BINARY = {"Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"}


class _Model:
    def __init__(self, dtype: str) -> None:
        self.after: str | None = None  # a scalar that every activation waits for
        self.dtype = np.float16 if dtype == "float16" else np.float32
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.feeds: Feeds = {}
        self.shapes: dict[str, Shape] = {}

    def node(self, op: str, *inputs: str, prefix: str = "t", **attrs: Any) -> str:
        name = f"{prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    def constant(self, array: Array | float) -> str:
        name = f"w{len(self.weights)}"
        held = array if isinstance(array, np.ndarray) else np.array(array, self.dtype)
        self.weights.append(numpy_helper.from_array(held, name))
        return name

    def full(self, shape: Shape) -> str:
        return self.constant(np.full(shape, 0.01, self.dtype))

    def rounded(self, name: str) -> str:
        """Through int8 and back, which the runtime fuses into the layers on both sides."""
        grid = self.constant(0.1), self.constant(np.array(0, np.uint8))
        result = self.node("QuantizeLinear", name, *grid)
        result = self.node("DequantizeLinear", result, *grid)
        self.shapes[result] = self.shapes[name]
        return result

    def integers(self, shape: Shape, axis: int) -> str:
        """A stored tensor with a scale for each output channel."""
        scale = np.full(shape[axis], 0.1, np.float32)
        stored: tuple[Array, ...] = (np.ones(shape, np.int8), scale, np.zeros(shape[axis], np.int8))
        name = self.node("DequantizeLinear", *map(self.constant, stored), axis=axis)
        self.shapes[name] = shape
        return name

    def wake_threads(self) -> None:
        """Inside a model the pool is already spinning; here it needs some work first."""
        self.feeds["wake"] = np.zeros((WAKING_SIDE, WAKING_SIDE), self.dtype)
        product = self.node("MatMul", "wake", "wake", prefix=SCAFFOLD)
        self.after = self.node("ReduceMax", product, prefix=SCAFFOLD, keepdims=0)

    def operand(self, operand: Operand) -> str:
        """An activation is made just before its use, so it has the layout and the warmth of one."""
        shape = operand.shape
        if operand.origin == "constant":
            name = self.full(shape) if operand.scalar is None else self.constant(operand.scalar)
        else:
            name, tiled = f"x{len(self.feeds)}", operand.origin == "tiled"
            self.feeds[name] = np.full(
                (shape[0], 1, *shape[2:]) if tiled else shape, 0.5, self.dtype
            )
            if self.after:
                name = self.node("Sub", name, self.after, prefix=SCAFFOLD)
            if tiled:  # from one channel, a convolution needs no reorder of its own
                name = self.node("Conv", name, self.full((shape[1], 1, 1, 1)), prefix=SCAFFOLD)
            # After an activation, nothing more fuses into that convolution.
            name = self.node("Relu" if tiled else "Abs", name, prefix=SCAFFOLD)
        self.shapes[name] = shape
        return name

    def sink(self, name: str, step: Step) -> str:
        """Reads a result in the next layer's layout. A graph's own outputs would not fuse."""
        if step.leaves != "tiled":
            return self.node("Sign", name, prefix=SCAFFOLD)
        weight = self.full((SINK_CHANNELS, step.shape[1], 1, 1))
        return self.node("Conv", name, weight, prefix=SCAFFOLD, strides=step.shape[2:])


def _window(attrs: dict[str, Any], x: Shape, kernel: Shape) -> dict[str, Any]:
    """Pads that give the step's output size, whatever the source's rounding was."""
    strides, dilations = attrs["strides"], attrs.get("dilations", (1,) * len(kernel))
    large, small = (attrs["shape"], x) if attrs.get("transposed") else (x, attrs["shape"])
    sizes = zip(large[2:], small[2:], kernel, strides, dilations, strict=True)
    totals = [(m - 1) * stride + (k - 1) * dilation + 1 - n for n, m, k, stride, dilation in sizes]
    window = {
        "strides": strides,
        "pads": [max(t + side, 0) // 2 for side in (0, 1) for t in totals],
    }
    if attrs.get("transposed"):
        window["output_padding"] = [max(-total, 0) for total in totals]
    return window


def _conv(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    op, groups, (x, weight) = "Conv", attrs["groups"], (model.shapes[name] for name in inputs[:2])
    if attrs["transposed"]:
        op, groups = "ConvTranspose", attrs["shape"][1] // weight[1]
    window = _window(attrs, x, weight[2:])
    return model.node(op, *inputs, group=groups, dilations=attrs["dilations"], **window)


def _linear(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    x, weight, *bias = inputs
    y = model.node("MatMul", x, model.node("Transpose", weight) if attrs["transposed"] else weight)
    return model.node("Add", y, *bias) if bias else y


def _map(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    fn = attrs["fn"]
    if fn in ("Cast", "Identity"):
        return inputs[0]
    if fn == "Silu":
        return model.node("Mul", inputs[0], model.node("Sigmoid", inputs[0]))
    if fn == "Clip" and len(inputs) == 1:
        return model.node("Clip", *inputs, model.constant(0.0), model.constant(6.0))
    if fn in BINARY and len(inputs) <= 2:
        return model.node(fn, *[*inputs, model.constant(2.0)][:2])
    if len(inputs) == 1:
        return model.node(fn if fn in UNARY else "Tanh", *inputs)
    return model.node("Sum", *inputs)  # any other function costs about a pass over its operands


def _normalize(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    shape, count = attrs["shape"], len(attrs["dims"])
    scale = model.constant(np.ones(shape[-count:], model.dtype))
    return model.node("LayerNormalization", *inputs, scale, axis=-count)


def _reduce(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    if attrs.get("pooling"):
        return model.node("GlobalAveragePool", *inputs)
    dims = model.constant(np.array(attrs["dims"], np.int64))
    return model.node("ReduceMean", *inputs, dims, keepdims=int(attrs["keepdims"]))


def _axiswise(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    x, shape, kernel = inputs[0], attrs["shape"], attrs.get("kernel", ())
    if attrs["fn"].endswith("Softmax"):
        return model.node(attrs["fn"], x, axis=attrs["dims"][-1])
    if kernel and len(shape) == len(kernel) + 2:
        window = _window(attrs, model.shapes[x], kernel)
        sizes = zip(model.shapes[x][2:], shape[2:], kernel, attrs["strides"], strict=True)
        if all(n - k < m * stride for n, m, k, stride in sizes):  # so it was not dilated
            return model.node(attrs["fn"], x, kernel_shape=kernel, **window)
    return model.node("Resize", x, "", "", model.constant(np.array(shape, np.int64)))


def _attention(model: _Model, inputs: list[str], attrs: dict[str, Any]) -> str:
    """As the exporters spell it."""
    query, key, value, *mask = inputs
    rank, heads = len(attrs["shape"]), attrs["shape"][:-2]
    key, value = (
        name
        if model.shapes[name][:-2] == heads
        else model.operand(Operand(heads + model.shapes[name][-2:], "plain"))
        for name in (key, value)
    )
    key = model.node("Transpose", key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = model.node("MatMul", query, key)
    weights = model.node("Softmax", model.node("Add", scores, *mask) if mask else scores)
    if mask:
        weights = model.node("Where", model.node("IsNaN", weights), model.constant(0.0), weights)
    return model.node("MatMul", weights, value)


def _int8_layer(model: _Model, inputs: list[str], step: Step) -> str:
    attrs, (x, weight, *bias) = {**dict(step.attrs), "shape": step.shape}, inputs
    shape = model.shapes[weight]
    if step.op == "linear":
        weight = model.integers(shape[:: -1 if attrs["transposed"] else 1], 1)
        return _linear(model, [model.rounded(x), weight, *bias], attrs | {"transposed": False})
    y = _conv(model, [model.rounded(x), model.integers(shape, int(attrs["transposed"]))], attrs)
    model.shapes[y] = step.shape
    return model.rounded(y)


BUILDERS: dict[str, Callable[[_Model, list[str], dict[str, Any]], str]] = {
    "attention": _attention,
    "axiswise": _axiswise,
    "batch_norm": lambda model, inputs, attrs: model.node("BatchNormalization", *inputs),
    "concat": lambda model, inputs, attrs: model.node("Concat", *inputs, axis=1),
    "conv": _conv,
    "copy": lambda model, inputs, attrs: model.node("Add", inputs[0], inputs[0]),
    "linear": _linear,
    "map": _map,
    "matmul": lambda model, inputs, attrs: model.node("MatMul", *inputs),
    "normalize": _normalize,
    "reduce": _reduce,
    "transpose": lambda model, inputs, attrs: model.node("Transpose", *inputs, perm=attrs["order"]),
}


def kernel_model(
    kernel: Kernel, threads: int, hollow: bool = False
) -> tuple[onnx.ModelProto, Feeds]:
    """A `hollow` model has the scaffold alone."""
    model = _Model(kernel[0].dtype)
    if threads > 1:
        model.wake_threads()
    names: dict[int | Operand, str] = {}
    ends = []
    for index, step in enumerate(kernel):
        for operand in step.operands:
            if operand not in names and isinstance(operand, Operand):
                names[operand] = model.operand(operand)
        inputs = [names[operand] for operand in step.operands]
        if hollow:
            ends += [model.node("ReduceMax", name) for name in inputs if name.startswith(SCAFFOLD)]
            names[index] = model.node(
                "Expand", ends[-1], model.constant(np.array(step.shape, np.int64))
            )
        elif step.dtype == "int8" and step.op in ("conv", "linear"):
            names[index] = _int8_layer(model, inputs, step)
        elif is_fused_affine(kernel, index):
            names[index] = inputs[0]
        else:
            names[index] = BUILDERS[step.op](
                model, inputs, {**dict(step.attrs), "shape": step.shape}
            )
        model.shapes[names[index]] = step.shape
    ends += [model.sink(names[index], step) for index, step in enumerate(kernel) if step.leaves]
    model.feeds["idle"] = np.zeros(1, model.dtype)
    ends.append(model.node("Neg", "idle", prefix=IDLE))
    outputs = [onnx.ValueInfoProto(name=name) for name in ends]
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in model.feeds.items()
    ]
    graph = helper.make_graph(model.nodes, "kernel", declared, outputs, model.weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), model.feeds
