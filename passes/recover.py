"""Distils the pruned model from its teachers, and keeps the best weights on the selection split."""

from __future__ import annotations

import hashlib
import time
from collections import defaultdict
from contextlib import nullcontext
from types import CodeType
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..compiler.analysis import Analysis
from ..compiler.cut import Cut, Weights
from ..compiler.execute.batching import chunked
from ..compiler.execute.checkpoints import Checkpoint
from ..compiler.execute.distill import in_order_of
from ..compiler.execute.executor import Executor
from ..compiler.execute.student import Student
from ..compiler.execute.views import Views
from ..compiler.figures import labels_fit
from ..compiler.graph import Array
from ..compiler.recovery import cubic_schedule
from ..compiler.report import Recovered, TeacherErrors
from ..compiler.samples import all_labels
from .job import Job
from .precision import tolerates_rounding

EVALUATIONS, MOST_SELECTION_ITEMS = 6, 256
CHECKPOINT_SECONDS = 60
GRADUAL_SHARE = 0.6  # of the steps; the rest train the final shape
LARGEST_GRADIENT = 1.0


def recover(job: Job) -> None:
    if job.settings.recovery and (job.teachers or not job.cut.is_empty):
        _Run(job).run()


def _identity(option: object) -> object:
    """A function is known by its code, which stays the same from one process to the next."""
    code = getattr(option, "__code__", None)
    if code is None:
        return type(option).__qualname__ if callable(option) else option
    return code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType)]


def _rough_models(job: Job) -> list[Analysis]:
    assert job.samples is not None
    rough, own = [job.analysis] * job.is_rough, job.analysis.graph.inputs
    for teacher in (teacher for teacher in job.teachers if teacher is not job.analysis):
        pairs = list(zip(in_order_of(teacher.graph.inputs, own), own, strict=True))
        items = [{a.name: item[b.name] for a, b in pairs} for item in job.samples.fit]
        rough += [teacher] * tolerates_rounding(teacher, items)
    return rough


