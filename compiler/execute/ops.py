"""The table of torch kernels: each takes a node's inputs, then its attributes by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .functions import FUNCTIONS, REDUCTIONS

Pads = Sequence[tuple[int, int]]
Ints = Sequence[int]

# It changes nothing in a window of one, but makes torch use oneDNN on one thread too.
POINTWISE_DILATION = 2


def pad(x: Tensor, pads: Pads, mode: str = "constant", value: float = 0.0) -> Tensor:
    """Pad the last axes."""
    amounts = [amount for pair in reversed(pads) for amount in pair]
    if not any(amounts):
        return x
    if mode == "constant":
        return F.pad(x, amounts, value=value)
    return F.pad(x, amounts[: 2 * max(x.ndim - 2, 1)], mode)


def window_pads(x: Tensor, pads: Pads | str, kernel: Ints, strides: Ints, dilations: Ints) -> Pads:
    """The padding of a sliding window; ONNX's SAME modes make it depend on the input's size."""
    if not isinstance(pads, str):
        return pads
    amounts = []
    for n, k, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True):
        total = max(0, (n - 1) // stride * stride + (k - 1) * dilation + 1 - n)
        less, more = total // 2, total - total // 2
        amounts.append((less, more) if pads == "SAME_UPPER" else (more, less))
    return amounts


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints,
    pads: Pads | str,
    dilations: Ints,
    groups: int,
    transposed: bool,
    output_padding: Ints = (0,),
) -> Tensor:
    none, pads = [0] * len(strides), window_pads(x, pads, weight.shape[2:], strides, dilations)
    if transposed:
        y = torch.convolution(x, weight, None, strides, none, dilations, True, none, groups)
        extra = list(output_padding) * (len(strides) // len(output_padding))
        y = pad(y, [(-a, more - b) for (a, b), more in zip(pads, extra, strict=True)])
        return y if bias is None else y + bias.view(-1, *[1] * len(strides))
    even = [min(pair) for pair in pads]
    x = pad(x, [(a - both, b - both) for (a, b), both in zip(pads, even, strict=True)])
    if set(weight.shape[2:]) == {1}:
        dilations = [POINTWISE_DILATION] * len(strides)
    return torch.convolution(x, weight, bias, strides, even, dilations, False, none, groups)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. As a convolution it runs on oneDNN, twice as fast as MKL on AMD."""
    if not x.is_cpu or x.dtype != torch.float32 or weight.numel() < 2**14 or not x.numel():
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    y = F.conv2d(pixels, weight[:, :, None, None], bias, dilation=POINTWISE_DILATION)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool) -> Tensor:
    return product(x, weight if transposed else weight.T, bias)


def _batch_norm(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *, eps: float
) -> Tensor:
    gain = scale * torch.rsqrt(variance + eps)
    shape = (-1,) + (1,) * (x.ndim - 2)
    return torch.addcmul((shift - mean * gain).view(shape).to(x), x, gain.view(shape).to(x))


def _normalize(
    x: Tensor, spanned: Tensor | None = None, *, dims: Ints, eps: float, center: bool, groups: int
) -> Tensor:
    """`spanned` is the part of `x` that the statistics are taken over, if not all."""
    if groups > 1:
        return F.group_norm(x, groups, eps=eps)
    if spanned is None and center and dims[0] == x.ndim - len(dims):
        return F.layer_norm(x, x.shape[dims[0] :], eps=eps)
    spanned = x if spanned is None else spanned
    if center:
        mean = spanned.mean(tuple(dims), keepdim=True)
        x, spanned = x - mean, spanned - mean
    return x * torch.rsqrt(spanned.square().mean(tuple(dims), keepdim=True) + eps)


def _reduce(
    x: Tensor, spanned: Tensor | None = None, *, fn: str, dims: Ints, keepdims: bool
) -> Tensor:
    return REDUCTIONS[fn](x if spanned is None else spanned, tuple(dims), keepdims)


