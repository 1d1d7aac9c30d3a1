"""Lowerings of quantised ops into float arithmetic on whole numbers."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...compiler.builder import Unsupported
from ...compiler.graph import Value
from .lower_layers import convolve
from .reader import Lowering, Site

WHOLE_TYPES = {"int8", "uint8", "int16", "uint16", "int32"}


def _quantized(site: Site, x: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    if dtype not in WHOLE_TYPES or scale.rank > 1:
        raise Unsupported
    build, limits, dim = site.build, np.iinfo(dtype), site.attrs.get("axis", 1)
    scale, zero = (build.along(v, dim, x.rank) for v in (scale, zero or build.literal(0)))
    return build.map("Quantize", x, scale, zero, dtype=dtype, low=limits.min, high=limits.max)


def _centred(site: Site, x: Value, zero: Value | None, dim: int) -> Value:
    """Typed as integers, so that parity does not take what reads it for a rounding."""
    if x.dtype not in WHOLE_TYPES:
        raise Unsupported
    whole = site.build.map("Cast", x, dtype="int32", to="float32")
    return (
        whole if zero is None else site.build.map("Sub", whole, site.build.along(zero, dim, x.rank))
    )


def _dequantized(site: Site, first: int, dim: int) -> Value:
    """Of the operand at `first`, which its scale and zero point follow."""
    x, scale = site.tensor(first), site.tensor(first + 1)
    if scale.rank > 1 or site.attrs.get("block_size"):
        raise Unsupported
    centred = _centred(site, x, site.optional(first + 2), dim)
    return site.build.map("Mul", site.build.along(scale, dim, x.rank), centred)


def _quantize(site: Site) -> None:
    if site.attrs.get("block_size"):
        raise Unsupported
    site.finish(
        _quantized(site, site.tensor(0), site.tensor(1), site.optional(2), site.output.dtype)
    )


def _quantize_dynamically(site: Site) -> None:
    build, x = site.build, site.tensor(0)
    high = build.map("Clip", build.reduce("Max", x, range(x.rank), False), min=0.0)
    low = build.map("Clip", build.reduce("Min", x, range(x.rank), False), max=0.0)
    step = build.map("Div", build.map("Sub", high, low), build.literal(255))
    site.finish(build.map("Clip", step, min=1e-30), 1)
    site.finish(_quantized(site, build.map("Neg", low), site.results[1], None, "uint8"), 2)
    site.finish(_quantized(site, x, site.results[1], site.results[2], "uint8"))


def _matmul_integer(site: Site) -> None:
    left = _centred(site, site.tensor(0), site.optional(2), -2)
    right = _centred(site, site.tensor(1), site.optional(3), -1)
    site.finish(site.build.matmul(left, right, site.output.shape))


def _conv_integer(site: Site) -> None:
    x = _centred(site, site.tensor(0), site.optional(2), 1)
    site.finish(convolve(site, [x, _centred(site, site.tensor(1), site.optional(3), 0)]))


def _requantize(site: Site, result: Value, scale: int = 6) -> None:
    site.finish(
        _quantized(site, result, site.tensor(scale), site.optional(scale + 1), site.output.dtype)
    )


def _bias(site: Site, slot: int) -> list[Value]:
    scale = site.build.map("Mul", site.tensor(1), site.tensor(4))
    return [site.build.map("Mul", scale, bias) for bias in site.tensors([slot])]


def _linear_gemm(site: Site) -> None:
    transposed = bool(site.attrs.get("transB"))
    if site.attrs.get("transA") or site.attrs.get("alpha", 1) != 1 or not site.has(7):
        raise Unsupported
    operands = [
        _dequantized(site, 0, 0),
        _dequantized(site, 3, int(not transposed)),
        *_bias(site, 6),
    ]
    _requantize(site, site.build.linear(*operands, transposed=transposed), 7)


def _linear_concat(site: Site) -> None:
    pieces = [_dequantized(site, first, 1) for first in range(2, len(site.proto.input), 3)]
    dim = site.attrs["axis"] % site.output.rank
    _requantize(site, site.build.step("concat", pieces, site.output.shape, dim=dim), 0)


def _linear_pool(site: Site) -> None:
    if site.attrs.get("channels_last"):
        raise Unsupported
    _requantize(
        site, site.build.reduce("Mean", _dequantized(site, 0, 1), range(2, site.output.rank)), 3
    )


def _linear_conv(site: Site) -> None:
    operands = [_dequantized(site, 0, 1), _dequantized(site, 3, 0)]
    _requantize(site, convolve(site, operands + _bias(site, 8)))


def _linear_matmul(site: Site) -> None:
    left, right = _dequantized(site, 0, -2), _dequantized(site, 3, -1)
    _requantize(site, site.build.matmul(left, right, site.output.shape))


def _linear_map(site: Site, fn: str) -> None:
    _requantize(site, site.build.map(fn, _dequantized(site, 0, 1), _dequantized(site, 3, 1)))


def _dequantize(site: Site) -> None:
    site.finish(_dequantized(site, 0, site.attrs.get("axis", 1)))


QUANTIZED: dict[str, Lowering] = {
    **dict.fromkeys(["DequantizeLinear", "com.microsoft.DequantizeLinear"], _dequantize),
    **dict.fromkeys(["QuantizeLinear", "com.microsoft.QuantizeLinear"], _quantize),
    "ConvInteger": _conv_integer,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
    "com.microsoft.QLinearAdd": partial(_linear_map, fn="Add"),
    "com.microsoft.QGemm": _linear_gemm,
    "com.microsoft.QLinearConcat": _linear_concat,
    "com.microsoft.QLinearGlobalAveragePool": _linear_pool,
    "com.microsoft.QLinearMul": partial(_linear_map, fn="Mul"),
}
