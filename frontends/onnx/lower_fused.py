"""Lowerings of fused ops, most of them ONNX Runtime's own, into the ops that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...compiler.builder import Unsupported, attention_scale
from ...compiler.graph import Array, Shape, Value
from .lower_layers import convolve, gemm, scaled, swapped
from .reader import Lowering, Site

# The parameters of the activations that a convolution or a Gemm can be fused with.
ACTIVATIONS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
}


def _plus(site: Site, x: Value, slot: int) -> Value:
    return site.build.map("Add", x, site.tensor(slot)) if site.has(slot) else x


def _computed(
    site: Site, function: Callable[..., Array], inputs: Sequence[Value], shape: Shape, dtype: str
) -> Value:
    """Bookkeeping on masks and positions, which no channel passes through."""
    result = site.build.step("opaque", inputs, shape, dtype)
    site.build.nodes[-1].run_numpy = lambda *arrays: [function(*arrays).astype(dtype)]
    return result


def _activate(site: Site, x: Value, parameters: Sequence[float]) -> None:
    if (fn := site.attrs.get("activation")) not in ACTIVATIONS:
        raise Unsupported
    site.finish(site.build.map(fn, x, **dict(zip(ACTIVATIONS[fn], parameters, strict=False))))


def _fused_conv(site: Site) -> None:
    y = _plus(site, convolve(site, site.tensors(range(3))), 3)
    _activate(site, y, site.attrs.get("activation_params", ()))


def _fused_gemm(site: Site) -> None:
    names = ("activation_alpha", "activation_beta")
    _activate(site, gemm(site), [site.attrs[name] for name in names if name in site.attrs])


def _fused_matmul(site: Site) -> None:
    if site.attrs.get("transBatchA") or site.attrs.get("transBatchB"):
        raise Unsupported
    sides = zip(site.tensors(), ("transA", "transB"), strict=True)
    left, right = (swapped(site, value) if site.attrs.get(flag) else value for value, flag in sides)
    product = site.build.matmul(left, right, site.output.shape)
    site.finish(scaled(site, product, site.attrs.get("alpha", 1)))


def _gelu(site: Site, approximate: str = "none") -> None:
    site.finish(site.build.map("Gelu", _plus(site, site.tensor(0), 1), approximate=approximate))


def _normalize_sum(
    site: Site, total: Value, slot: int, scale: Value, shift: Value | None, center: bool = True
) -> None:
    """The sum is also the output at `slot`, if that is asked for."""
    site.finish(total, slot)
    total, eps = site.results.get(slot, total), site.attrs.get("epsilon", 1e-12)
    site.finish(site.build.normalize(total, [-1], eps, scale, shift, center=center))


def _skip_norm(site: Site, center: bool) -> None:
    if any(
        site.proto.output[slot] in site.build.read_names for slot in site.results.keys() - {0, 3}
    ):
        raise Unsupported
    total = _plus(site, _plus(site, site.tensor(0), 4 if center else 3), 1)
    _normalize_sum(site, total, 3, site.tensor(2), site.optional(3) if center else None, center)


def _embed_norm(site: Site) -> None:
    build, tokens = site.build, site.tensor(0)

    def looked_up(table: int, indices: Value) -> Value:
        shape = (*indices.shape, site.output.shape[-1])
        return build.step("gather", [site.tensor(table), indices], shape, dim=0)

    positions = site.optional(8) or _computed(
        site, lambda ids: np.arange(ids.shape[1]), [tokens], tokens.shape[1:], "int64"
    )
    total = build.map("Add", looked_up(2, tokens), looked_up(3, positions))
    if site.has(1):
        total = build.map("Add", total, looked_up(4, site.tensor(1)))
    _normalize_sum(site, total, 2, site.tensor(5), site.tensor(6))
    if 1 in site.results:
        mask, masked = site.optional(7) or tokens, site.has(7)
        lengths = _computed(
            site, lambda m: (m == 1).sum(1) * masked, [mask], tokens.shape[:1], "int32"
        )
        site.finish(lengths, 1)


def _split_heads(site: Site, x: Value, heads: int) -> Value:
    batch, length, width = x.shape
    shape, sizes = (batch, length, heads, width // heads), [0, 0, heads, -1]
    split = site.build.step("reshape", [x], shape, sizes=sizes, copies_zeros=True)
    return _swap_middle(site, split)


def _swap_middle(site: Site, x: Value) -> Value:
    order = [0, 2, 1, 3]
    return site.build.step("transpose", [x], tuple(x.shape[dim] for dim in order), order=order)


def _attend(
    site: Site, operands: Sequence[Value], counts: Sequence[str], mask: Value | None, causal: object
) -> None:
    """Attention over (batch, tokens, width); `counts` names the attribute with each one's heads."""
    if len(site.outputs) > 1 or any(value.rank != 3 for value in operands):
        raise Unsupported  # it returns a cache, whose shape holds the heads
    split = [
        _split_heads(site, v, site.attrs[name]) for v, name in zip(operands, counts, strict=True)
    ]
    query, _, value = split
    attrs = attention_scale(query, site.attrs.get("scale") or None)
    shape = (*query.shape[:-1], value.shape[-1])
    inputs = [*split, *([mask] if mask else [])]
    mixed = _swap_middle(
        site, site.build.step("attention", inputs, shape, causal=bool(causal), **attrs)
    )
    site.finish(
        site.build.step("reshape", [mixed], site.output.shape, sizes=[0, 0, -1], copies_zeros=True)
    )
    for name, heads in dict(zip(counts, split, strict=True)).items():
        site.follow_axes(name, [heads.axis(1)])


