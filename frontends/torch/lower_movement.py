"""Lowerings of the aten ops that rearrange data, and the sizes in them that follow a cut."""

from __future__ import annotations

from ...compiler.builder import Unsupported
from ...compiler.cut import Cut, follow_bounds, follow_sizes, kept_margins
from .reader import Lowering, Site

_INTERPOLATIONS = """bicubic2d bilinear2d linear1d nearest1d nearest2d nearest3d nearest_exact2d
trilinear3d"""
RESIZES = [
    f"{prefix}upsample_{kind}{suffix}"
    for kind in _INTERPOLATIONS.split()
    for prefix, suffix in (("", ""), ("_", ""), ("_", "_aa"))
]


def _dim(site: Site, rank: int) -> int:
    return int(site.arg("dim")) % max(rank, 1)


def _follow_shape(site: Site, place: int | str, start: int = 0) -> None:
    old = site.arg(place)
    site.follow(place, old, follow_sizes(old, site.output.axes()[start : start + len(old)]))


def _reshape(site: Site) -> None:
    if site.raw("dtype") is not None:  # a view of the bits
        raise Unsupported
    site.native("reshape", [site.raw(0), site.raw("other")])
    if site.op == "unflatten":
        _follow_shape(site, 2, _dim(site, site.tensor(0).rank))
    elif site.op in ("view", "reshape", "_unsafe_view"):
        _follow_shape(site, 1)


def _transpose(site: Site) -> None:
    rank = site.output.rank
    order = list(range(rank))
    if site.op == "permute":
        order = [dim % rank for dim in site.arg(1)]
    elif site.op in ("t", "numpy_T"):
        order.reverse()
    elif site.op in ("movedim", "moveaxis"):
        if not isinstance(site.arg(1), int):
            raise Unsupported
        order.insert(site.arg(2) % rank, order.pop(site.arg(1)))
    elif rank:
        first, second = (-2, -1) if site.op == "mT" else (site.arg(1), site.arg(2))
        order[first], order[second] = order[second], order[first]
    site.emit("transpose", [site.tensor(0)], order=order)


def _expand(site: Site) -> None:
    site.native("expand", [site.raw(0)])
    _follow_shape(site, 1, site.output.rank - len(site.arg(1)))


def _fill(site: Site) -> None:
    site.native("expand", [])
    _follow_shape(site, "size")


def _repeat_interleave(site: Site) -> None:
    if (
        not isinstance(site.raw("repeats"), int)
        or site.arg("dim") is None
        or site.arg("output_size")
    ):
        raise Unsupported
    site.native("shuffle", [site.raw(0)], dim=_dim(site, site.output.rank), channels_outermost=True)


def _concat(site: Site) -> None:
    site.native("concat", [site.raw(0)], dim=_dim(site, site.output.rank))


def _split(site: Site) -> None:
    dim = _dim(site, site.tensor(0).rank)
    site.native("split", [site.raw(0)], dim=dim)
    if site.op != "unbind":
        old = [output.shape[dim] for output in site.outputs]
        site.follow("pieces", old, follow_sizes(old, [output.axis(dim) for output in site.outputs]))


def _glu(site: Site) -> None:
    site.native(
        "shuffle", [site.raw(0)], dim=_dim(site, site.output.rank), channels_outermost=False
    )


def _slice(site: Site) -> None:
    x = site.tensor(0)
    axis, start = x.axis(site.arg(1)), site.arg(2)
    if site.op == "narrow":
        if not isinstance(start, int):
            raise Unsupported
        bounds = slice(start % axis.size, start % axis.size + site.arg(3))
        site.follow(3, [site.arg(3)], follow_sizes([site.arg(3)], [site.output.axis(axis.dim)]))
    else:
        bounds = slice(start, site.arg(3), site.arg(4))
    site.native("slice", [site.raw(0)], ranges={axis.dim: bounds})
    for place in (2,) if site.op == "narrow" else (2, 3):
        if (bound := site.arg(place)) is not None:
            site.follow(place, [bound], follow_bounds([bound], [axis]))


def _pad(site: Site) -> None:
    y, old = site.output, site.arg(1)
    pairs = list(zip(old[::2], old[1::2], strict=True))
    pads = [(0, 0)] * (y.rank - len(pairs)) + pairs[::-1]

    def resize(cut: Cut) -> list[int]:
        return [n for i, pair in enumerate(pairs) for n in kept_margins(cut, y.axis(-1 - i), *pair)]

    site.native("pad", [site.raw(0)], pads=pads, mode=site.arg("mode", "constant"))
    site.follow(1, old, resize)


def _index(site: Site) -> None:
    given = [dim for dim, index in enumerate(site.raw(1)) if index is not None]
    if given[-1] - given[0] >= len(given) or any(v.dtype == "bool" for v in site.tensors(1)):
        raise Unsupported
    site.native("gather", [site.raw(0), site.raw(1)], dim=given[0], count=len(given))


def _select(site: Site) -> None:
    index = site.raw(2) if isinstance(site.raw(2), int) else None
    site.native(
        "gather", [site.raw(0), site.raw(2)], dim=_dim(site, site.tensor(0).rank), index=index
    )


def _along(site: Site) -> None:
    rank, dims = site.output.rank, site.arg("dims", site.arg("dim"))
    if site.op in RESIZES:
        dims = range(2, rank)
    elif site.op in ("tril", "triu"):
        dims = (-2, -1)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    site.native("axiswise", [site.raw(0)], fn=site.op, dims=[dim % rank for dim in dims])


def _shuffle(site: Site) -> None:
    site.native("shuffle", [site.raw(0)], dim=site.output.rank - 3, channels_outermost=True)


LAYOUTS = "_unsafe_view flatten reshape reshape_as squeeze unflatten unsqueeze view view_as"
MOVEMENT: dict[str, Lowering] = {
    **dict.fromkeys(LAYOUTS.split(), _reshape),
    **dict.fromkeys(
        "mT moveaxis movedim numpy_T permute swapaxes swapdims t transpose".split(), _transpose
    ),
    **dict.fromkeys(["broadcast_to", "expand", "repeat", "tile"], _expand),
    **dict.fromkeys("empty full new_empty new_full new_ones new_zeros ones zeros".split(), _fill),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], _concat),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "unbind"], _split),
    **dict.fromkeys(["narrow", "slice"], _slice),
    **dict.fromkeys(["constant_pad_nd", "pad"], _pad),
    **dict.fromkeys(["index_select", "select"], _select),
    **dict.fromkeys(["cumsum", "flip", "roll", "tril", "triu", *RESIZES], _along),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle"], _shuffle),
    "embedding": lambda s: s.native("gather", [s.raw(0), s.raw(1)], dim=0),
    "gather": lambda s: s.native(
        "axiswise", [s.raw(0), s.raw(2)], fn="gather", dims=[_dim(s, s.output.rank)]
    ),
    "glu": _glu,
    "index": _index,
    "repeat_interleave": _repeat_interleave,
    "sym_size": lambda s: s.native("shape", [s.raw(0)]),
}
