"""Elementwise functions and reductions, under their ONNX names."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, *, low: int, high: int) -> Tensor:
    """The result stays a float, and gradients pass as if nothing were rounded."""
    exact = x / scale
    return (exact.detach().round() + zero).clamp(low, high) + (exact - exact.detach())


def _cast(x: Tensor, to: str) -> Tensor:
    return x.to(torch.float32 if to.endswith("float16") else getattr(torch, to))


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: reduce(function, operands)


_SAME_NAME = (
    "Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Mul Neg Reciprocal Relu Round Sigmoid "
    "Sign Sin Sinh Sqrt Sub Tan Tanh Where Add"
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "And": torch.logical_and,
    "Cast": _cast,
    "Clip": lambda x, min=None, max=None: x if min is None is max else x.clamp(min, max),
    "Div": _divide,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))
    ),
    "IsNaN": torch.isnan,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": _folded(torch.maximum),
    "Mean": lambda *operands: sum(operands) / len(operands),
    "Min": _folded(torch.minimum),
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, exponent: torch.pow(x, exponent).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Quantize": _quantize,
    "QuickGelu": lambda x, alpha=1.702: x * torch.sigmoid(alpha * x),
    "Selu": lambda x, alpha=1.67326324, gamma=1.05070099: gamma * F.elu(x, alpha),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sum": _folded(torch.add),
    "Xor": torch.logical_xor,
}

REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "L1": lambda x, dims, keep: x.abs().sum(dims, keep),
    "L2": lambda x, dims, keep: torch.linalg.vector_norm(x, 2, dims, keep),
    "LogSumExp": torch.logsumexp,
    "Max": torch.amax,
    "Mean": torch.mean,
    "Min": torch.amin,
    "SampleVariance": lambda x, dims, keep: x.var(dims, keepdim=keep),
    "Sum": torch.sum,
    "SumSquare": lambda x, dims, keep: x.square().sum(dims, keep),
    "Variance": lambda x, dims, keep: x.var(dims, correction=0, keepdim=keep),
}
