"""Lowerings of the aten ops that compute: layers, norms, reductions and elementwise functions."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from ...compiler.builder import Unsupported, attention_scale
from ...compiler.cut import follow_sizes
from ...compiler.graph import Axis, Value
from .reader import Lowering, Site

# Elementwise ops that passes or targets know by name, or that torch does not tag as pointwise.
FUNCTION_NAMES = {
    **{
        name.lower(): name
        for name in "Add Div Erf Exp Gelu Mul Neg Pow Relu Sigmoid Sqrt Sub Tanh".split()
    },
    **dict.fromkeys(["clamp", "clamp_max", "clamp_min", "clip", "hardtanh", "relu6"], "Clip"),
    "hardsigmoid": "HardSigmoid",
    "hardswish": "HardSwish",
    "leaky_relu": "LeakyRelu",
    "silu": "Silu",
}
UNTAGGED = """__and__ __or__ __xor__ celu copy elu empty_like fill floor_divide full_like
log_sigmoid masked_fill mish ones_like rsub selu softplus softshrink square threshold where
zeros_like expand_as"""
COPIES = "alias clone contiguous detach lift_fresh_copy"
CASTS = "_to_copy to type_as"
DROPOUTS = "alpha_dropout dropout feature_alpha_dropout feature_dropout"
REDUCTIONS = {"amax": "Max", "amin": "Min", "logsumexp": "LogSumExp", "mean": "Mean", "sum": "Sum"}


def elementwise(site: Site) -> None:
    fn = FUNCTION_NAMES.get(site.op, site.op) if site.arg("alpha", 1) == 1 else site.op
    if not site.output.rank and site.output.dtype == "scalar":
        raise Unsupported
    if site.op == "masked_fill" and site.output.is_float and not isinstance(site.raw(2), fx.Node):
        site.emit(
            "map", [site.tensor(1), site.build.literal(site.arg(2)), site.tensor(0)], fn="Where"
        )
        return
    site.native("map", [site.node.args, dict(site.node.kwargs)], fn=fn)


def _dropout(site: Site) -> None:
    if site.arg("train") and site.arg("p"):
        site.native("map", [site.raw(0)], fn="Dropout", random=True)
    else:
        site.emit("map", [site.tensor(0)], fn="Identity")


def _prelu(site: Site) -> None:
    x = site.tensor(0)
    site.emit("map", [x, site.build.along(site.tensor(1), 1, x.rank)], fn="PRelu")


def _linear(site: Site) -> None:
    if site.tensor(1).rank != 2:
        raise Unsupported
    site.finish(
        site.build.linear(site.tensor(0), site.tensor(1), site.optional(2), transposed=True)
    )


def _add_product(site: Site) -> None:
    build, (bias, left, right) = site.build, site.tensors(0, 1, 2)
    if site.arg("beta") == 0:
        raise Unsupported
    if site.arg("alpha") != 1:
        left = build.map("Mul", left, build.literal(site.arg("alpha")))
    if site.arg("beta") != 1:
        bias = build.map("Mul", bias, build.literal(site.arg("beta")))
    site.finish(build.map("Add", build.matmul(left, right, site.output.shape), bias))


def _each_axis(given: Any, rank: int) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, list | tuple) else (given,)
    return sizes * (rank // len(sizes))


def _conv(site: Site) -> None:
    x, weight = site.tensor(0), site.tensor(1)
    rank, padding, groups = weight.rank - 2, site.arg("padding"), site.arg("groups")
    if x.rank != weight.rank:
        raise Unsupported
    transposed = bool(site.arg("transposed", "transpose" in site.op))
    pads = _each_axis(0 if isinstance(padding, str) else padding, rank)
    site.emit(
        "conv",
        site.tensors(0, 1, 2),
        strides=_each_axis(site.arg("stride"), rank),
        dilations=_each_axis(site.arg("dilation"), rank),
        pads="SAME_UPPER" if padding == "same" else tuple((pad, pad) for pad in pads),
        groups=groups,
        transposed=transposed,
        **({"output_padding": _each_axis(site.arg("output_padding"), rank)} if transposed else {}),
    )
    split = site.output if transposed else x
    site.follow("groups", [groups], lambda cut: [cut.shape(split)[1] // cut.shape(weight)[1]])


def _batch_norm(site: Site) -> None:
    build, x, eps = site.build, site.tensor(0), site.arg("eps")
    scale, shift = site.optional("weight"), site.optional("bias")
    if site.arg("use_input_stats"):
        site.finish(build.group_norm(x, x.shape[1], eps, scale, shift))
    elif site.arg("training"):
        scale, shift = (v and build.along(v, 1, x.rank) for v in (scale, shift))
        site.finish(build.normalize(x, [0, *range(2, x.rank)], eps, scale, shift))
    else:
        scale = scale or build.literal(np.ones(x.shape[1]))
        shift = shift or build.literal(np.zeros(x.shape[1]))
        operands = [x, scale, shift, site.tensor("running_mean"), site.tensor("running_var")]
        site.finish(build.step("batch_norm", operands, x.shape, eps=eps))


def _layer_norm(site: Site, center: bool = True) -> None:
    x, sizes, eps = site.tensor(0), site.arg(1), site.arg("eps")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    dims, affine = range(-len(sizes), 0), (site.optional("weight"), site.optional("bias"))
    site.finish(site.build.normalize(x, dims, eps, *affine, center=center))
    site.follow(1, sizes, follow_sizes(sizes, [x.axis(dim) for dim in dims]))


def _group_norm(site: Site) -> None:
    x, groups = site.tensor(0), site.arg(1)
    site.finish(
        site.build.group_norm(x, groups, site.arg("eps"), site.optional(2), site.optional(3))
    )
    if groups > 1:
        site.follow(1, [groups], lambda cut: [groups * cut.shape(x)[1] // x.shape[1]])


def _weight_norm(site: Site) -> None:
    build, (direction, length), dim = site.build, site.tensors(0, 1), site.arg(2)
    dims = [d for d in range(direction.rank) if dim == -1 or d != dim % direction.rank]
    gain = build.map("Div", length, build.reduce("L2", direction, dims))
    site.finish(build.map("Mul", direction, gain))


def _reduced(site: Site, fn: str) -> Value:
    x, dims = site.tensor(0), site.arg("dim")
    if not x.is_float or not x.rank:
        raise Unsupported
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return site.build.reduce(fn, x, dims, site.output.rank == x.rank)


def _extreme(site: Site, fn: str) -> None:
    if site.raw("other") is None:
        site.finish(_reduced(site, fn))
    else:
        elementwise(site)


def _vector_norm(site: Site) -> None:
    order = site.arg("ord", site.arg("p"))
    if order not in (1, 2) or (site.op == "linalg_norm" and len(site.arg("dim") or "ij") > 1):
        raise Unsupported
    site.finish(_reduced(site, f"L{int(order)}"))


def _spread(site: Site) -> None:
    correction = site.arg("correction", site.arg("unbiased"))
    if correction not in (None, 0, 1):
        raise Unsupported
    spread = _reduced(site, "Variance" if correction == 0 else "SampleVariance")
    spread = site.build.map("Sqrt", spread) if "std" in site.op else spread
    site.finish(spread, *([_reduced(site, "Mean")] if "mean" in site.op else []))


def _pool(site: Site, rank: int) -> None:
    x, fn = site.tensor(0), "MaxPool" if "max" in site.op else "AveragePool"
    dims = list(range(x.rank - rank, x.rank))
    if any(user.users and user.args[1] for user in site.node.users if len(site.outputs) > 1):
        raise Unsupported  # its indices are read
    if "adaptive" not in site.op:
        kernel = _each_axis(site.arg("kernel_size"), rank)
        strides = _each_axis(site.arg("stride") or kernel, rank)
        pads = tuple((pad, pad) for pad in _each_axis(site.arg("padding"), rank))
        site.native(
            "axiswise", [site.raw(0)], fn=fn, dims=dims, kernel=kernel, strides=strides, pads=pads
        )
    elif set(site.output.shape[-rank:]) == {1}:
        site.finish(site.build.reduce("Max" if "max" in site.op else "Mean", x, dims))
    else:
        site.native("axiswise", [site.raw(0)], fn=fn, dims=dims)


def _softmax(site: Site, fn: str) -> None:
    site.emit("axiswise", [site.tensor(0)], fn=fn, dims=[site.arg(1) % site.output.rank])


def _attention(site: Site) -> None:
    if site.arg("dropout_p"):
        raise Unsupported
    attrs = attention_scale(site.tensor(0), site.arg("scale"))
    site.emit("attention", site.tensors(0, 1, 2, 3), causal=site.arg("is_causal"), **attrs)


def _recurrent(site: Site) -> None:
    if site.raw("batch_sizes") is not None or (site.arg("train") and site.arg("dropout")):
        raise Unsupported
    weights, each = site.tensors(2), 4 if site.arg("has_biases") else 2
    directions = 2 if site.arg("bidirectional") else 1
    if len(weights) != each * directions * site.arg("num_layers"):  # it has projections
        raise Unsupported
    columns = [weight.axis(1) for weight in weights[::each]]
    reads_hidden: list[Axis] = columns[directions:] + [w.axis(1) for w in weights[1::each]]
    stacked = [weight.axis(0) for weight in weights] + reads_hidden
    stacked += [value.axis(-1) for value in site.tensors(1) + site.outputs]
    site.native(
        "recurrent",
        [site.raw(0), site.raw(1), site.raw(2)],
        hidden=weights[1].shape[1],
        stacked=stacked,
        reads_input=columns[:directions],
        reads_hidden=reads_hidden,
    )


def _matmul(site: Site) -> None:
    site.finish(site.build.matmul(site.tensor(0), site.tensor(1), site.output.shape))


LAYERS: dict[str, Lowering] = {
    **dict.fromkeys([*FUNCTION_NAMES, *UNTAGGED.split()], elementwise),
    **dict.fromkeys(COPIES.split(), lambda s: s.emit("map", [s.tensor(0)], fn="Identity")),
    **dict.fromkeys(
        CASTS.split(), lambda s: s.emit("map", [s.tensor(0)], fn="Cast", to=s.output.dtype)
    ),
    **dict.fromkeys(DROPOUTS.split(), _dropout),
    **dict.fromkeys(REDUCTIONS, lambda s: s.finish(_reduced(s, REDUCTIONS[s.op]))),
    **{f"{kind}{rank}d": _conv for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    **{
        f"{kind}_pool{rank}d{suffix}": partial(_pool, rank=rank)
        for kind, suffix in [
            ("avg", ""),
            ("max", ""),
            ("max", "_with_indices"),
            ("adaptive_avg", ""),
            ("adaptive_max", ""),
        ]
        for rank in (1, 2, 3)
    },
    **dict.fromkeys(["addmm", "baddbmm"], _add_product),
    **dict.fromkeys(
        ["batch_norm", "instance_norm", "_native_batch_norm_legit_no_training"], _batch_norm
    ),
    **dict.fromkeys(["bmm", "matmul", "mm"], _matmul),
    **dict.fromkeys(["gru", "lstm", "rnn_relu", "rnn_tanh"], _recurrent),
    **dict.fromkeys(["linalg_norm", "linalg_vector_norm", "norm"], _vector_norm),
    **dict.fromkeys(["log_softmax", "_log_softmax"], partial(_softmax, fn="LogSoftmax")),
    **dict.fromkeys(["softmax", "_softmax", "_safe_softmax"], partial(_softmax, fn="Softmax")),
    **dict.fromkeys(["std", "std_mean", "var", "var_mean"], _spread),
    "_weight_norm": _weight_norm,
    "convolution": _conv,
    "einsum": lambda s: s.emit("einsum", s.tensors(1), equation=s.arg(0)),
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "max": partial(_extreme, fn="Max"),
    "min": partial(_extreme, fn="Min"),
    "prelu": _prelu,
    "rms_norm": partial(_layer_norm, center=False),
    "scaled_dot_product_attention": _attention,
}
