"""What a compile measured."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Change:
    before: int
    after: int


@dataclass(frozen=True)
class Width:
    group: str
    kind: str
    before: int
    after: int
    pinned_by: str | None


@dataclass(frozen=True)
class Timing:
    """A predicted one has only its median."""

    median_ms: float
    p90_ms: float | None = None
    p99_ms: float | None = None
    median_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Latency:
    """`speedup` is the median ratio of neighbouring runs, so drift in the machine cancels."""

    target: str
    threads: int
    before: Timing
    after: Timing
    speedup: float
    speedup_interval: tuple[float, float] | None = None
    runs: int = 0
    predicted: bool = False  # from another device's table, and not measured


@dataclass(frozen=True)
class Rewrite:
    """One choice, given the other choices. One not taken is the next step."""

    name: str
    kind: str  # "narrow", "narrow-heads", "remove-block", "fix-gate", "sparsify" or "trim-tokens"
    before: int
    after: int
    taken: bool
    saved_ms: float
    loss: float


@dataclass(frozen=True)
class Parity:
    """The tensor that came closest to its tolerance."""

    error: float
    tolerance: float
    tensors: int


@dataclass(frozen=True)
class Quality:
    """The compact model against the original, on samples that nothing was fitted to."""

    samples: int
    divergence: float
    agreement: float | None  # of the top class, if an output holds class scores
    cosine: float
    refitted: bool


@dataclass(frozen=True)
class Masks:
    """How much of a masked model's sparsity became shape. Shares are of the layers' weights."""

    zeros_before: float
    zeros_became_shape: float  # of the zeros
    zeros_after: float
    bytes_break_even: float  # the share of zeros from which compressed rows are smaller
    time_break_even: float | None  # and from which a sparse product was faster; None if never


@dataclass(frozen=True)
class Mark:
    """Whether a layer carries the pattern, or why not. `gain` is its measured speed with it."""

    layer: str
    marked: bool
    was_sparse: bool
    gain: float | None
    reason: str | None


@dataclass(frozen=True)
class Sparsity:
    pattern: str
    layers: list[Mark]
    stored_share: float  # the size of a marked fp32 weight, compressed, over its dense size


@dataclass(frozen=True)
class Figure:
    value: float
    interval: tuple[float, float] | None = None  # 95%


@dataclass(frozen=True)
class Acceptance:
    """Candidates were compared on the selection split; only the chosen one saw the test split."""

    limits: str
    selection_samples: int
    selection: dict[str, Figure]
    test_samples: int
    test: dict[str, Figure]


@dataclass(frozen=True)
class TeacherErrors:
    """Of the selection samples on which the teacher is wrong, how many the student gets right."""

    samples: int
    right_before: int
    right_after: int
    copied: int  # where it gives the teacher's wrong answer


@dataclass(frozen=True)
class Recovered:
    """Divergences are from the teachers, on the selection split. Step 0 is the model as given."""

    steps: int
    best_step: int
    divergence_before: float
    divergence_after: float
    teacher_errors: TeacherErrors | None


@dataclass
class Report:
    widths: list[Width]
    parameters: Change
    macs: Change
    parity: Parity
    input_shapes: dict[str, list[int]]
    form: str
    latency: Latency | None = None
    quality: Quality | None = None
    masks: Masks | None = None
    sparsity: Sparsity | None = None
    recovery: Recovered | None = None
    acceptance: Acceptance | None = None
    dtype: str | None = None  # to which the ONNX form was converted
    levers: dict[str, float] = field(default_factory=dict)  # their speedups multiply to the whole
    rewrites: list[Rewrite] = field(default_factory=list)  # best first
    unknown_ops: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        return self.latency.speedup if self.latency else None

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, "speedup": self.speedup, **asdict(self)}
