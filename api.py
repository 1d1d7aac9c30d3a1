"""The public functions. Only those that need the passes import them, and torch with them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .compiler.analysis import Analysis
from .compiler.cost import Choice
from .compiler.cut import Cut
from .compiler.errors import InputError
from .compiler.goal import Goal
from .compiler.groups import Group
from .compiler.plan import Bake, Plan
from .compiler.progress import Progress
from .compiler.protocols import Target
from .compiler.report import Report
from .compiler.tiles import aligned_steps
from .frontends.opening import InputShapes, Opened, open_model
from .latency import Lut
from .result import Result

if TYPE_CHECKING:
    from torch import nn

    from .passes.job import Job


def analyze(
    model: Any, example_inputs: Any = None, *, input_shapes: InputShapes | None = None
) -> Analysis:
    """Find a model's channel groups, and what pins those that cannot be pruned."""
    return Analysis(open_model(model, example_inputs, input_shapes).source.graph)


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    ratio: float | None = None,
    data: Any = None,
    input_shapes: InputShapes | None = None,
    target: str | Target = "ort-cpu",
    threads: int = 1,
    dtype: str = "fp32",
    lut: Lut | str | Path | None = None,
    align: int | None = None,
    keep: str | Sequence[str] = (),
    keep_gates: bool = False,
    keep_class: bool = False,
    measure: bool = True,
    seed: int = 0,
    progress: bool = False,
) -> Result:
    """Prune a torch module, an `onnx.ModelProto` or an ONNX file to a goal. `model` is not changed.

    Give one of `speedup`, `latency_ms` (both need `data`) and `ratio`. docs/library.md describes
    every argument.
    """
    goal = Goal(speedup, latency_ms, ratio)
    goal.require_data(data)
    if lut and (target, threads, dtype) != ("ort-cpu", 1, "fp32"):
        raise InputError("a latency table fixes the target, threads and dtype; leave those out")
    table = lut if isinstance(lut, Lut) else Lut.load(lut) if lut else Lut(target, threads, dtype)
    _check_alignment(align)

    from .passes.job import Job
    from .passes.pipeline import compile_job

    start = time.perf_counter()
    opened = open_model(model, example_inputs, input_shapes, data, seed)
    read = time.perf_counter()
    analysis = Analysis(opened.source.graph)
    kept = _kept_groups(analysis, keep)
    job = Job(
        opened.source,
        analysis,
        table,
        Cut(analysis),
        goal,
        _legal_steps(analysis, table, align, kept),
        opened.samples,
        kept={node for group in kept for node in group.producers},
        rewrite_gates=not keep_gates,
        keep_class=keep_class,
        measure=measure,
        seed=seed,
        progress=Progress(progress),
        seconds={"read": read - start, "analyze": time.perf_counter() - read},
    )
    return _result(opened, job, compile_job(job))


def compact(
    model: Any,
    example_inputs: Any = None,
    *,
    input_shapes: InputShapes | None = None,
    target: str | Target = "ort-cpu",
    threads: int = 1,
    align: int | None = None,
    keep: str | Sequence[str] = (),
    measure: bool = True,
) -> Result:
    """Remove the channels and heads that masks have made dead. The outputs stay the same."""
    table = Lut(target, threads)
    _check_alignment(align)

    from .passes.job import Job
    from .passes.pipeline import compact_job

    opened = open_model(model, example_inputs, input_shapes, bake=True)
    analysis = Analysis(opened.source.graph)
    legal = _legal_steps(analysis, table, align, _kept_groups(analysis, keep))
    job = Job(opened.source, analysis, table, Cut(analysis), legal=legal, measure=measure)
    return _result(opened, job, compact_job(job), baked=True)


def apply(
    plan: Plan | str | Path,
    model: Any,
    example_inputs: Any = None,
    *,
    structure_only: bool = False,
    input_shapes: InputShapes | None = None,
    target: str | Target = "ort-cpu",
    threads: int = 1,
    measure: bool = False,
) -> Result:
    """Replay a plan. With `structure_only`, slice other weights of the same architecture by it."""
    if not isinstance(plan, Plan):
        plan = Plan.load(plan, structure_only=structure_only)
    if structure_only:
        plan = plan.structure()

    from .passes.job import Job
    from .passes.pipeline import replay_job

    if plan.origin and example_inputs is None and not input_shapes:
        try:
            opened = open_model(model, None, plan.origin.input_shapes, bake=plan.bakes)
        except InputError as error:
            raise InputError(f"the plan does not fit this model: {error}") from error
    else:
        opened = open_model(model, example_inputs, input_shapes, bake=plan.bakes)
    plan.check_origin(opened.source.origin(), structure_only)
    analysis = Analysis(opened.source.graph)
    cut, refitted = plan.resolve(analysis)
    job = Job(
        opened.source,
        analysis,
        Lut(target, threads),
        cut,
        refitted=refitted,
        measure=measure,
    )
    return _result(opened, job, replay_job(job), baked=plan.bakes)


def load(folder: str | Path, fresh_model: nn.Module) -> nn.Module:
    """Rebuild a module that `Result.save` wrote, from an unpruned instance of its architecture."""
    from .frontends.torch.storage import read_module

    return read_module(Path(folder), fresh_model)


def _check_alignment(align: int | None) -> None:
    if align is not None and align < 1:
        raise InputError(f"the alignment must be at least 1, not {align}")


def _kept_groups(analysis: Analysis, keep: str | Sequence[str]) -> set[Group]:
    patterns = [keep] if isinstance(keep, str) else keep
    return {group for pattern in patterns for group in analysis.matching(pattern)}


def _legal_steps(
    analysis: Analysis, lut: Lut, align: int | None, kept: set[Group]
) -> dict[Choice, list[int]]:
    if align is None:
        legal = aligned_steps(analysis, lut)
    else:
        legal = {g: g.legal_steps([(span, align) for span in g.spans]) for g in analysis.prunable}
    return {group: steps for group, steps in legal.items() if len(steps) > 1 and group not in kept}


def _result(opened: Opened, job: Job, report: Report, baked: bool = False) -> Result:
    assert job.emitted is not None
    plan = Plan.of(job.cut, job.refitted, opened.source.origin())
    if baked:
        plan.edits.insert(0, Bake())
    return Result(job.model, plan, report, job.emitted, opened.files)
