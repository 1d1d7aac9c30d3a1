"""What the user asks of a compile's widths."""

from __future__ import annotations

from dataclasses import dataclass
from math import isfinite

from .errors import InputError
from .report import Latency


@dataclass(frozen=True)
class Goal:
    """With none of these, no width changes."""

    speedup: float | None = None
    latency_ms: float | None = None
    ratio: float | None = None
    share: float | None = None  # of the time, by the table alone, while quality gates are searched

    def __post_init__(self) -> None:
        given = [n for n in (self.speedup, self.latency_ms, self.ratio) if n is not None]
        if len(given) > 1:
            raise InputError("give exactly one goal of --speedup, --latency-ms and --ratio")
        if given and not isfinite(given[0]):
            raise InputError(f"the goal must be a finite number, not {given[0]}")
        if self.speedup is not None and self.speedup <= 1:
            raise InputError(f"the speedup must be above 1, not {self.speedup}")
        if self.latency_ms is not None and self.latency_ms <= 0:
            raise InputError(f"the latency must be above 0 ms, not {self.latency_ms}")
        if self.ratio is not None and not 0 <= self.ratio < 1:
            raise InputError(
                f"the ratio is the share to remove, from 0 to below 1, not {self.ratio}"
            )

    @property
    def is_promise(self) -> bool:
        """Whether a measurement has to confirm it."""
        return bool(self.speedup or self.latency_ms)

    @property
    def is_about_time(self) -> bool:
        return self.is_promise or self.share is not None

    def margin(self, latency: Latency) -> float:
        """How many times faster than required; at least 1 if the goal is met."""
        if self.latency_ms is not None:
            return self.latency_ms / latency.after.median_ms
        return latency.speedup / (self.speedup or 1)

    def __str__(self) -> str:
        return f"{self.latency_ms:g} ms" if self.latency_ms else f"{self.speedup or 1:g}x"