def _pool(
    x: Tensor, fn: str, kernel: Ints, strides: Ints, pads: Pads | str, ceil: bool, count_pads: bool
) -> Tensor:
    rank = len(kernel)
    pads = window_pads(x, pads, kernel, strides, [1] * rank)
    if fn == "MaxPool":
        padded = pad(x, pads, value=-torch.inf)
        y: Tensor = getattr(F, f"max_pool{rank}d")(padded, kernel, strides, ceil_mode=ceil)
    else:
        average = getattr(F, f"avg_pool{rank}d")
        y = average(pad(x, pads), kernel, strides, ceil_mode=ceil)
        if not count_pads:
            y = y / average(pad(torch.ones_like(x[:1, :1]), pads), kernel, strides, ceil_mode=ceil)
    # A window that starts in the trailing padding does not count.
    starts = zip(x.shape[2:], pads, strides, strict=True)
    windows = [slice(-(-(n + before) // step)) for n, (before, _), step in starts]
    return y[:, :, *windows]


def _axiswise(x: Tensor, *, fn: str, dims: Ints, **window: Any) -> Tensor:
    if fn in ("MaxPool", "AveragePool"):
        return _pool(x, fn, **window)
    flat = x.flatten(dims[0], dims[-1])
    return (flat.softmax if fn == "Softmax" else flat.log_softmax)(dims[0]).reshape(x.shape)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
) -> Tensor:
    """Spelled out, because torch's fused kernel has no batching rule."""
    if query.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query * scale) @ key.mT
    if causal:
        future = torch.full(scores.shape[-2:], -torch.inf, dtype=query.dtype, device=query.device)
        scores = scores + future.triu(1)
    if mask is None:
        return scores.softmax(-1) @ value
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
    blind = mask.isneginf().all(-1, keepdim=True)  # such a query attends to nothing
    return ((scores + mask.masked_fill(blind, 0.0)).softmax(-1) @ value) * ~blind


def _reshape(x: Tensor, *, sizes: Ints, copies_zeros: bool = False) -> Tensor:
    return x.reshape([x.shape[d] if n == 0 and copies_zeros else n for d, n in enumerate(sizes)])


def _view(
    x: Tensor, *, squeeze: Ints = (), unsqueeze: Ints = (), flatten: int | None = None
) -> Tensor:
    if flatten is not None:
        return x.reshape(x.shape[:flatten].numel(), -1)
    for dim in unsqueeze:
        x = x.unsqueeze(dim)
    return x.squeeze(tuple(squeeze)) if squeeze else x


def _expand(x: Tensor, *, sizes: Ints = (), repeats: Ints = ()) -> Tensor:
    return x.repeat(*repeats) if repeats else x.expand(torch.broadcast_shapes(x.shape, sizes))


def _slice(x: Tensor, *, ranges: Mapping[int, slice]) -> Tensor:
    for dim, bounds in ranges.items():
        positions = range(*bounds.indices(x.shape[dim]))
        if positions.step == 1:
            x = x.narrow(dim, positions.start, len(positions))
        else:
            x = x.index_select(dim, torch.tensor(positions, dtype=torch.long, device=x.device))
    return x


def _split(x: Tensor, *, dim: int, sizes: Ints = (), parts: int = 0) -> Sequence[Tensor]:
    pieces: Sequence[Tensor] = x.split(list(sizes), dim) if sizes else x.chunk(parts, dim)
    return pieces


def _shuffle(
    x: Tensor, *, dim: int, block: int, channels_outermost: bool, to_space: bool
) -> Tensor:
    if to_space:
        if not channels_outermost:
            x = x.unflatten(dim, (block * block, -1)).transpose(dim, dim + 1).flatten(dim, dim + 1)
        return F.pixel_shuffle(x, block)
    x = F.pixel_unshuffle(x, block).unflatten(dim, (-1, block * block))
    return x.transpose(dim, dim + 1).flatten(dim, dim + 1)


OPS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "axiswise": _axiswise,
    "batch_norm": _batch_norm,
    "concat": lambda *pieces, dim: torch.cat(pieces, dim),
    "conv": _conv,
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "expand": _expand,
    "gather": lambda x, indices, dim, index=None: x[
        (slice(None),) * dim + (indices.long()[None],)
    ].squeeze(dim),
    "linear": _linear,
    "map": lambda *operands, fn, **attrs: FUNCTIONS[fn](*operands, **attrs),
    "matmul": torch.matmul,
    "normalize": _normalize,
    "pad": pad,
    "reduce": _reduce,
    "reshape": lambda x, **attrs: (_reshape if "sizes" in attrs else _view)(x, **attrs),
    "shape": lambda x, part: torch.tensor(x.shape)[part],
    "shuffle": _shuffle,
    "slice": _slice,
    "split": _split,
    "transpose": lambda x, order: x.permute(order),
}
