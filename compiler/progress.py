"""Progress bars, on standard error and only when asked for."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    shown: bool = False

    def __call__(self, items: Iterable[T], stage: str, total: int | None = None) -> Iterable[T]:
        # In a log, a bar that is redrawn often would bury everything else.
        interval = 0.1 if sys.stderr.isatty() else 30
        return tqdm(items, stage, total, leave=False, mininterval=interval) if self.shown else items
