"""The state that the passes of one compile share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from ..compiler.analysis import Analysis
from ..compiler.cost import CostModel
from ..compiler.cut import Cut, Weights
from ..compiler.execute.batching import chunked
from ..compiler.execute.moments import Statistics
from ..compiler.goal import Goal
from ..compiler.graph import Feeds
from ..compiler.groups import Group
from ..compiler.progress import Progress
from ..compiler.protocols import Emitted, Source, Target
from ..compiler.report import Latency, Masks, Parity, Quality
from ..compiler.samples import Samples
from ..compiler.search import Ranking


@dataclass
class Job:
    source: Source
    analysis: Analysis
    target: Target
    cut: Cut
    goal: Goal | None = None
    # The steps that each group may keep; only groups that have a choice are in it.
    legal: dict[Group, list[int]] = field(default_factory=dict)
    samples: Samples | None = None
    keep_class: bool = False
    measure: bool = True
    seed: int = 0
    progress: Progress = field(default_factory=Progress)

    # What the passes leave, in their order.
    cost: CostModel | None = None
    statistics: Statistics = field(default_factory=Statistics)
    rankings: dict[Group, Ranking] = field(default_factory=dict)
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
    def has_speed_goal(self) -> bool:
        return self.goal is not None and self.goal.ratio is None
