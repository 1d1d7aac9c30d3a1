"""The latency table: measured kernel times for one target, cached between compiles."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import NonNegativeFloat

from .errors import InputError
from .files import staged
from .kernels import Kernel
from .plan import Record, read_record
from .progress import Progress
from .protocols import Target


class _LutFile(Record):
    format: Literal["secateur-lut"]
    version: Literal[1]
    fingerprint: dict[str, str]
    milliseconds: dict[str, NonNegativeFloat]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _key(kernel: Kernel) -> str:
    return f"{kernel[0].op}:{_digest(json.dumps(kernel, default=str))}"


class Lut:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._fingerprint = target.fingerprint()
        folder = Path(os.environ.get("SECATEUR_CACHE") or user_cache_path("secateur"))
        self.path = folder / f"{target.name}-{_digest(json.dumps(self._fingerprint))}.lut"
        self._milliseconds = self._read()

    def prices(self, families: Sequence[Sequence[Kernel]], progress: Progress) -> list[list[float]]:
        """Times in milliseconds. What a family lacks is measured together, under the same noise."""
        keyed = [{_key(kernel): kernel for kernel in family} for family in families]
        lacking = {tuple(f): f for f in keyed if not f.keys() <= self._milliseconds.keys()}
        try:
            for family in progress(lacking.values(), "Measuring kernels") if lacking else ():
                times = self.target.time_kernels(list(family.values()))
                self._milliseconds.update(zip(family, times, strict=True))
        finally:
            if lacking:
                self._write()
        return [[self._milliseconds[_key(kernel)] for kernel in family] for family in families]

    def _read(self) -> dict[str, float]:
        try:
            return dict(read_record(_LutFile, self.path, "latency table").milliseconds)
        except InputError:  # a cache that is absent or damaged is measured afresh
            return {}

    def _write(self) -> None:
        with suppress(OSError, InputError):  # a read-only cache only costs time
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")), staged(self.path.parent) as scratch:
                record = _LutFile(
                    format="secateur-lut",
                    version=1,
                    fingerprint=self._fingerprint,
                    milliseconds=self._read() | self._milliseconds,
                )
                (scratch / self.path.name).write_text(record.model_dump_json())
