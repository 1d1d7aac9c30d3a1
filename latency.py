"""The public face of the cost model: predicting, profiling and timing. ONNX needs no torch here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .compiler import lut
from .compiler.analysis import Analysis, is_named
from .compiler.barriers import Barrier
from .compiler.cost import CostModel
from .compiler.counts import count_macs
from .compiler.cut import Cut
from .compiler.errors import InputError
from .compiler.graph import Feeds, Node
from .compiler.plan import Plan
from .compiler.progress import Progress
from .compiler.protocols import Source, Target
from .compiler.report import Latency
from .compiler.samples import name_inputs
from .compiler.sparsity import Pattern
from .compiler.timing import time_in_turns
from .frontends.opening import InputShapes, open_model
from .frontends.targets.registry import find_target

BENCH_TURNS = 20_000


@dataclass(frozen=True)
class LayerTime:
    """A layer with the ops that the runtime fuses into it."""

    name: str
    ops: list[str]
    macs: int
    milliseconds: float
    estimated: bool  # by a stand-in, as the op itself cannot be rebuilt


@dataclass(frozen=True)
class BarrierCost:
    """`splits` names the layers before and after it, which could otherwise run as one region."""

    name: str
    kind: str
    variant: str | None
    splits: list[str]
    passes: int
    bytes: int
    macs_share: float
    time_share: float | None


class Lut(lut.Lut):
    """A target's measured kernel times."""

    def __init__(
        self, target: str | Target = "ort-cpu", threads: int = 1, dtype: str = "fp32"
    ) -> None:
        super().__init__(find_target(target, threads, dtype))

    def predict(
        self,
        model: Any,
        example_inputs: Any = None,
        *,
        input_shapes: InputShapes | None = None,
        plan: Plan | None = None,
        without: str | Sequence[str] = (),
    ) -> float:
        """Milliseconds for a model, as it is or after `plan`, less the blocks in `without`."""
        bake = plan is not None and plan.bakes
        analysis = Analysis(open_model(model, example_inputs, input_shapes, bake=bake).source.graph)
        if plan is None:
            times = self.region_times(analysis)
        else:
            cost = CostModel(analysis, self, Progress())
            shares = cost.shares(plan.resolve(analysis)[0])
            times = {price.region: float(price.at(shares)) for price in cost.prices}
        gone = _named_nodes(analysis, [without] if isinstance(without, str) else without)
        return sum(time for region, time in times.items() if region.nodes[0] not in gone)

    def profile(
        self,
        model: Any,
        example_inputs: Any = None,
        *,
        input_shapes: InputShapes | None = None,
        sparsity: str | None = None,
        quantize: str | None = None,
        progress: bool = False,
    ) -> list[LayerTime]:
        """Measure all that a compile of this model needs, and return its time by layer."""
        analysis = Analysis(open_model(model, example_inputs, input_shapes).source.graph)
        whole, pattern = Cut(analysis), Pattern.parse(sparsity) if sparsity else None
        cost = CostModel(analysis, self, Progress(progress), pattern)
        if quantize:  # its speedup is over the source in floats, so a compile needs both
            cost = CostModel(analysis, self, Progress(progress), pattern, int8=True)
        return [
            LayerTime(
                price.region.nodes[0].name,
                list(dict.fromkeys(node.source_op for node in price.region.nodes)),
                count_macs(whole, price.region.nodes),
                float(price.at({})),
                price.region.is_estimated,
            )
            for price in cost.prices
        ]


def _named_nodes(analysis: Analysis, patterns: Sequence[str]) -> set[Node]:
    found: set[Node] = set()
    for pattern in patterns:
        nodes = {node for node in analysis.graph.nodes if is_named(node.name, pattern)}
        nodes.update(n for b in analysis.barriers if is_named(b.name, pattern) for n in b.nodes)
        if not nodes:
            raise InputError(f"'{pattern}' matches no layer")
        found |= nodes
    return found


def barrier_costs(analysis: Analysis, table: lut.Lut | None = None) -> list[BarrierCost]:
    """Shares of time are measured only if a table is given."""
    whole = Cut(analysis)
    times = table.region_times(analysis) if table and analysis.barriers else {}
    macs, total = count_macs(whole) or 1, sum(times.values())
    return [
        BarrierCost(
            barrier.name,
            barrier.kind,
            barrier.variant,
            _layers_around(analysis, barrier),
            barrier.passes,
            barrier.passes * barrier.features.size * _element_bytes(barrier),
            count_macs(whole, barrier.nodes) / macs,
            sum(t for r, t in times.items() if r.nodes[0] in barrier.nodes) / total
            if times
            else None,
        )
        for barrier in analysis.barriers
    ]


def _element_bytes(barrier: Barrier) -> int:
    return int(np.dtype(barrier.features.dtype.replace("bfloat", "float")).itemsize)


def _layers_around(analysis: Analysis, barrier: Barrier) -> list[str]:
    def first_layer(node: Node | None, onwards: Callable[[Node], Node | None]) -> list[str]:
        while node is not None and node.op not in ("conv", "linear"):
            node = onwards(node)
        return [node.name] if node else []

    def before(node: Node) -> Node | None:
        return next((value.producer for value in node.inputs if value.varies), None)

    def after(node: Node) -> Node | None:
        return next(iter(analysis.graph.readers[node.output]), None)

    return first_layer(barrier.features.producer, before) + first_layer(
        after(barrier.nodes[-1]), after
    )


def bench(
    model: Any,
    other: Any = None,
    example_inputs: Any = None,
    *,
    input_shapes: InputShapes | None = None,
    target: str | Target = "ort-cpu",
    threads: int = 1,
    dtype: str = "fp32",
    seconds: float = 10.0,
    preprocess: Callable[[], Any] | None = None,
) -> Latency:
    """Time two models in turns, on the same inputs. `preprocess` makes them in each timed run."""
    runtime = find_target(target, threads, dtype)
    if dtype != "fp32" and runtime.name.startswith("ort-"):
        raise InputError(f"{runtime.name} runs a model in its own types; leave out --dtype")
    first = open_model(model, preprocess() if preprocess else example_inputs, input_shapes).source
    names, example = list(first.example), first.example
    second = None
    if other is not None:
        is_named = isinstance(example_inputs, dict) or len(names) > 1
        try:
            second = open_model(
                other, example if is_named else tuple(example.values()), None
            ).source
        except InputError as error:
            raise InputError(f"the second model: {error}") from error

    def timed(source: Source) -> Callable[[], object]:
        run = runtime.runner(source.emit(Cut(Analysis(source.graph)), {}))
        if preprocess is None:
            return partial(run, source.example)

        def prepared() -> Feeds:
            made = name_inputs(preprocess(), names)
            return source.example | (
                made if len(names) > 1 else dict(zip(source.example, made.values(), strict=True))
            )

        return lambda: run(prepared())

    before = timed(first)
    after = timed(second) if second else before
    return time_in_turns(runtime.name, runtime.threads, before, after, seconds, BENCH_TURNS)
