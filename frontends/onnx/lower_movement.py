"""Lowerings of the ONNX ops that rearrange data, and the sizes in them that follow a cut."""

from __future__ import annotations

import numpy as np

from ...compiler.builder import Unsupported
from ...compiler.cut import Cut, follow_bounds, follow_sizes, kept_margins
from ...compiler.graph import Array, Attrs
from .reader import AS_RESHAPE, Lowering, Site

PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def _sizes(array: Array) -> Attrs:
    return {"sizes": array.tolist()}


def _reshape(site: Site) -> None:
    x, y, old = site.tensor(0), site.output, site.array(1).tolist()
    copies = not site.attrs.get("allowzero")
    site.emit_sized("reshape", [1], _sizes, copies_zeros=copies)

    def resize(cut: Cut) -> list[int]:
        before, after = cut.shape(x), cut.shape(y)
        # A zero copies the input's size, which may have stopped being the output's.
        spelled = [
            y.shape[d] if n == 0 and before[d : d + 1] != after[d : d + 1] else n
            for d, n in enumerate(old)
        ]
        return follow_sizes(spelled, y.axes())(cut)

    site.follow(1, old, resize)


def _squeeze(site: Site) -> None:
    x, dims = site.tensor(0), site.ints(1, "axes")
    if site.op == "Unsqueeze":
        site.emit("reshape", [x], unsqueeze=sorted(dim % site.output.rank for dim in dims or ()))
    elif dims is None:
        site.emit("reshape", [x], squeeze=list(range(x.rank)))
    else:
        site.emit("reshape", [x], squeeze=dims)


def _transpose(site: Site) -> None:
    order = site.attrs.get("perm", range(site.output.rank)[::-1])
    site.emit("transpose", site.tensors(), order=list(order))


def _follow_shape(site: Site, slot: int) -> None:
    old = site.array(slot).tolist()
    site.follow(slot, old, follow_sizes(old, site.output.axes()[site.output.rank - len(old) :]))


def _expand(site: Site) -> None:
    site.emit_sized("expand", [1], _sizes)
    _follow_shape(site, 1)


def _tile(site: Site) -> None:
    site.emit_sized("expand", [1], lambda repeats: {"repeats": repeats.tolist()})
    _follow_shape(site, 1)


def _fill(site: Site) -> None:
    _follow_shape(site, 0)
    site.foreign("expand", [])


def _split(site: Site) -> None:
    dim = site.attrs.get("axis", 0) % site.output.rank
    if site.has(1):
        site.emit_sized("split", [1], _sizes, dim=dim)
    else:
        sizes = site.attrs.get("split", ())
        site.emit("split", site.tensors(), dim=dim, sizes=sizes, parts=len(site.outputs))
    site.follow_axes("split" if site.opset < 13 else 1, [y.axis(dim) for y in site.outputs])


def _slice(site: Site) -> None:
    x = site.tensor(0)
    starts, ends = site.ints(1, "starts") or [], site.ints(2, "ends") or []
    dims = [dim % x.rank for dim in site.ints(3, "axes") or range(len(starts))]
    steps = site.ints(4) or [1] * len(dims)

    def ranges(starts: Array | list[int], ends: Array | list[int]) -> Attrs:
        bounds = zip(dims, starts, ends, steps, strict=True)
        return {"ranges": {dim: slice(int(a), int(b), step) for dim, a, b, step in bounds}}

    if site.has(1):
        site.emit_sized("slice", [1, 2], ranges)
    else:
        site.emit("slice", [x], **ranges(starts, ends))
    for slot, name, old in ((1, "starts", starts), (2, "ends", ends)):
        site.follow(site.place(slot, name), old, follow_bounds(old, [x.axis(dim) for dim in dims]))


