"""Where bfloat16 may stand in for float32, in work that only estimates or trains."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..analysis import Analysis
from ..counts import count_macs
from ..cut import Cut
from ..graph import Graph, Node

# A smaller model spends its time outside the kernels.
ROUGH_MACS = 5e7
_PRODUCTS = {"attention", "conv", "linear", "matmul"}
_MOVING = {"concat", "expand", "pad", "reshape", "shuffle", "slice", "split", "transpose"}
# These keep a rounding error in proportion. Layer norms, differences and quantisers do not.
_GENTLE = (
    *("Add", "Mul", "Div", "Identity", "Mean", "AveragePool", "MaxPool", "Softmax"),
    *("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
)


def gains_by_rounding(analysis: Analysis) -> bool:
    """Where the processor multiplies bfloat16 natively, that more than halves the time."""
    is_native = torch.get_default_device().type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return is_native and count_macs(Cut(analysis)) >= ROUGH_MACS


def after_last_products(graph: Graph) -> set[Node]:
    """The outputs' own layers and what follows them, where a large offset may hide fine detail."""
    nodes, ends = set[Node](), set(graph.outputs)
    for node in reversed(graph.nodes):
        if ends.intersection(node.outputs):
            nodes.add(node)
            ends.update(() if node.op in _PRODUCTS or node.op == "normalize" else node.inputs)
    return nodes


def runs_rounded(node: Node, operands: Sequence[Tensor]) -> bool:
    """A product starts a stretch of bfloat16, which lasts to a residual sum or a delicate op."""
    if node.run_torch or node.run_numpy or any(v.dtype != "float32" for v in node.outputs):
        return False
    pairs = zip(node.inputs, operands, strict=False)
    rounded = [tensor.dtype == torch.bfloat16 for value, tensor in pairs if not value.static]
    if node.op in _PRODUCTS:
        return any(rounded) or any(value.static for value in node.inputs)
    is_gentle = node.op in _MOVING or node.op == "batch_norm" or node.computes(*_GENTLE)
    return is_gentle and not node.is_sum and all(rounded)