class _Run:
    def __init__(self, job: Job) -> None:
        assert job.samples is not None and job.settings.recovery is not None
        self.job, self.recovery, self._graph = job, job.settings.recovery, job.analysis.graph
        self._rank, self._processes = (
            (dist.get_rank(), dist.get_world_size()) if job.is_distributed else (0, 1)
        )
        self._selection = chunked(self._graph, job.samples.held_back[:MOST_SELECTION_ITEMS])
        self._views = Views(self._graph, job.samples, self.recovery, self._processes)
        start = job.folded if self.recovery.gradual else job.refitted
        teachers = job.teachers or [job.analysis]
        self.student = Student(job.cut, start, teachers, self.recovery, _rough_models(job))
        self.optimizer = torch.optim.Adam(self.student.groups(), betas=(0.9, 0.98))
        self._checkpoint = Checkpoint(self.recovery.checkpoints, self._key())
        self._labels = all_labels(item for chunk in self._selection for item in chunk)

    def _key(self) -> str:
        job = self.job
        assert job.samples is not None
        plain = [
            _identity(value) for name, value in vars(self.recovery).items() if name != "checkpoints"
        ]
        parts = [job.origin, job.plan().edits, plain, job.samples.digest, job.settings.seed]
        return hashlib.sha256(
            repr([*parts, job.teacher_origins, self._processes]).encode()
        ).hexdigest()

    def run(self) -> None:
        job, student, steps = self.job, self.student, self.recovery.steps
        before, taught, predicted_before = self._judge(job.refitted)
        classes = student.losses.outputs[0].value.shape[-1:]
        if self._labels is not None and not (
            len(taught) and labels_fit(taught, self._labels, *classes)
        ):
            self._labels = None
        self.done, self.best, self.best_step = 0, before, 0
        self.best_weights: list[Tensor] = []
        self._resume()
        self._train()
        predicted = predicted_before
        if self.best_weights:
            for weight, best in zip(student.weights, self.best_weights, strict=True):
                weight.copy_(best)
            job.refitted = {**job.refitted, **student.compact()}
            predicted = self._judge(job.refitted)[2]
        errors = self._teacher_errors(taught, predicted_before, predicted)
        job.recovered = Recovered(steps, self.best_step, before, self.best, errors)

    def _train(self) -> None:
        job, student, steps = self.job, self.student, self.recovery.steps
        model = (
            DistributedDataParallel(student, find_unused_parameters=True)
            if job.is_distributed
            else student
        )
        saved = time.monotonic()
        for step in job.progress(range(self.done, steps), "Recovering"):
            cut = student.executor.cut = self._cut_at(step + 1)
            self._step(model, step)
            self.done = step + 1
            is_due = self.done % max(steps // EVALUATIONS, 1) == 0 or self.done == steps
            if is_due and cut is job.cut:
                self._keep_if_best()
            if not self._rank and (is_due or time.monotonic() - saved > CHECKPOINT_SECONDS):
                self._checkpoint.save(self._state())
                saved = time.monotonic()

    def _keep_if_best(self) -> None:
        divergence = self._judge({**self.job.refitted, **self.student.compact()})[0]
        if divergence < self.best:
            self.best, self.best_step = divergence, self.done
            self.best_weights = [weight.detach().clone() for weight in self.student.weights]

    def _cut_at(self, step: int) -> Cut:
        job = self.job
        share = cubic_schedule(step, max(round(GRADUAL_SHARE * self.recovery.steps), 1))
        if not self.recovery.gradual or share == 1:
            return job.cut
        removed = []
        for group in job.analysis.prunable:
            order = job.rankings[group].order.ravel() if group in job.rankings else group.units
            leaving = order[job.cut.removed[order]]
            removed.append(leaving[: round(share * len(leaving))])
        return Cut(job.analysis, removed, job.cut.rewrites)

    def _step(self, model: torch.nn.Module, step: int) -> None:
        """Each step has its own seed, so a resumed run repeats an unbroken one."""
        seeds = np.random.SeedSequence([self.job.settings.seed, step, self._rank])
        torch.default_generator.manual_seed(int(seeds.generate_state(1)[0]))
        rate = self.recovery.learning_rate * self.recovery.schedule(
            (step + 0.5) / self.recovery.steps
        )
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        parts = list(self._views.draw(np.random.default_rng(seeds)))
        for index, (inputs, labels) in enumerate(parts, start=1):
            is_shared = isinstance(model, DistributedDataParallel) and index < len(parts)
            waiting = cast(DistributedDataParallel, model).no_sync() if is_shared else nullcontext()
            with torch.enable_grad(), waiting:
                (model(inputs, None if self._labels is None else labels) / len(parts)).backward()
        size = torch.nn.utils.clip_grad_norm_(self.student.parameters(), LARGEST_GRADIENT)
        if size.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.student.reapply_masks()

    def _judge(self, weights: Weights) -> tuple[float, Array, Array]:
        """The divergence on the selection split, and the teachers' and the student's classes."""
        losses, total, classes = self.student.losses, 0.0, [torch.zeros(2, 0).long()]
        executor = Executor(self.job.analysis, losses.wanted, self.job.cut, weights)
        for chunk in self._selection:
            frame = executor.start(chunk)
            taught = losses.teach(list(frame.tensors.values()))
            for output, rows, targets in losses.rows(executor.finish(frame), taught):
                target = torch.stack(targets).mean(0)
                total += float(output.divergence(target, rows).mean()) * len(chunk)
                if output is losses.outputs[0] and output.kind != "features":
                    classes.append(torch.stack([target.argmax(-1), rows.argmax(-1)]))
        theirs, own = torch.cat(classes, 1).numpy(force=True)
        return total / sum(map(len, self._selection)), theirs, own

    def _teacher_errors(self, taught: Array, before: Array, after: Array) -> TeacherErrors | None:
        if self._labels is None:
            return None
        wrong = (taught != self._labels) & (self._labels >= 0)
        right_before, right_after = (
            int((own == self._labels)[wrong].sum()) for own in (before, after)
        )
        return TeacherErrors(
            int(wrong.sum()), right_before, right_after, int((after == taught)[wrong].sum())
        )

    def _state(self) -> dict[str, Tensor]:
        progress = torch.tensor([self.done, self.best, self.best_step], dtype=torch.float64)
        state = {"progress": progress, **self.student.state_dict(prefix="student/")}
        state |= {f"best/{index}": weight for index, weight in enumerate(self.best_weights)}
        moments = self.optimizer.state_dict()["state"].items()
        return state | {f"adam/{i}/{name}": t for i, own in moments for name, t in own.items()}

    def _resume(self) -> None:
        if not (state := self._checkpoint.load()):
            return
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in state.items():
            folder, _, leaf = name.rpartition("/")
            parts[folder][leaf] = tensor
        done, self.best, best_step = state["progress"].tolist()
        self.done, self.best_step = int(done), int(best_step)
        self.student.load_state_dict(parts["student"])
        self.best_weights = [parts["best"][str(index)] for index in range(len(parts["best"]))]
        moments = {int(name[5:]): own for name, own in parts.items() if name.startswith("adam/")}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.job.notes.append(f"Recovery went on from step {self.done} of its checkpoint.")