def _pad(site: Site) -> None:
    y, old = site.output, site.ints(1, "pads") or []
    dims = [dim % y.rank for dim in site.ints(3) or range(y.rank)]
    mode = PAD_MODES[site.attrs.get("mode", "constant")]
    value = site.array(2).item() if site.has(2) else site.attrs.get("value", 0.0)

    def pads(flat: Array | list[int]) -> Attrs:
        given = {dim: (int(flat[i]), int(flat[len(dims) + i])) for i, dim in enumerate(dims)}
        return {"pads": [given.get(dim, (0, 0)) for dim in range(y.rank)]}

    def resize(cut: Cut) -> list[int]:
        margins = [kept_margins(cut, y.axis(dim), *pads(old)["pads"][dim]) for dim in dims]
        return [margin[side] for side in (0, 1) for margin in margins]

    if mode != "constant":
        site.foreign("pad", [0], mode=mode, **pads(old))
    elif site.has(1):
        site.emit_sized("pad", [1], pads, mode=mode, value=value)
    else:
        site.emit("pad", [site.tensor(0)], mode=mode, value=value, **pads(old))
    site.follow(site.place(1, "pads"), old, resize)


def _resize(site: Site) -> None:
    x, y = site.tensor(0), site.output
    if any(value.varies for value in site.tensors()[1:]):
        raise Unsupported
    changed = [dim for dim in range(y.rank) if x.shape[dim] != y.shape[dim]]
    # Sizes that happen to agree on the example may be resized on other inputs.
    site.foreign(
        "axiswise",
        [0],
        fn="Resize",
        dims=changed if 1 in changed else sorted({*changed, *range(2, y.rank)}),
    )
    if old := site.ints(3):
        site.follow(
            3, old, follow_sizes(old, [y.axis(d) for d in site.attrs.get("axes", range(y.rank))])
        )


def _shuffle(site: Site) -> None:
    outermost, to_space = site.attrs.get("mode") == "CRD", site.op == "DepthToSpace"
    if outermost and not to_space:
        raise Unsupported
    attrs = {
        "block": site.attrs["blocksize"],
        "channels_outermost": outermost,
        "to_space": to_space,
    }
    site.emit("shuffle", site.tensors(), dim=1, **attrs)


def _shape(site: Site) -> None:
    part = slice(site.attrs.get("start"), site.attrs.get("end"))
    site.emit("shape", site.tensors(), part=part)
    site.build.shape_reads.append((site.index, site.tensor(0), part))


def _gather_elements(site: Site) -> None:
    site.foreign(
        "axiswise", [0, 1], fn="gather", dims=[site.attrs.get("axis", 0) % site.output.rank]
    )


def _gather(site: Site) -> None:
    (x, indices), y = site.tensors(), site.output
    # torch exports a change of strides as a gather of every element, in order.
    takes_all = x.rank == 1 < y.rank and indices.static and indices.size == x.size
    if takes_all and (site.array(1).ravel() == np.arange(x.size)).all():
        site.emit("reshape", [x], sizes=y.shape)
        site.follow_axes(AS_RESHAPE, y.axes())
        return
    index = int(site.array(1)) if indices.static and not indices.rank else None
    site.emit("gather", [x, indices], dim=site.attrs.get("axis", 0) % x.rank, index=index)


def _gather_nd(site: Site) -> None:
    if site.attrs.get("batch_dims"):
        raise Unsupported
    site.foreign("gather", [0, 1], dim=0, count=site.tensor(1).shape[-1])


def _cumulative(site: Site) -> None:
    site.foreign("axiswise", [0], fn=site.op, dims=[int(site.array(1).item()) % site.output.rank])


def _triangle(site: Site) -> None:
    site.foreign("axiswise", [0], fn=site.op, dims=[site.output.rank - 2, site.output.rank - 1])


MOVEMENT: dict[str, Lowering] = {
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _shuffle),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    **dict.fromkeys(["Squeeze", "Unsqueeze"], _squeeze),
    "Concat": lambda s: s.emit("concat", s.tensors(), dim=s.attrs["axis"] % s.output.rank),
    "ConstantOfShape": _fill,
    "CumSum": _cumulative,
    "Expand": _expand,
    "Flatten": lambda s: s.emit("reshape", s.tensors(), flatten=s.attrs.get("axis", 1)),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
