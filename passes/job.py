"""The state that the passes of one compile share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import ceil

import torch

from ..compiler.analysis import Analysis
from ..compiler.candidates import Candidate
from ..compiler.cost import Choice, CostModel
from ..compiler.cut import Cut, Weights
from ..compiler.edits import Bake, Convert
from ..compiler.execute.batching import chunked
from ..compiler.execute.layers import Layer
from ..compiler.execute.memory import release_memory
from ..compiler.execute.moments import Statistics
from ..compiler.goal import Goal
from ..compiler.graph import Feeds, Node
from ..compiler.groups import Group
from ..compiler.lut import Lut
from ..compiler.plan import Origin, Plan
from ..compiler.progress import Progress
from ..compiler.protocols import Emitted, Source
from ..compiler.ranking import Ranking
from ..compiler.report import (
    Acceptance,
    Latency,
    Masks,
    Parity,
    Quality,
    Recovered,
    Rewrite,
    Sparsity,
    Timing,
)
from ..compiler.samples import FIT_SAMPLES, Samples
from ..compiler.settings import Settings
from ..compiler.sparsity import SparseLayer
from ..compiler.timing import time_in_turns

# What the statistics of one pass over the samples may take.
WAVE_BYTES = 3 * 2**29


@dataclass
class Job:
    source: Source
    analysis: Analysis
    lut: Lut
    cut: Cut
    goal: Goal | None = None
    # The steps that each group may keep; only groups that have a choice are in it.
    legal: dict[Choice, list[int]] = field(default_factory=dict)
    samples: Samples | None = None
    kept: set[Node] = field(default_factory=set)  # the layers that the user wants left whole
    settings: Settings = field(default_factory=Settings)
    progress: Progress = field(default_factory=Progress)
    teachers: list[Analysis] = field(default_factory=list)  # if not the source itself
    teacher_origins: list[Origin] = field(default_factory=list)
    is_distributed: bool = False
    is_baked: bool = False

    # What the passes leave, in their order.
    is_rough: bool = False  # whether estimates and training may compute in bfloat16
    statistics: Statistics = field(default_factory=Statistics)
    sparse: list[SparseLayer] = field(default_factory=list)  # the layers that could be marked
    rankings: dict[Choice, Ranking] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    folded: Weights = field(default_factory=dict)  # gates' means and turned heads, unrefitted
    refitted: Weights = field(default_factory=dict)
    quality: Quality | None = None
    emitted: Emitted | None = None
    unconverted: Emitted | None = None
    conversion: Convert | None = None
    parity: Parity | None = None
    latency: Latency | None = None
    masks: Masks | None = None
    sparsity: Sparsity | None = None
    recovered: Recovered | None = None
    levers: dict[str, float] = field(default_factory=dict)
    acceptance: Acceptance | None = None
    chosen: Candidate | None = None
    candidates: list[Candidate] = field(default_factory=list)
    misses: int = 0  # how often the final timing fell short of the goal
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @cached_property
    def baseline(self) -> Emitted:
        """The source, by the same route as the compact model."""
        return self.source.emit(Cut(self.analysis), {})

    @cached_property
    def chunks(self) -> list[list[Feeds]]:
        items = self.samples.fit[:FIT_SAMPLES] if self.samples else []
        return chunked(self.analysis.graph, items)

    @property
    def ranking_chunks(self) -> list[list[Feeds]]:
        return self.chunks[: len(self.chunks) - len(self.weighing_chunks)]

    @property
    def weighing_chunks(self) -> list[list[Feeds]]:
        """The last quarter, unseen by the ranking, on which groups are weighed."""
        count = len(self.chunks) // 4 if self.has_speed_goal else 0
        return self.chunks[len(self.chunks) - count :]

    @cached_property
    def cost(self) -> CostModel:
        pattern, int8 = self.settings.pattern, bool(self.settings.quantize)
        return CostModel(self.analysis, self.lut, self.progress, pattern, int8)

    @cached_property
    def source_ms(self) -> float:
        """As predicted; under int8 the source is still in floats."""
        cost = (
            CostModel(self.analysis, self.lut, self.progress)
            if self.settings.quantize
            else self.cost
        )
        return float(cost.latency({}))

    @cached_property
    def origin(self) -> Origin:
        return self.source.origin()

    def plan(self) -> Plan:
        plan = Plan.of(self.cut, self.refitted, self.origin)
        plan.edits = [*[Bake()] * self.is_baked, *plan.edits, *filter(None, [self.conversion])]
        return plan

    def conversion_of(self, emitted: Emitted, items: Sequence[Feeds]) -> Convert | None:
        if self.settings.quantize:
            return Convert(dtype="int8", ranges=emitted.ranges(items))
        return Convert(dtype="fp16") if self.settings.dtype == "fp16" else None

    def for_timing(self, cut: Cut) -> Emitted:
        """Time does not depend on the weights' values, so nothing is refitted or calibrated."""
        emitted, items = self.source.emit(cut, {}), [self.source.example]
        conversion = self.lut.target and self.conversion_of(emitted, items)
        return emitted.converted(conversion, items) if conversion else emitted

    @property
    def groups(self) -> dict[Group, list[int]]:
        return {group: steps for group, steps in self.legal.items() if isinstance(group, Group)}

    def time(self, cut: Cut, emitted: Emitted, seconds: float) -> Latency:
        """Against the source. With another device's table, a prediction has to do."""
        if (target := self.lut.target) is None:
            before, after = self.source_ms, float(self.cost.latency(self.cost.shares(cut)))
            name, threads = self.lut.fingerprint["target"], int(self.lut.fingerprint["threads"])
            return Latency(
                name, threads, Timing(before), Timing(after), before / after, predicted=True
            )
        dense, small = (
            partial(run, self.source.example)
            for run in (self._run_baseline, target.runner(emitted))
        )
        return time_in_turns(target.name, target.threads, dense, small, seconds, settles=True)

    def close_baseline(self) -> None:
        """Its timing session holds the weights twice more."""
        vars(self).pop("_run_baseline", None)

    @cached_property
    def _run_baseline(self) -> Callable[[Feeds], object]:
        assert self.lut.target is not None
        is_halved = self.settings.dtype == "fp16"
        return self.lut.target.runner(
            self.for_timing(Cut(self.analysis)) if is_halved else self.baseline
        )

    def readers(self, choice: Group | SparseLayer) -> list[Layer]:
        """Whose statistics rank it: its plain layers, thinned out if those would not fit."""
        layers = [Layer(node) for node in choice.consumers if Layer.fits(node)]
        return layers[:: ceil(2 * sum(x.statistics_bytes for x in layers) / WAVE_BYTES) or 1]

    def generator(self, offset: int = 0) -> torch.Generator:
        return torch.Generator(self.settings.device).manual_seed(self.settings.seed + offset)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Counts seconds towards `name`, less those of any stage inside it."""
        start, before = time.perf_counter(), sum(self.seconds.values())
        yield
        release_memory()
        spent = time.perf_counter() - start - (sum(self.seconds.values()) - before)
        self.seconds[name] = self.seconds.get(name, 0) + spent

    def towards(self, goal: Goal) -> Job:
        """A job that shares this one's calibration."""
        job = copy(self)
        job.goal, job.legal = goal, dict(self.legal)
        job.notes, job.seconds = list(self.notes), dict(self.seconds)
        return job

    @property
    def has_speed_goal(self) -> bool:
        return self.goal is not None and self.goal.is_about_time
