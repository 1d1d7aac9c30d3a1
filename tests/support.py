"""Helpers that go through torch and ONNX Runtime alone, so that they can serve as oracles."""

import io
import itertools
import math
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import secateur
import torch
from torch import nn
from torch.utils import _pytree as pytree

EXPORTERS = ["legacy", "dynamo"]
FRONT_ENDS = ["torch", *EXPORTERS]


def _swap_last_axes(graph, x):
    rank = x.type().dim() or 4
    return graph.op("Transpose", x, perm_i=[*range(rank - 2), rank - 1, rank - 2])


torch.onnx.register_custom_op_symbolic("aten::mT", _swap_last_axes, 9)


def export(model, args, exporter="legacy", batch=False, **options):
    """Skips the test where torch's exporter has no translation for the model."""
    names = [f"x{i}" for i in range(len(args))]
    if batch:
        options["dynamic_axes"] = {name: {0: "batch"} for name in names}
    try:
        with warnings.catch_warnings(action="ignore"):
            if exporter == "dynamo":
                return torch.onnx.export(model, args, input_names=names, verbose=False).model_proto
            buffer = io.BytesIO()
            torch.onnx.export(model, args, buffer, input_names=names, dynamo=False, **options)
    except (torch.onnx.OnnxExporterError, TypeError) as error:
        pytest.skip(f"not exported: {str(error)[:80]}")
    return onnx.load_from_string(buffer.getvalue())


def through(front_end, model, args):
    return model if front_end == "torch" else export(model, args, front_end)


def run(model, *args):
    """The outputs of a module or an ONNX model, as a list of arrays."""
    if isinstance(model, nn.Module):
        with torch.no_grad():
            outputs = pytree.tree_leaves(model(*map(torch.as_tensor, args)))
        return [output.numpy() for output in outputs if output is not None]
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, options)
    return session.run(
        None, {i.name: np.asarray(a) for i, a in zip(session.get_inputs(), args, strict=True)}
    )


def assert_same(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def weight_shapes(model):
    """Of the stored tensors that hold weights rather than sizes or scalars."""
    if isinstance(model, nn.Module):
        return [tuple(parameter.shape) for parameter in model.parameters()]
    tensors = [*model.graph.initializer]
    tensors += [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    sizes = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
    return [tuple(t.dims) for t in tensors if t.data_type not in sizes and math.prod(t.dims) > 1]


def weight_count(model):
    return sum(map(math.prod, weight_shapes(model)))


def halve(model, args=None, **options):
    return secateur.compile(model, args, **{"ratio": 0.5, "align": 1, "measure": False} | options)


@torch.no_grad()
def randomised(model):
    """Constant initial values, such as zeroed branch gains, would hide a miswired channel."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            is_gain = tensor.max() > 0 or "weight" in name or "gamma" in name or "gain" in name
            tensor.uniform_(0.5, 1.0) if is_gain else tensor.normal_(0, 0.1)
    return model.eval()


def mlp(*widths):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


class Formula(nn.Module):
    """A module from a function and its parts: `Formula(lambda m, x: m.a(x), a=...)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


class Positional(nn.Module):
    """Gives a model with keyword inputs the flat signature that exporters want."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, list(names)
        self.eval()

    def forward(self, *args):
        inputs = dict(zip(self.names, args, strict=True))
        uncached = {"use_cache": False} if self.model.can_generate() else {}
        outputs = pytree.tree_leaves(self.model(**inputs, **uncached))
        return tuple(output for output in outputs if output is not None)
