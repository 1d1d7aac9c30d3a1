"""The state that the passes of one compile share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial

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
    rewrite_gates: bool = True
    keep_class: bool = False
    measure: bool = True
    seed: int = 0
    progress: Progress = field(default_factory=Progress)

    # What the passes leave, in their order.
    statistics: Statistics = field(default_factory=Statistics)
    rankings: dict[Choice, Ranking] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    folded: Weights = field(default_factory=dict)  # the removed gates' means, without a refit
    refitted: Weights = field(default_factory=dict)
    quality: Quality | None = None
    emitted: Emitted | None = None
    model: object = None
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
        runs = (
            partial(target.runner(model), self.source.example) for model in (self.baseline, emitted)
        )
        return time_in_turns(target.name, target.threads, next(runs), next(runs), seconds)

    @property
    def has_speed_goal(self) -> bool:
        return self.goal is not None and self.goal.ratio is None
