"""The public face of training: distillation, and gradual pruning in the user's own loop."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .api import analyze, apply, result_of
from .compiler.analysis import Analysis
from .compiler.cut import Cut
from .compiler.errors import InputError
from .compiler.goal import Goal
from .compiler.graph import Array, Value
from .compiler.plan import Plan
from .compiler.progress import Progress
from .compiler.ranking import Ranking
from .compiler.recovery import Recovery, cubic_schedule
from .compiler.samples import Data, as_array
from .compiler.settings import Settings
from .frontends.opening import InputShapes, open_model
from .latency import Lut
from .passes.job import Job
from .passes.magnitude import magnitudes
from .passes.pipeline import recover_job
from .passes.sparsity import existing_marks
from .result import Result


def recover(
    student: Any,
    teacher: Any,
    data: Any,
    example_inputs: Any = None,
    *,
    input_shapes: InputShapes | None = None,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = False,
    **options: Any,
) -> Result:
    """Distil `student` from a teacher, or a list of them. The options are `Recovery`'s fields.

    The student is any model with the teacher's outputs, or the result or plan of compiling the
    first teacher. No model is changed.
    """
    teachers = list(teacher) if isinstance(teacher, list | tuple) else [teacher]
    if not teachers:
        raise InputError("give at least one teacher")
    plan = _plan_of(student)
    with _processes(device) as device:
        settings = Settings(device=device, measure=False, recovery=Recovery(**options), seed=seed)
        batches, bakes = Data(data, None, seed, settings.demand), bool(plan and plan.bakes)
        opened = open_model(
            teachers[0] if plan else student, example_inputs, input_shapes, batches, bake=bakes
        )
        analysis = Analysis(opened.source.graph)
        job = Job(
            opened.source, analysis, Lut(), Cut(analysis), samples=opened.samples, settings=settings
        )
        if plan:
            plan.check_origin(job.origin, structure_only=False)
            if plan.conversion and plan.conversion.dtype == "int8":
                raise InputError(
                    "recovery comes before int8: compile with --recover and --quantize"
                )
            job.cut, job.refitted = plan.resolve(analysis)
            job.conversion, job.is_baked, job.teachers = plan.conversion, bakes, [analysis]
        else:
            job.cut = job.cut.including(dict.fromkeys(existing_marks(job), 0))
        # A plan does not tell what its gates, heads and patterns changed from what a refit did.
        is_sliced = not (job.cut.gates or job.cut.heads or job.cut.sparse)
        job.folded, example = {} if is_sliced else job.refitted, opened.source.example
        for other in teachers[bool(plan) :]:
            own = open_model(other, example if len(example) > 1 else tuple(example.values()), None)
            job.teachers.append(Analysis(own.source.graph))
            job.teacher_origins.append(own.source.origin())
            opened.files = [*opened.files, *own.files]
        job.is_distributed = dist.is_initialized()
        job.progress = Progress(progress and is_first_process())
        recover_job(job)
    return result_of(opened, job)


def _plan_of(student: Any) -> Plan | None:
    if isinstance(student, str | Path) and Path(student).suffix.lower() == ".json":
        return Plan.load(student)
    return (
        student.plan
        if isinstance(student, Result)
        else student
        if isinstance(student, Plan)
        else None
    )


def is_first_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def _processes(device: str) -> Iterator[str]:
    """Joins the processes that torchrun started, and gives each its own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield device
        return
    dist.init_process_group("nccl" if device.startswith("cuda") else "gloo")
    try:
        yield f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device
    finally:
        dist.destroy_process_group()


class GradualPruning:
    """Masks a module's weakest channels and heads on the cubic schedule, while you train it.

    Call `step` after every optimiser step. This changes the module's weights in place.
    """

    def __init__(
        self, model: nn.Module, example_inputs: Any, *, ratio: float, steps: int, align: int = 1
    ) -> None:
        Goal(ratio=ratio), Settings(align), Recovery(steps)  # these refuse what makes no sense
        self._model, self._example, self._ratio, self._steps = model, example_inputs, ratio, steps
        self._analysis = analysis = analyze(model, example_inputs)
        # A zero still counts in a norm's statistics, so there a mask is not what removal gives.
        groups = (g for g in analysis.prunable if not analysis.labels.in_statistic[g.units].any())
        self._legal = {g: g.steps_aligned_to(align) for g in groups}
        self._cut, self._done = Cut(analysis), 0
        self._masks: list[tuple[str, int, Array]] = []

    @property
    def ratio(self) -> float:
        """The share of each group that the schedule has reached."""
        return cubic_schedule(self._done, self._steps, self._ratio)

    def _tensor(self, name: str) -> torch.Tensor:
        path, _, leaf = name.rpartition(".")
        tensor: torch.Tensor = getattr(self._model.get_submodule(path), leaf)
        return tensor

    def _weight(self, value: Value) -> Array:
        return as_array(self._tensor(value.name))

    @torch.no_grad()
    def step(self) -> None:
        self._done += 1
        kept = {group: group.steps_at(self.ratio, legal) for group, legal in self._legal.items()}
        if any(self._cut.width(g) * g.steps != n * g.width for g, n in kept.items()):
            scores = magnitudes(self._analysis, self._weight)
            scores[self._cut.removed] = -1
            removed = (Ranking.of_scores(group, scores).removed(n) for group, n in kept.items())
            self._cut = cut = Cut(self._analysis, removed)
            self._masks = [
                (value.name, axis.dim, cut.gone(axis).nonzero()[0])
                for value in self._analysis.graph.constants
                for axis in value.axes()
                if value.rank > 1 and cut.kept(axis) is not None
            ]
        for name, dim, positions in self._masks:
            weight = self._tensor(name)
            weight.index_fill_(dim, torch.as_tensor(positions, device=weight.device), 0)

    def finish(self) -> Result:
        """The masks as shapes."""
        return apply(Plan.of(self._cut, {}, None), self._model, self._example)
