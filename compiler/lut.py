"""The latency table: measured kernel times for one target, cached between compiles."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import Field

from .analysis import Analysis
from .errors import InputError
from .files import staged
from .kernels import Kernel, Region, find_regions
from .progress import Progress
from .protocols import Target
from .records import Record, read_record

# Kernels are timed in batches, taking turns, so each finds the cache as cold as inside a model.
FEWEST_KERNELS, MOST_KERNELS = 24, 64
BATCH_ELEMENTS = 2**27  # caps the memory of large kernels
# A batch is timed again if its kernels' upper quartiles are this far above their lower ones.
CALM_SPREAD = 0.2
MOST_ATTEMPTS = 3
# Below a profiler's resolution, a kernel still takes some time.
LEAST_MILLISECONDS, RESOLUTION_MILLISECONDS = 1e-4, 1e-3


class _LutFile(Record):
    format: Literal["secateur-lut"]
    version: Literal[1]
    fingerprint: dict[str, str]
    milliseconds: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]


def _key(kernel: Kernel) -> str:
    return json.dumps(kernel, separators=(",", ":"), default=str)


class Lut:
    """With a target, it measures what it lacks. A loaded one holds another device's times."""

    def __init__(self, target: Target) -> None:
        self.target: Target | None = target
        self.fingerprint = {"target": target.name, "threads": str(target.threads)}
        self.fingerprint |= target.fingerprint()
        folder = Path(os.environ.get("SECATEUR_CACHE") or user_cache_path("secateur"))
        digest = hashlib.sha256(json.dumps(self.fingerprint).encode()).hexdigest()[:16]
        self._cache = folder / f"{target.name}-{digest}.lut"
        self._milliseconds = self._cached()
        self._used: set[str] = set()

    @classmethod
    def load(cls, path: str | Path) -> Self:
        record, lut = read_record(_LutFile, Path(path), "latency table"), cls.__new__(cls)
        if (
            "target" not in record.fingerprint
            or not record.fingerprint.get("threads", "").isdecimal()
        ):
            raise InputError(f"{path} is not a latency table: it names no target and thread count")
        lut.target, lut.fingerprint = None, record.fingerprint
        lut._milliseconds, lut._used = dict(record.milliseconds), set(record.milliseconds)
        return lut

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write the times that were asked for. A table of the same device there is extended."""
        times = {key: self._milliseconds[key] for key in sorted(self._used)}
        self._write(Path(path), times | self.times_in(Path(path), force), force=True)

    def times_in(self, path: Path, force: bool) -> dict[str, float]:
        """Those of the table that saving would extend. Any other file there needs `force`."""
        with suppress(InputError):
            if (old := self.load(path)).fingerprint == self.fingerprint:
                return {} if force else old._milliseconds
        if path.exists() and not force:
            raise InputError(f"{path} exists, and is no table of this target; pass --force")
        return {}

    def region_times(self, analysis: Analysis) -> dict[Region, float]:
        """At the graph's own widths, with nothing interpolated."""
        regions = find_regions(analysis.graph)
        times = self.prices([[r.kernel(lambda value: value.shape)] for r in regions], Progress())
        return {region: time for region, (time,) in zip(regions, times, strict=True)}

    def can_price(self, kernels: Sequence[Kernel]) -> bool:
        return self.target is not None or all(_key(k) in self._milliseconds for k in kernels)

    def runs_sparse(self, pattern: str, op: str | None = None) -> bool:
        """Whether the target has a sparse path for this op, or for any."""
        if self.target is None:
            return any(f'["sparsity","{pattern}"]' in key for key in self._milliseconds)
        paths = getattr(self.target, "sparse_paths", ())
        return any(own == pattern and op in (None, own_op) for own, own_op in paths)

    def recall(self, name: str) -> float | None:
        """A whole model's time, from an earlier compile."""
        return self._milliseconds.get(name)

    def remember(self, times: dict[str, float]) -> None:
        self._milliseconds |= times
        if self.target is not None:
            self._add_to_cache(times)

    def prices(self, families: Sequence[Sequence[Kernel]], progress: Progress) -> list[list[float]]:
        """Times in milliseconds. A family is measured together, under the same noise."""
        keys = [[_key(kernel) for kernel in family] for family in families]
        lacking = {
            tuple(own): dict(zip(own, family, strict=True))
            for own, family in zip(keys, families, strict=True)
            if any(key not in self._milliseconds for key in own)
        }
        if lacking:
            self._measure(list(lacking.values()), progress)
        self._used.update(key for own in keys for key in own)
        return [[self._milliseconds[key] for key in own] for own in keys]

    def _measure(self, families: list[dict[str, Kernel]], progress: Progress) -> None:
        if self.target is None:
            step = next(
                k for f in families for key, k in f.items() if key not in self._milliseconds
            )[0]
            raise InputError(
                f"the latency table has no time for a {step.op} with output {list(step.shape)}; "
                "run `secateur profile` on the device with this model and input shape"
            )
        calm: dict[str, float] = {}
        try:
            for batch in progress(list(_batches(families)), "Measuring kernels"):
                times, was_calm = _time_calmly(self.target, list(batch.values()))
                measured = dict(zip(batch, times, strict=True))
                self._milliseconds |= measured
                calm |= measured if was_calm else {}  # a noisy time serves this compile only
        finally:
            self._add_to_cache(calm)

    def _add_to_cache(self, times: dict[str, float]) -> None:
        with suppress(OSError, InputError):  # a read-only cache only costs time
            self._cache.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._cache.with_suffix(".lock")):
                self._write(self._cache, self._cached() | times, force=True)

    def _cached(self) -> dict[str, float]:
        try:
            return self.load(self._cache)._milliseconds
        except InputError:  # a cache that is absent or damaged is measured afresh
            return {}

    def _write(self, path: Path, times: dict[str, float], force: bool) -> None:
        record = _LutFile(
            format="secateur-lut", version=1, fingerprint=self.fingerprint, milliseconds=times
        )
        with staged(path.parent, force) as scratch:
            (scratch / path.name).write_text(record.model_dump_json(), encoding="utf-8")


