"""How a compile goes about its goal."""

from __future__ import annotations

from dataclasses import dataclass

from .criteria import CRITERIA, MAGNITUDE, SURGEON
from .errors import InputError


@dataclass(frozen=True)
class Settings:
    align: int | None = None
    criterion: str | None = None  # by default the surgeon, or without data the magnitude
    device: str = "cpu"
    keep_gates: bool = False
    keep_class: bool = False
    measure: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.align is not None and self.align < 1:
            raise InputError(f"the alignment must be at least 1, not {self.align}")
        if self.criterion not in (None, *(known := [MAGNITUDE, *CRITERIA, SURGEON])):
            raise InputError(
                f"there is no criterion '{self.criterion}'; they are {', '.join(known)}"
            )

    def require_data(self, data: object) -> None:
        if data is None and self.criterion not in (None, MAGNITUDE):
            raise InputError(f"the criterion '{self.criterion}' needs calibration samples (--data)")
