"""The state that the passes of one compile share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from ..compiler.analysis import Analysis
from ..compiler.cost import Choice, CostModel
from ..compiler.cut import Cut, Weights
from ..compiler.execute.batching import chunked
from ..compiler.execute.moments import Statistics
from ..compiler.goal import Goal
from ..compiler.graph import Feeds, Node
from ..compiler.groups import Group
from ..compiler.lut import Lut
from ..compiler.progress import Progress
from ..compiler.protocols import Emitted, Source
from ..compiler.report import Latency, Masks, Parity, Quality, Rewrite, Timing
from ..compiler.samples import Samples
from ..compiler.search import Ranking
from ..compiler.settings import Settings
from ..compiler.timing import time_in_turns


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

    # What the passes leave, in their order.
    statistics: Statistics = field(default_factory=Statistics)
    rankings: dict[Choice, Ranking] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    folded: Weights = field(default_factory=dict)  # gates' means and turned heads, unrefitted
    refitted: Weights = field(default_factory=dict)
    quality: Quality | None = None
    emitted: Emitted | None = None
    parity: Parity | None = None
    latency: Latency | None = None
    masks: Masks | None = None
    misses: int = 0  # how often the final timing fell short of the goal
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @cached_property
    def baseline(self) -> Emitted:
        """The source, by the same route as the compact model."""
        return self.source.emit(Cut(self.analysis), {})

    @cached_property
    def chunks(self) -> list[list[Feeds]]:
        return chunked(self.analysis.graph, self.samples.fit) if self.samples else []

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
        return CostModel(self.analysis, self.lut, self.progress)

    @property
    def groups(self) -> dict[Group, list[int]]:
        return {group: steps for group, steps in self.legal.items() if isinstance(group, Group)}

    def time(self, cut: Cut, emitted: Emitted, seconds: float) -> Latency:
        """Against the source. With another device's table, a prediction has to do."""
        if (target := self.lut.target) is None:
            before, after = (
                float(self.cost.latency(shares)) for shares in ({}, self.cost.shares(cut))
            )
            name, threads = self.lut.fingerprint["target"], int(self.lut.fingerprint["threads"])
            return Latency(
                name, threads, Timing(before), Timing(after), before / after, predicted=True
            )
        dense, small = (
            partial(run, self.source.example)
            for run in (self._run_baseline, target.runner(emitted))
        )
        return time_in_turns(target.name, target.threads, dense, small, seconds, settles=True)

    @cached_property
    def _run_baseline(self) -> Callable[[Feeds], object]:
        assert self.lut.target is not None
        return self.lut.target.runner(self.baseline)

    def generator(self, offset: int = 0) -> torch.Generator:
        return torch.Generator(self.settings.device).manual_seed(self.settings.seed + offset)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Counts seconds towards `name`, less those of any stage inside it."""
        start, before = time.perf_counter(), sum(self.seconds.values())
        yield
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
        return self.goal is not None and self.goal.ratio is None
