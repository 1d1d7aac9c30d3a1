"""Progress bars, on standard error and only when asked for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    shown: bool = False

    def __call__(self, items: Iterable[T], stage: str, total: int | None = None) -> Iterable[T]:
        return tqdm(items, stage, total, leave=False) if self.shown else items
