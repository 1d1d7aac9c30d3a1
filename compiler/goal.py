"""What the user asks of a compile."""

from __future__ import annotations

from dataclasses import dataclass
from math import isfinite

from .errors import InputError
from .report import Latency


@dataclass(frozen=True)
class Goal:
    speedup: float | None = None
    latency_ms: float | None = None
    ratio: float | None = None

    def __post_init__(self) -> None:
        given = [
            value for value in (self.speedup, self.latency_ms, self.ratio) if value is not None
        ]
        if len(given) != 1:
            raise InputError("give exactly one goal: --speedup, --latency-ms or --ratio")
        if not isfinite(given[0]):
            raise InputError(f"the goal must be a finite number, not {given[0]}")
        if self.speedup is not None and self.speedup <= 1:
            raise InputError(f"the speedup must be above 1, not {self.speedup}")
        if self.latency_ms is not None and self.latency_ms <= 0:
            raise InputError(f"the latency must be above 0 ms, not {self.latency_ms}")
        if self.ratio is not None and not 0 <= self.ratio < 1:
            raise InputError(
                f"the ratio is the share to remove, from 0 to below 1, not {self.ratio}"
            )

    def require_data(self, data: object) -> None:
        if data is None and self.ratio is None:
            raise InputError(
                "a speed goal needs calibration samples, or the model would lose its accuracy: "
                "pass --data FILE.npz (data= in Python) with a few hundred real inputs, "
                "or use --ratio to slice by weight magnitude and fine-tune afterwards"
            )

    def margin(self, latency: Latency) -> float:
        """How many times faster than required; at least 1 if the goal is met."""
        if self.latency_ms is not None:
            return self.latency_ms / latency.after.median_ms
        return latency.speedup / (self.speedup or 1)

    def __str__(self) -> str:
        return f"{self.latency_ms:g} ms" if self.latency_ms else f"{self.speedup:g}x"
