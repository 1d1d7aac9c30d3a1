"""How a student is distilled, and the schedules of its learning rate and its masks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import cos, pi
from pathlib import Path
from typing import Any

from .errors import InputError

WARM_UP = 0.05
CHECKPOINT_NAME = "checkpoint-{}.secateur.safetensors"


def rewound_schedule(progress: float) -> float:
    """The share of the peak rate: back up to it, as early in training, then down a cosine."""
    return min(progress / WARM_UP, (1 + cos(pi * progress)) / 2)


def cubic_schedule(step: int, steps: int, final: float = 1.0) -> float:
    """The share that gradual pruning has removed after `step` of `steps`: most of it early."""
    return final * (1 - (1 - min(max(step / steps, 0), 1)) ** 3)


@dataclass(frozen=True)
class Recovery:
    """docs/recovery.md describes every field."""

    steps: int = 500
    batch_size: int = 16
    learning_rate: float = 2e-3
    schedule: Callable[[float], float] = rewound_schedule
    temperature: float | None = None
    alpha: float = 0.1
    features: float = 1.0
    attention: float = 0.0
    confidence_cap: float | None = None
    gradual: bool = False
    augment: bool | Callable[[dict[str, Any]], dict[str, Any]] = True
    checkpoints: str | Path | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "learning_rate", "temperature"):
            is_chosen = name == "temperature" and self.temperature is None
            if not (is_chosen or (getattr(self, name) or 0) > 0):
                raise InputError(f"recovery's {name} must be above 0, not {getattr(self, name)}")
        if not (self.features >= 0 and self.attention >= 0):
            raise InputError("the weights of feature and attention matching cannot be negative")
        if not 0 <= self.alpha <= 1 or not (
            self.confidence_cap is None or 0 < self.confidence_cap <= 1
        ):
            raise InputError("alpha and the confidence cap are shares, from 0 to 1")
