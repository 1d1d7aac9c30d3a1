"""Turns the user's batches into model inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from .errors import InputError
from .graph import Array, Feeds, Shape

MAX_SAMPLES = 768
MAX_BYTES = 2**30
HELD_BACK_SHARE = 1 / 8


def as_array(tensor: Any) -> Array:
    """A numpy view of an array or torch tensor; numpy has no bfloat16."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    return np.asarray((tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy())


def resized(array: Array, shape: Shape) -> Array:
    """Repeat or trim along each axis, which keeps tokens and masks valid."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for dim, size in enumerate(shape):
        if size != array.shape[dim]:
            array = array.take(np.arange(size), dim, mode="wrap")
    return array


def _tensors(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list | tuple):
        for item in nest:
            yield from _tensors(item)
    elif hasattr(nest, "shape"):
        yield nest


def name_inputs(batch: Any, names: Sequence[str]) -> Feeds:
    """Match a tensor, tuple or dict to input names. The rest, such as labels, is dropped."""
    while isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping):
        batch = batch[0]
    if isinstance(batch, Mapping):
        named = {name: as_array(batch[name]) for name in names if name in batch}
        given = f"it has {', '.join(map(repr, batch)) or 'nothing'}"
    else:
        named = {name: as_array(t) for name, t in zip(names, _tensors(batch), strict=False)}
        given = f"it is a {type(batch).__name__} that holds no tensor"
    if not named:
        raise InputError(f"expected a batch with the inputs {', '.join(map(repr, names))}; {given}")
    return named


def peek(data: Any) -> tuple[Any, Iterable[Any]]:
    """The first batch, and all batches. A lone array, or a dict of arrays, is one batch."""
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        data = [data]
    if isinstance(data, str) or (
        not isinstance(data, Iterable) and not hasattr(data, "__getitem__")
    ):
        raise InputError(
            f"data must be arrays or an iterable of batches, not {type(data).__name__}"
        )
    batches = iter(data)
    first = next(batches, None)
    if first is None:
        raise InputError("the data holds no samples")
    return first, chain([first], batches)


@dataclass
class Samples:
    """Items to run the model on, each with the batch size of the example."""

    fit: list[Feeds]
    held_back: list[Feeds]
    batch_size: int

    @property
    def items(self) -> list[Feeds]:
        return self.fit + self.held_back


def collect_samples(batches: Iterable[Any], example: Feeds, seed: int) -> Samples:
    """Read up to the sample and memory caps, and hold some items back at random."""
    random, splitter = np.random.default_rng(seed).spawn(2)
    batched = {name: array for name, array in example.items() if array.ndim}
    size = len(next(iter(batched.values())))
    by_shape: dict[object, list[Feeds]] = defaultdict(list)
    count = held = 0
    for batch in batches:
        arrays = _checked(name_inputs(batch, list(example)), batched)
        length = len(next(iter(arrays.values())))
        sample_bytes = sum(array[:1].nbytes for array in arrays.values())
        room = max(min(MAX_SAMPLES - count, (MAX_BYTES - held) // max(sample_bytes, 1)), 2 * size)
        # Large files are often sorted by class, so their head would not stand for them.
        rows = np.sort(random.permutation(length)[:room])
        chosen = {name: _converted(name, a[rows], example[name]) for name, a in arrays.items()}
        key = tuple(array.shape[1:] for array in chosen.values())
        by_shape[key] += [{n: a[row] for n, a in chosen.items()} for row in range(len(rows))]
        count, held = count + len(rows), held + sample_bytes * len(rows)
        if count >= MAX_SAMPLES or held + sample_bytes > MAX_BYTES:
            break
    items = [
        example | _stacked(rows, start, size)
        for rows in by_shape.values()
        for start in range(0, len(rows), size)
    ]
    if len(items) < 2:
        raise InputError(
            f"the data needs more than {size} sample(s), as some are held back; it has {count}"
        )
    shuffled = [items[index] for index in splitter.permutation(len(items))]
    split = max(1, round(len(items) * HELD_BACK_SHARE))
    return Samples(shuffled[split:], shuffled[:split], size)


def _stacked(rows: list[Feeds], start: int, size: int) -> Feeds:
    """One item; a short last one repeats its own samples."""
    own = rows[start : start + size]
    if size == 1:
        return {name: array[None] for name, array in own[0].items()}
    return {name: np.stack([own[i % len(own)][name] for i in range(size)]) for name in own[0]}


def _checked(arrays: Feeds, example: Feeds) -> Feeds:
    checked = {}
    for name, expected in example.items():
        if name not in arrays:
            raise InputError(f"the data lacks the input '{name}'")
        array = arrays[name]
        if array.ndim == expected.ndim + 1 and array.shape[1] == len(expected):
            array = array.reshape(-1, *array.shape[2:])
        elif array.shape == expected.shape[1:]:
            array = array[None]
        if array.ndim != expected.ndim:
            wanted = ", ".join(["samples", *map(str, expected.shape[1:])])
            raise InputError(f"the data's '{name}' has shape {array.shape}; expected ({wanted})")
        checked[name] = array
    if len({len(array) for array in checked.values()}) > 1:
        counts = ", ".join(f"'{name}' {len(array)}" for name, array in checked.items())
        raise InputError(f"the data's inputs differ in their numbers of samples: {counts}")
    return checked


def _converted(name: str, array: Array, expected: Array) -> Array:
    """Integers for a float input are refused: they are usually raw pixels."""
    kinds = "f" if expected.dtype.kind == "f" else "iub"
    if array.dtype.kind not in kinds:
        raise InputError(f"the data's '{name}' is {array.dtype}; the model takes {expected.dtype}")
    if not np.isfinite(array).all():
        raise InputError(f"the data's '{name}' holds NaN or infinite values")
    return array.astype(expected.dtype, copy=False)
