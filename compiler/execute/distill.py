"""The losses by which a student learns from its teachers."""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..analysis import Analysis
from ..cut import Cut
from ..errors import InputError
from ..graph import Value
from ..recovery import Recovery
from .executor import Executor, Frame
from .gradients import Gradients
from .matching import Matching, Tensors, relative_error
from .outputs import SQUARED_SHARE_OF_SCORES, Output, temperature_for


def soft_loss(
    student: Tensor, teachers: Sequence[Tensor], temperature: float | None, cap: float | None
) -> Tensor:
    """KL from the teachers' mean distribution, times T squared, averaged over the batch."""
    heat = temperature or temperature_for(teachers[0])
    target = torch.stack([(logits / heat).softmax(-1) for logits in teachers]).mean(0)
    if cap is not None:
        top, even = target.amax(-1, keepdim=True), 1 / target.shape[-1]
        smoothing = ((top - cap) / (top - even).clamp_min(1e-12)).clamp(0, 1)
        target = target * (1 - smoothing) + even * smoothing
    guess = (student / heat).log_softmax(-1)
    return (F.kl_div(guess, target, reduction="none") * heat**2).sum(-1).mean()


def in_order_of(theirs: list[Value], own: list[Value]) -> list[Value]:
    """A teacher's inputs or outputs in the student's order: by name if they share all of them."""
    named = {value.name: value for value in theirs}
    return [named[v.name] for v in own] if named.keys() == {v.name for v in own} else theirs


class Distillation(nn.Module):
    """The first teacher is the one whose insides are matched."""

    def __init__(
        self, cut: Cut, teachers: Sequence[Analysis], recovery: Recovery, rough: Container[Analysis]
    ) -> None:
        super().__init__()
        self._cut, self._recovery, graph = cut, recovery, cut.analysis.graph
        self.outputs = [Output.of(graph, value) for value in graph.observed]
        for teacher in teachers:
            theirs = [value.shape for value in in_order_of(teacher.graph.observed, graph.observed)]
            own = [value.shape for value in graph.observed]
            if theirs != own:
                raise InputError(f"the teacher's outputs have shapes {theirs}, the student's {own}")
        self.matching = matching = Matching(cut, teachers[0], recovery)
        masks = [v for v in graph.inputs if not v.is_float]
        self.wanted = [*graph.observed, *masks, *matching.student_taps]
        self._generator = torch.Generator(torch.get_default_device())
        self._first = Gradients(
            teachers[0],
            matching.weighted,
            matching.teacher_taps,
            self._generator,
            teachers[0] in rough,
        )
        others = (Executor(t, t.graph.observed, rough=t in rough) for t in teachers[1:])
        self._teachers = [self._first.executor, *others]
        self._exact_teachers = [Executor(t, t.graph.observed) for t in teachers]

    def _frame(self, teacher: Executor, inputs: Sequence[Tensor]) -> Frame:
        names = in_order_of(teacher.analysis.graph.inputs, self._cut.analysis.graph.inputs)
        return Frame(dict(zip(names, inputs, strict=True)))

    @torch.no_grad()
    def teach(
        self, inputs: Sequence[Tensor], teachers: Sequence[Executor] | None = None
    ) -> list[Tensors]:
        """By default all teachers' outputs, with nothing rounded."""
        teachers = self._exact_teachers if teachers is None else teachers
        return [teacher.finish(self._frame(teacher, inputs)) for teacher in teachers]

    def rows(
        self, student: Tensors, taught: list[Tensors]
    ) -> list[tuple[Output, Tensor, list[Tensor]]]:
        """For each output, the student's rows and each teacher's."""
        found = []
        for index, output in enumerate(self.outputs):
            targets = []
            for teacher, tensors in zip(self._teachers, taught, strict=True):
                graph = teacher.analysis.graph
                theirs = Output.of(
                    graph, in_order_of(graph.observed, self._cut.analysis.graph.observed)[index]
                )
                kind = output.kind if "features" in (output.kind, theirs.kind) else theirs.kind
                seen = {**student, output.value: tensors[theirs.value]}
                targets.append(Output(output.value, kind, output.mask).rows(seen))
            found.append((output, output.rows(student), targets))
        return found

    def forward(
        self, executor: Executor, inputs: Sequence[Tensor], labels: Tensor | None
    ) -> Tensor:
        # Drawn from the generator that each step seeds, which a GPU does not share.
        self._generator.manual_seed(int(torch.randint(2**31, (), device="cpu")))
        first, slopes = self._first.of(self._frame(self._first.executor, inputs))
        recovery, taught = self._recovery, [first, *self.teach(inputs, self._teachers[1:])]
        graph = executor.analysis.graph
        student = executor.finish(Frame(dict(zip(graph.inputs, inputs, strict=True))))
        loss = torch.zeros(())
        for output, rows, targets in self.rows(student, taught):
            error = relative_error(rows, torch.stack(targets).mean(0))
            if output.kind == "features":
                loss = loss + error
                continue
            soft = soft_loss(rows, targets, recovery.temperature, recovery.confidence_cap)
            if labels is not None:
                classes = labels.where((labels >= 0) & (labels < rows.shape[1]), -100)
                hard = F.cross_entropy(rows, classes, reduction="none").mean()
                soft, labels = soft.lerp(hard, recovery.alpha), None
            loss = loss + soft + SQUARED_SHARE_OF_SCORES * error
        inner: Tensor = self.matching(executor, student, self._first.executor, first, slopes)
        return loss + inner
