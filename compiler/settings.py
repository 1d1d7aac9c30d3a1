"""How a compile goes about its goal."""

from __future__ import annotations

from dataclasses import dataclass, field

from .criteria import CRITERIA, MAGNITUDE, SURGEON
from .errors import InputError
from .goal import Goal
from .limits import Limits
from .recovery import Recovery
from .samples import Demand
from .sparsity import Pattern


@dataclass(frozen=True)
class Settings:
    align: int | None = None
    criterion: str | None = None  # by default the surgeon, or without data the magnitude
    device: str = "cpu"
    dtype: str = "fp32"
    keep_gates: bool = False
    keep_class: bool = False
    limits: Limits = field(default_factory=Limits)
    measure: bool = True
    pattern: Pattern | None = None
    quantize: str | None = None
    recovery: Recovery | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.align is not None and self.align < 1:
            raise InputError(f"the alignment must be at least 1, not {self.align}")
        if self.criterion not in (None, *(known := [MAGNITUDE, *CRITERIA, SURGEON])):
            raise InputError(
                f"there is no criterion '{self.criterion}'; they are {', '.join(known)}"
            )
        if self.quantize not in (None, "int8"):
            raise InputError(f"a model is quantised to int8, not to '{self.quantize}'")
        if self.quantize and self.dtype != "fp32":
            raise InputError(f"int8 is made from fp32; leave out --dtype {self.dtype}")

    @property
    def demand(self) -> Demand:
        return Demand(gated=bool(self.limits), trains=self.recovery is not None)

    def settled(self, goal: Goal, has_data: bool) -> Goal:
        """The goal to compile for. Refuses a request that lacks a goal or the data for it."""
        if goal == Goal() and self.limits:
            goal = Goal(share=1.0)
        if goal == Goal() and not (self.pattern or self.quantize or self.dtype == "fp16"):
            raise InputError(
                "give exactly one goal of --speedup, --latency-ms and --ratio, "
                "or one of --max-drop, --sparsity and --quantize"
            )
        if goal.is_promise and not has_data:
            raise InputError(
                "a speed goal needs calibration samples, or the model would lose its accuracy: "
                "pass --data (data= in Python) with a few hundred real inputs, "
                "or use --ratio to slice by weight magnitude and fine-tune afterwards"
            )
        needs = {
            "a quality gate": self.limits,
            "int8": self.quantize,
            "recovery": self.recovery,
            f"the criterion '{self.criterion}'": self.criterion not in (None, MAGNITUDE),
        }
        for name in (name for name, is_asked in needs.items() if is_asked and not has_data):
            raise InputError(f"{name} needs samples: pass --data (data= in Python)")
        return goal
