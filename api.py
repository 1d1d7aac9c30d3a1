"""The public functions. Only those that need the passes import them, and torch with them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from .compiler.analysis import Analysis
from .compiler.cost import Choice
from .compiler.cut import Cut
from .compiler.errors import InputError
from .compiler.goal import Goal
from .compiler.groups import Group
from .compiler.limits import Limits
from .compiler.plan import Plan
from .compiler.progress import Progress
from .compiler.protocols import Target
from .compiler.recovery import Recovery
from .compiler.samples import Data
from .compiler.settings import Settings
from .compiler.sparsity import Pattern
from .compiler.tiles import aligned_steps
from .frontends.opening import InputShapes, Opened, open_model
from .latency import Lut
from .result import Result

if TYPE_CHECKING:
    from torch import nn

    from .passes.job import Job


class Options(TypedDict, total=False):
    """What `compile` and `frontier` take besides a goal."""

    data: Any
    input_shapes: InputShapes | None
    target: str | Target
    threads: int
    dtype: str
    lut: Lut | str | Path | None
    align: int | None
    criterion: str | None
    device: str
    keep: str | Sequence[str]
    keep_gates: bool
    keep_class: bool
    sparsity: str | None
    quantize: str | None
    recover: int | Recovery | None
    max_drop: float | None
    min_recall: Mapping[int, float]
    at_least: Mapping[str, float]
    at_most: Mapping[str, float]
    evaluate: Callable[[Any], Mapping[str, float]] | None
    test_data: Any
    measure: bool
    seed: int
    progress: bool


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
    **options: Unpack[Options],
) -> Result:
    """Prune a torch module, an `onnx.ModelProto` or an ONNX file to a goal. `model` is not changed.

    Give one of `speedup`, `latency_ms` and `ratio`, or else a quality gate, `sparsity` or
    `quantize`. docs/library.md describes every argument.
    """
    return _compile(model, example_inputs, [Goal(speedup, latency_ms, ratio)], **options)[0]


def frontier(
    model: Any, example_inputs: Any = None, *, speedups: Sequence[float], **options: Unpack[Options]
) -> list[Result]:
    """A result for each of several speedups, from one calibration. Takes `compile`'s options."""
    if not speedups:
        raise InputError("give at least one speedup")
    return _compile(model, example_inputs, [Goal(speedup) for speedup in speedups], **options)


def settings_of(
    sparsity: str | None = None, recover: int | Recovery | None = None, **options: Any
) -> Settings:
    """From the options that are no part of the model, the data or the target."""
    gates = {f.name: options.pop(f.name) for f in fields(Limits) if f.name in options}
    return Settings(
        limits=Limits(**gates),
        pattern=None if sparsity is None else Pattern.parse(sparsity),
        recovery=Recovery(recover) if isinstance(recover, int) and recover else recover or None,
        **options,
    )


def _compile(
    model: Any,
    example_inputs: Any,
    goals: list[Goal],
    *,
    data: Any = None,
    test_data: Any = None,
    input_shapes: InputShapes | None = None,
    target: str | Target = "ort-cpu",
    threads: int = 1,
    lut: Lut | str | Path | None = None,
    keep: str | Sequence[str] = (),
    progress: bool = False,
    **others: Any,
) -> list[Result]:
    settings = settings_of(**others)
    goals = [settings.settled(goal, data is not None) for goal in goals]
    hardest = max(goals, key=lambda goal: goal.speedup or 0)
    if test_data is not None and not settings.limits:
        raise InputError("test data serves a quality gate; add one, such as --max-drop")
    if lut and ((target, threads) != ("ort-cpu", 1) or settings.dtype == "bf16"):
        raise InputError("a latency table fixes the target, threads and dtype; leave those out")
    table = (
        lut
        if isinstance(lut, Lut)
        else Lut.load(lut)
        if lut
        else Lut(target, threads, settings.dtype)
    )
    if settings.quantize and table.fingerprint["target"].startswith("torch-"):
        raise InputError("int8 models run on ONNX Runtime; choose an ort- target")
    if settings.recovery and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("compile in one process, then run `secateur recover` under torchrun")

    from .passes.job import Job
    from .passes.pipeline import compile_jobs

    start = time.perf_counter()
    batches = None if data is None else Data(data, test_data, settings.seed, settings.demand)
    opened = open_model(model, example_inputs, input_shapes, batches)
    read = time.perf_counter()
    analysis = Analysis(opened.source.graph)
    kept = _kept_groups(analysis, keep)
    job = Job(
        opened.source,
        analysis,
        table,
        Cut(analysis),
        hardest,
        {} if hardest == Goal() else _legal_steps(analysis, table, settings.align, kept),
        opened.samples,
        kept={node for group in kept for node in group.producers},
        settings=settings,
        progress=Progress(progress),
        seconds={"read": read - start, "analyze": time.perf_counter() - read},
    )
    return [result_of(opened, finished) for finished in compile_jobs(job, goals)]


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
    table, settings = Lut(target, threads), Settings(align, measure=measure)

    from .passes.job import Job
    from .passes.pipeline import compact_job

    opened = open_model(model, example_inputs, input_shapes, bake=True)
    analysis = Analysis(opened.source.graph)
    legal = _legal_steps(analysis, table, align, _kept_groups(analysis, keep))
    job = Job(
        opened.source, analysis, table, Cut(analysis), legal=legal, settings=settings, is_baked=True
    )
    compact_job(job)
    return result_of(opened, job)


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
        conversion=plan.conversion,
        settings=Settings(measure=measure),
        is_baked=plan.bakes,
    )
    replay_job(job)
    return result_of(opened, job)


def load(folder: str | Path, fresh_model: nn.Module) -> nn.Module:
    """Rebuild a module that `Result.save` wrote, from an unpruned instance of its architecture."""
    from .frontends.torch.storage import read_module

    return read_module(Path(folder), fresh_model)


def _kept_groups(analysis: Analysis, keep: str | Sequence[str]) -> set[Group]:
    patterns = [keep] if isinstance(keep, str) else keep
    return {group for pattern in patterns for group in analysis.matching(pattern)}


def _legal_steps(
    analysis: Analysis, lut: Lut, align: int | None, kept: set[Group]
) -> dict[Choice, list[int]]:
    if align is None:
        legal = aligned_steps(analysis, lut)
    else:
        legal = {g: g.steps_aligned_to(align) for g in analysis.prunable}
    return {group: steps for group, steps in legal.items() if len(steps) > 1 and group not in kept}


def result_of(opened: Opened, job: Job) -> Result:
    from .passes.pipeline import report

    assert job.emitted is not None
    made = job.emitted.model, job.plan(), report(job), job.emitted, opened.files
    return Result(*made, job.analysis, job.lut, job.chosen, job.candidates)