def _score_offsets(site: Site, key: Value, mask_slot: int, bias_slot: int) -> Value | None:
    """What the fused attention ops add to the scores, from lengths or a 0/1 mask, and a bias."""
    if not site.has(mask_slot):
        return site.optional(bias_slot)
    mask, (batch, length, _) = site.tensor(mask_slot), key.shape
    if mask.rank > 3 or (mask.rank == 1 and mask.shape != (batch,)):
        raise Unsupported
    penalty = site.attrs.get("mask_filter_value", -10000.0)
    if mask.rank == 1:
        size = site.build.step("shape", [key], (1,), "int64", part=slice(1, 2))
        mask = _computed(
            site,
            lambda ends, n: np.arange(n[0]) < ends[:, None],
            [mask, size],
            (batch, length),
            "int32",
        )
    shape = (batch, 1, mask.shape[1] if mask.rank == 3 else 1, length)
    offsets = _computed(
        site,
        lambda m: np.where(m > 0, 0, penalty).reshape(len(m), 1, -1, m.shape[-1]),
        [mask],
        shape,
        "float32",
    )
    return _plus(site, offsets, bias_slot)


def _thirds(site: Site, packed: Value, widths: Sequence[int]) -> list[Value]:
    parts = [
        Value(f"{packed.name}#{i}", (*packed.shape[:-1], n), packed.dtype)
        for i, n in enumerate(widths)
    ]
    site.build.add("split", [packed], parts, {"dim": packed.rank - 1, "sizes": list(widths)})
    return parts


def _packed_attention(site: Site) -> None:
    if site.has(4) or site.attrs.get("do_rotary"):
        raise Unsupported
    packed = site.build.linear(site.tensor(0), site.tensor(1), site.optional(2))
    parts = _thirds(site, packed, site.attrs.get("qkv_hidden_sizes", [packed.shape[-1] // 3] * 3))
    mask = _score_offsets(site, parts[1], 3, 5)
    _attend(site, parts, ["num_heads"] * 3, mask, site.attrs.get("unidirectional"))
    if "qkv_hidden_sizes" in site.attrs:
        site.follow_axes("qkv_hidden_sizes", [part.axis(-1) for part in parts])
    else:  # without that attribute the three must stay equally wide
        site.build.has_one_head_width = True


def _multi_head_attention(site: Site) -> None:
    parts = site.tensors(range(3))
    if [part.rank for part in parts] != [3] * 3 or site.has(6):
        raise Unsupported
    if site.has(3):
        biases = _thirds(site, site.tensor(3), [part.shape[-1] for part in parts])
        parts = [site.build.map("Add", *pair) for pair in zip(parts, biases, strict=True)]
    mask = _score_offsets(site, parts[1], 4, 5)
    _attend(site, parts, ["num_heads"] * 3, mask, site.attrs.get("unidirectional"))


def _attention(site: Site) -> None:
    query, causal = site.tensor(0), bool(site.attrs.get("is_causal"))
    if len(site.outputs) > 1 or site.attrs.get("softcap") or site.tensors(range(4, 8)):
        raise Unsupported
    if query.rank == 3:
        counts = ["q_num_heads", "kv_num_heads", "kv_num_heads"]
        _attend(site, site.tensors(range(3)), counts, site.optional(3), causal)
        return
    site.emit(
        "attention",
        site.tensors(),
        causal=causal,
        **attention_scale(query, site.attrs.get("scale")),
    )
    for name, slot in (("q_num_heads", 0), ("kv_num_heads", 1)):
        if name in site.attrs:
            site.follow_axes(name, [site.tensor(slot).axis(1)])


def _rotary(site: Site) -> None:
    if site.output.rank != 4:
        raise Unsupported
    site.foreign("axiswise", [0], fn=site.op, dims=[0, 2, 3])
    if site.attrs.get("num_heads"):
        site.follow_axes("num_heads", [site.output.axis(1)])


_RUNTIME_OPS: dict[str, Lowering] = {
    "Attention": _packed_attention,
    "BiasGelu": _gelu,
    "EmbedLayerNormalization": _embed_norm,
    "FastGelu": partial(_gelu, approximate="tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": _gelu,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": lambda site: site.emit("map", site.tensors(), fn="QuickGelu", **site.attrs),
    "RotaryEmbedding": _rotary,
    "SkipLayerNormalization": partial(_skip_norm, center=True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, center=False),
}

FUSED: dict[str, Lowering] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    **{f"com.microsoft.{name}": lowering for name, lowering in _RUNTIME_OPS.items()},
}
