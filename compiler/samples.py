"""Turns the user's batches into model inputs."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from .errors import InputError
from .graph import Array, Feeds, Shape

# More samples than these gain nothing in a refit, or in the figures that come with it.
FIT_SAMPLES, CHECKED_SAMPLES = 672, 96
SPLIT_SAMPLES = 1024  # for each of the splits that quality gates use
TRAINING_SAMPLES = 2**16
MAX_BYTES = 2**30
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Demand:
    """What the samples are wanted for, besides a refit."""

    gated: bool = False
    trains: bool = False

    @property
    def samples(self) -> int:
        if self.trains:
            return TRAINING_SAMPLES
        return FIT_SAMPLES + (2 * SPLIT_SAMPLES if self.gated else CHECKED_SAMPLES)


class Item(dict[str, Array]):
    """Inputs, with the class of each sample in them if that is known."""

    labels: Array | None = None


def all_labels(items: Iterable[Feeds]) -> Array | None:
    """One for each sample, if every item has them."""
    labels = [item.labels if isinstance(item, Item) else None for item in items]
    known = [own for own in labels if own is not None]
    return np.concatenate(known) if known and len(known) == len(labels) else None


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


def with_noise(example: Feeds) -> Feeds:
    """An example is often zeros or positive, on which different models agree."""
    random = np.random.default_rng(0)
    return example | {
        name: (array + random.standard_normal(array.shape)).astype(array.dtype)
        for name, array in example.items()
        if array.dtype.kind == "f" and "mask" not in name.lower()
    }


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
    held_back: list[Feeds]  # on which refits, checkpoints and candidates are selected
    test: list[Feeds]
    batch_size: int

    @property
    def items(self) -> list[Feeds]:
        return self.fit + self.held_back + self.test

    @property
    def repeats_in_test(self) -> int:
        def key(item: Feeds) -> int:
            return hash(tuple(array.tobytes() for array in item.values()))

        seen = set(map(key, self.fit + self.held_back))
        return sum(key(item) in seen for item in self.test) * self.batch_size

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for item in self.items:
            for array in (*item.values(), all_labels([item])):
                digest.update(b"" if array is None else array.tobytes())
        return digest.hexdigest()


class Data:
    """The user's batches, of which only the first has been read."""

    def __init__(self, data: Any, test: Any, seed: int, demand: Demand) -> None:
        self.first, self._batches = peek(data)
        self._test = None if test is None else peek(test)[1]
        self._seed, self._demand = seed, demand

    def collect(self, example: Feeds) -> Samples:
        """Read up to the sample and memory caps, and hold some items back at random."""
        random = np.random.default_rng(self._seed)
        size = len(next(array for array in example.values() if array.ndim))
        items = _items(self._batches, example, self._demand.samples, random)
        tests = [] if self._test is None else _items(self._test, example, TRAINING_SAMPLES, random)
        splits = 1 + (self._demand.gated and not tests)
        if len(items) <= splits:
            raise InputError(
                f"the data needs more than {splits * size} sample(s), as some are held back"
            )
        # By content, so that a later recovery selects on samples that no refit has seen.
        shuffled = sorted(items, key=lambda item: _lot(item, self._seed))
        if self._demand.gated:
            spare = (len(items) - FIT_SAMPLES // size) // splits
            held = min(max(len(items) // (2 + splits), spare), SPLIT_SAMPLES // size)
        else:
            held = min(round(len(items) / 8), SPLIT_SAMPLES // size)
        held = max(held, 1)
        return Samples(
            shuffled[splits * held :],
            shuffled[:held],
            tests or shuffled[held : splits * held],
            size,
        )


def _lot(item: Feeds, seed: int) -> bytes:
    sums = [zlib.crc32(array.tobytes()) for array in item.values()]
    return hashlib.sha256(repr((seed, sums)).encode()).digest()


def _items(
    batches: Iterable[Any], example: Feeds, most: int, random: np.random.Generator
) -> list[Feeds]:
    batched = {name: array for name, array in example.items() if array.ndim}
    size = len(next(iter(batched.values())))
    by_shape: dict[object, list[tuple[Feeds, int | None]]] = defaultdict(list)
    count = held = 0
    for batch in batches:
        arrays = _checked(name_inputs(batch, list(example)), batched)
        length = len(next(iter(arrays.values())))
        labels = _labels(batch, list(example), length)
        sample_bytes = sum(array[:1].nbytes for array in arrays.values())
        room = max(min(most - count, (MAX_BYTES - held) // max(sample_bytes, 1)), 3 * size)
        # Large files are often sorted by class, so their head would not stand for them.
        rows = np.sort(random.permutation(length)[:room])
        chosen = {name: _converted(name, a[rows], example[name]) for name, a in arrays.items()}
        by_shape[tuple(array.shape[1:] for array in chosen.values())] += [
            ({n: a[at] for n, a in chosen.items()}, None if labels is None else int(labels[row]))
            for at, row in enumerate(rows)
        ]
        count, held = count + len(rows), held + sample_bytes * len(rows)
        if count >= most or held + sample_bytes > MAX_BYTES:
            break
    if not count:
        raise InputError("the data holds no samples")
    return [
        _stacked(example, rows[start : start + size], size)
        for rows in by_shape.values()
        for start in range(0, len(rows), size)
    ]


def _labels(batch: Any, names: Sequence[str], count: int) -> Array | None:
    """Integers, one for each sample: under a usual key, or last in a tuple, after the inputs."""
    if isinstance(batch, Mapping):
        found = next((batch[key] for key in LABEL_KEYS if key in batch and key not in names), None)
    elif isinstance(batch, list | tuple) and len(batch) > 1:
        has_inputs = isinstance(batch[0], Mapping) or len(list(_tensors(batch[:-1]))) >= len(names)
        found = batch[-1] if has_inputs else None
    else:
        return None
    if isinstance(found, list | tuple) and not all(isinstance(label, int) for label in found):
        return None
    labels = as_array(found)
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all()
    labels = labels.argmax(1) if is_one_hot and (labels.sum(1) == 1).all() else labels.reshape(-1)
    is_whole = labels.dtype.kind in "iub" or (labels.dtype.kind == "f" and (labels % 1 == 0).all())
    return labels if len(labels) == count and is_whole else None


def _stacked(example: Feeds, rows: list[tuple[Feeds, int | None]], size: int) -> Item:
    """One item; a short last one repeats its own samples."""
    samples, labels = zip(*(rows[i % len(rows)] for i in range(size)), strict=True)
    item = Item(example)
    for name, first in samples[0].items():
        item[name] = first[None] if size == 1 else np.stack([sample[name] for sample in samples])
    item.labels = None if None in labels else np.array(labels)
    return item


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
