"""Quality gates: the limits that a compiled model must keep, and the figures that they bound."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from .errors import InputError
from .report import Figure

DROP = "drop"


def recall_name(label: int) -> str:
    return f"recall[{label}]"


@dataclass(frozen=True)
class Limits:
    """`at_least` and `at_most` bound built-in figures, or those that `evaluate` returns."""

    max_drop: float | None = None
    min_recall: Mapping[int, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)
    at_most: Mapping[str, float] = field(default_factory=dict)
    evaluate: Callable[[Any], Mapping[str, float]] | None = None

    def __post_init__(self) -> None:
        if self.max_drop is not None and not self.max_drop >= 0:
            raise InputError(f"the drop is in points, from 0 up, not {self.max_drop}")
        for label, recall in self.min_recall.items():
            if not isinstance(label, int) or not 0 <= recall <= 1:
                raise InputError(f"a recall is a class's number and a share, not {label}={recall}")
        if not all(isfinite(bound) for _, _, bound in self.bounds):
            raise InputError("a limit must be a finite number")
        if self.evaluate and not (self.at_least or self.at_most):
            raise InputError("`evaluate` needs limits on its figures, in at_least or at_most")

    @property
    def bounds(self) -> list[tuple[str, str, float]]:
        lower = {recall_name(c): r for c, r in self.min_recall.items()} | dict(self.at_least)
        upper = ({} if self.max_drop is None else {DROP: self.max_drop}) | dict(self.at_most)
        sides = ((">=", lower), ("<=", upper))
        return [(name, side, bound) for side, own in sides for name, bound in own.items()]

    @property
    def reserved(self) -> set[str]:
        """The built-in figures that `max_drop` and `min_recall` are about."""
        return {*map(recall_name, self.min_recall), *[DROP] * (self.max_drop is not None)}

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __str__(self) -> str:
        return ", ".join(f"{name} {side} {bound:g}" for name, side, bound in self.bounds)

    def broken(self, figures: Mapping[str, Figure]) -> list[str]:
        """Each limit that these figures break. A figure that is NaN breaks its limit."""
        faults = []
        for name, side, bound in self.bounds:
            if name not in figures:
                known = ", ".join(n for n in figures if not n.startswith("recall[")) or "none"
                needs = " (it needs labelled samples of that class)" * name.startswith("recall[")
                raise InputError(f"there is no figure '{name}'{needs}; these are measured: {known}")
            value = figures[name].value
            if not (value >= bound if side == ">=" else value <= bound):
                faults.append(f"{name} is {value:.4g}, not {side} {bound:g}")
        return faults