def _batches(families: list[dict[str, Kernel]]) -> Iterator[dict[str, Kernel]]:
    batch: dict[str, Kernel] = {}
    held = 0
    for family in families:
        for key, kernel in family.items():
            if batch and (held + _elements(kernel) > BATCH_ELEMENTS or len(batch) == MOST_KERNELS):
                yield batch
                batch, held = {}, 0
            batch[key], held = kernel, held + _elements(kernel)
        if len(batch) >= FEWEST_KERNELS or family is families[-1]:
            yield batch
            batch, held = {}, 0


def _elements(kernel: Kernel) -> int:
    operands = (o for step in kernel for o in step.operands if not isinstance(o, int))
    return sum(map(prod, [*(step.shape for step in kernel), *(o.shape for o in operands)]))


def _time_calmly(target: Target, kernels: list[Kernel]) -> tuple[list[float], bool]:
    """Noise only ever adds time, so the lower quartile is the steadiest figure."""
    best, fastest = np.full((2, len(kernels)), np.inf)
    slack, calm = RESOLUTION_MILLISECONDS * len(kernels), False
    for attempt in range(MOST_ATTEMPTS):
        least, low, high = np.quantile(target.time_kernels(kernels), [0, 0.25, 0.75], axis=1)
        best, fastest = np.minimum(best, low), np.minimum(fastest, least)
        # Several threads never run evenly; a repeat shows whether the quartile itself is sound.
        is_sound = attempt > 0 and best.sum() <= (1 + CALM_SPREAD / 2) * fastest.sum() + slack
        if calm := bool(is_sound or high.sum() <= (1 + CALM_SPREAD) * low.sum() + slack):
            break
    return np.maximum(best, LEAST_MILLISECONDS).tolist(), calm
