"""Lowerings of the ONNX ops that compute: layers, norms, reductions and elementwise functions."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ...compiler.builder import Unsupported
from ...compiler.graph import Value
from .reader import Lowering, Site

ELEMENTWISE = """Abs Acos Add And Asin Atan Ceil Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean
Min Mish Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign
Sqrt Sub Sum Tan Tanh Where Xor"""
RARE_ELEMENTWISE = "Acosh Asinh Atanh BitwiseAnd BitwiseOr Celu Mod Shrink Swish ThresholdedRelu"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Sum SumSquare"


def _elementwise(site: Site) -> None:
    if site.opset < 7 or site.output.dtype == "sequence":  # those broadcast by other rules
        raise Unsupported
    site.emit("map", site.tensors(), fn=site.op, **site.attrs)


def _clip(site: Site) -> None:
    result = site.tensor(0)
    bounds = {name: site.attrs[name] for name in ("min", "max") if name in site.attrs}
    for slot, name, fn in ((1, "min", "Max"), (2, "max", "Min")):
        if site.has(slot) and site.tensor(slot).static:
            bounds[name] = site.array(slot).item()
        elif site.has(slot):
            result = site.build.map(fn, result, site.tensor(slot))
    site.emit("map", [result], fn="Clip", **bounds)


def _cast(site: Site) -> None:
    site.emit("map", [site.tensor(0)], fn="Cast", to=site.output.dtype)


def _dropout(site: Site) -> None:
    if site.has(2) and site.array(2).any():
        raise Unsupported
    site.finish(site.tensor(0))
    if 1 in site.results:
        site.finish(site.build.map("Equal", site.output, site.output), 1)


def window(site: Site, kernel: tuple[int, ...]) -> dict[str, Any]:
    """The strides, dilations and pads of a convolution or a pool."""
    rank, mode = len(kernel), site.attrs.get("auto_pad", "NOTSET")
    strides = tuple(site.attrs.get("strides", [1] * rank))
    dilations = tuple(site.attrs.get("dilations", [1] * rank))
    flat = site.attrs.get("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
    pads = tuple(zip(flat[:rank], flat[rank:], strict=True))
    if mode.startswith("SAME") and site.op == "ConvTranspose":
        raise Unsupported
    return {"strides": strides, "dilations": dilations, "pads": mode if "SAME" in mode else pads}


def convolve(site: Site, operands: list[Value]) -> Value:
    x, weight = operands[:2]
    groups, transposed = site.attrs.get("group", 1), site.op == "ConvTranspose"
    if "output_shape" in site.attrs:
        raise Unsupported
    attrs = window(site, weight.shape[2:])
    if transposed:
        attrs["output_padding"] = tuple(site.attrs.get("output_padding", [0]))
    y = site.build.step(
        "conv", operands, site.output.shape, groups=groups, transposed=transposed, **attrs
    )
    split = site.output if transposed else x
    site.follow("group", [groups], lambda cut: [cut.shape(split)[1] // cut.shape(weight)[1]])
    return y


def scaled(site: Site, value: Value, factor: float) -> Value:
    return value if factor == 1 else site.build.map("Mul", value, site.build.literal(factor))


def swapped(site: Site, value: Value) -> Value:
    order = [*range(value.rank - 2), value.rank - 1, value.rank - 2]
    return site.build.step("transpose", [value], tuple(value.shape[d] for d in order), order=order)


def gemm(site: Site) -> Value:
    x, weight, bias = site.tensor(0), site.tensor(1), site.optional(2)
    x = scaled(
        site, swapped(site, x) if site.attrs.get("transA") else x, site.attrs.get("alpha", 1)
    )
    bias = bias and scaled(site, bias, site.attrs.get("beta", 1))
    return site.build.linear(x, weight, bias, transposed=bool(site.attrs.get("transB")))


def _batch_norm(site: Site) -> None:
    build, (x, *vectors), eps = site.build, site.tensors(), site.attrs.get("epsilon", 1e-5)
    in_training = site.attrs.get("training_mode") or len(site.outputs) > 1
    site.drop_unread_outputs()
    if vectors[0].rank != 1:
        raise Unsupported
    if not in_training:
        site.emit("batch_norm", [x, *vectors], eps=eps)
        return
    # This is how weight standardisation is exported. The idle running statistics must shrink too.
    scale, shift, mean, variance = (build.along(vector, 1, x.rank) for vector in vectors)
    idle = build.map("Mul", build.map("Add", mean, variance), build.literal(0))
    site.finish(
        build.normalize(x, [0, *range(2, x.rank)], eps, scale, build.map("Add", shift, idle))
    )


def _layer_norm(site: Site, center: bool = True) -> None:
    site.drop_unread_outputs()
    x, eps = site.tensor(0), site.attrs.get("epsilon", 1e-5)
    dims = range(site.attrs.get("axis", -1) % x.rank, x.rank)
    site.finish(site.build.normalize(x, dims, eps, site.tensor(1), site.optional(2), center=center))


def _group_norm(site: Site) -> None:
    x, scale, shift = site.tensors()
    if scale.size != x.shape[1]:  # before opset 21, one scale for each group
        raise Unsupported
    groups = site.attrs.get("num_groups", x.shape[1])
    site.finish(site.build.group_norm(x, groups, site.attrs.get("epsilon", 1e-5), scale, shift))
    if "num_groups" in site.attrs and groups > 1:
        site.follow("num_groups", [groups], lambda cut: [groups * cut.shape(x)[1] // x.shape[1]])


def _lp_norm(site: Site) -> None:
    x, build = site.tensor(0), site.build
    norm = build.reduce(f"L{site.attrs.get('p', 2)}", x, [site.attrs.get("axis", -1)])
    site.finish(build.map("Div", x, build.map("Clip", norm, min=np.finfo(np.float32).tiny)))


def _reduce(site: Site) -> None:
    x, dims = site.tensor(0), site.ints(1, "axes")
    if (not dims and site.attrs.get("noop_with_empty_axes")) or not x.is_float or not x.rank:
        raise Unsupported
    keep = bool(site.attrs.get("keepdims", 1))
    site.finish(site.build.reduce(site.op.removeprefix("Reduce"), x, dims or range(x.rank), keep))


def _global_pool(site: Site, fn: str) -> None:
    site.finish(site.build.reduce(fn, site.tensor(0), range(2, site.output.rank)))


def _pool(site: Site) -> None:
    kernel, dims = tuple(site.attrs["kernel_shape"]), list(range(2, site.output.rank))
    attrs = window(site, kernel)
    dilated = attrs.pop("dilations") != (1,) * len(kernel)
    site.drop_unread_outputs()  # its indices count channels too
    if dilated or site.op == "LpPool" or not site.output.is_float:
        site.foreign("axiswise", [0], fn="Pool", dims=dims)
        return
    ceil, count_pads = (bool(site.attrs.get(name)) for name in ("ceil_mode", "count_include_pad"))
    attrs |= {"kernel": kernel, "ceil": ceil, "count_pads": count_pads}
    site.emit("axiswise", [site.tensor(0)], fn=site.op, dims=dims, **attrs)


def _softmax(site: Site) -> None:
    rank, flattens = site.output.rank, site.opset < 13
    dim = site.attrs.get("axis", 1 if flattens else -1) % rank
    site.emit(
        "axiswise", site.tensors(), fn=site.op, dims=list(range(dim, rank if flattens else dim + 1))
    )


def _recurrent(site: Site) -> None:
    _x, w, r = site.tensors(range(3))
    hidden = r.shape[2]
    # The bias, the initial states and the peepholes; operand 4 holds sequence lengths.
    stacked = [w.axis(1), r.axis(1), r.axis(2)]
    stacked += [value.axis(-1) for value in site.tensors([3, 5, 6, 7]) + site.outputs]
    site.foreign(
        "recurrent",
        range(8),
        hidden=hidden,
        stacked=stacked,
        reads_input=[w.axis(2)],
        reads_hidden=[r.axis(2)],
    )
    site.follow_axes("hidden_size", [r.axis(2)])


LAYERS: dict[str, Lowering] = {
    **dict.fromkeys(ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(RARE_ELEMENTWISE.split(), lambda s: s.foreign("map", range(2), fn=s.op)),
    **{f"Reduce{name}": _reduce for name in REDUCTIONS.split()},
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _pool),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
    **dict.fromkeys(["Conv", "ConvTranspose"], lambda s: s.finish(convolve(s, s.tensors()))),
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], _group_norm),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    **dict.fromkeys(
        ["RMSNormalization", "SimplifiedLayerNormalization"], partial(_layer_norm, center=False)
    ),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Dropout": _dropout,
    "Einsum": lambda s: s.emit("einsum", s.tensors(), equation=s.attrs["equation"]),
    "Gemm": lambda s: s.finish(gemm(s)),
    "GlobalAveragePool": partial(_global_pool, fn="Mean"),
    "GlobalMaxPool": partial(_global_pool, fn="Max"),
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "MatMul": lambda s: s.finish(s.build.matmul(s.tensor(0), s.tensor(1), s.output.shape)),
}
