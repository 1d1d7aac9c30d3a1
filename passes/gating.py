"""Finds the most pruning that keeps the quality gates, by finishing and scoring candidates."""

from __future__ import annotations

from collections.abc import Callable
from math import log2

import numpy as np

from ..compiler.candidates import Candidate, Manifest, versions
from ..compiler.errors import GateError, InputError
from ..compiler.goal import Goal
from ..compiler.protocols import Emitted
from ..compiler.report import Acceptance, Figure
from ..compiler.samples import all_labels
from .job import Job
from .scoring import Scorer
from .widths import narrowest_share, predicted_share

MOST_CANDIDATES, NEAREST_CANDIDATES = 7, 3
# The search ends within this of the gate: as a ratio, or in doublings of the speed.
RATIO_RESOLUTION, SPEED_RESOLUTION = 0.04, 0.13

FEWEST_OF_A_CLASS, MOST_OF_A_CLASS = 5, 100
MISFIT = "the labels are not what the original predicts, or not numbered as its classes are"

Finish = Callable[[Job], Job]


class Gating:
    def __init__(self, job: Job) -> None:
        """Scores the original, so that a hopeless gate is refused before any long work."""
        assert job.samples is not None
        self._job, self._limits, self._samples = job, job.settings.limits, job.samples
        self._original = job.baseline.predictor()
        self._scorer = Scorer(job.analysis.graph, self._original, job.samples.held_back)
        self._candidates: list[Candidate] = []
        self._check_class_sizes()
        figures = self._figures(job.baseline, self._scorer.figures(None))
        if self._scorer.ignores_labels and self._limits.min_recall:
            raise InputError(f"a recall cannot be measured: {MISFIT}")
        if broken := self._limits.broken(figures):
            raise GateError(f"the original model does not pass: {'; '.join(broken)}", [])

    def _check_class_sizes(self) -> None:
        """A recall of R means little unless one miss could be afforded."""
        labels = all_labels(self._samples.held_back)
        for label, recall in self._limits.min_recall.items() if labels is not None else ():
            needed = min(max(round(1 / max(1 - recall, 1e-9)), FEWEST_OF_A_CLASS), MOST_OF_A_CLASS)
            if (count := np.count_nonzero(labels == label)) < needed:
                raise InputError(
                    f"a recall of {recall:g} needs {needed} samples of class {label} in the "
                    f"selection split, which is a quarter or more of the data; it has {count}"
                )

    def _figures(self, emitted: Emitted, figures: dict[str, Figure]) -> dict[str, Figure]:
        if evaluate := self._limits.evaluate:
            own = evaluate(emitted.onnx() if self._job.settings.quantize else emitted.model)
            if not hasattr(own, "items"):
                raise InputError(
                    f"`evaluate` must return a dict of figures, not {type(own).__name__}"
                )
            if taken := own.keys() & self._limits.reserved:
                raise InputError(f"`evaluate` returns '{taken.pop()}', which another gate bounds")
            figures |= {name: Figure(float(value)) for name, value in own.items()}
        return figures

    def _passes(self, job: Job) -> bool:
        assert job.emitted is not None
        with job.stage("judge_gates"):
            figures = self._figures(job.emitted, self._scorer.figures(job.emitted.predictor()))
        plan, latency = job.plan(), job.latency
        manifest = Manifest(
            source=job.origin,
            plan_sha256=plan.digest(),
            data_sha256=self._samples.digest,
            seed=job.settings.seed,
            target=job.lut.fingerprint,
            versions=versions(),
            limits=str(self._limits),
            speedup=latency.speedup if latency else None,
            speedup_is_predicted=bool(latency and latency.predicted),
            figures=figures,
            broken=self._limits.broken(figures),
        )
        job.chosen = Candidate(manifest, plan)
        self._candidates.append(job.chosen)
        self._job.seconds = job.seconds
        return not manifest.broken

    def search(self, goal: Goal, finish: Finish) -> Job:
        """A speed goal is a promise, so weaker candidates are then only shown."""
        best: Job | None
        job, self._candidates = self._job, []
        if goal.share is not None:
            strongest = -log2(narrowest_share(job))
            best = self._bisect(finish, _faster, min(1, strongest), strongest, SPEED_RESOLUTION)
        elif goal.ratio is not None:
            best = self._bisect(finish, _thinner, goal.ratio, goal.ratio, RATIO_RESOLUTION)
        elif not self._passes(best := finish(job.towards(goal))):
            failed = -log2(predicted_share(job, best.cut))
            self._bisect(finish, _faster, failed / 2, failed, SPEED_RESOLUTION, NEAREST_CANDIDATES)
            best = None
        if best is None:
            raise self._refusal(goal)
        if goal.ratio is not None and best.goal != goal and best.goal:
            best.notes.append(f"The gates made the ratio back off to {best.goal.ratio:.2f}.")
        self._accept(best)
        return best

    def _bisect(
        self,
        finish: Finish,
        goal_at: Callable[[float], Goal],
        strength: float,
        strongest: float,
        resolution: float,
        most: int = MOST_CANDIDATES,
    ) -> Job | None:
        best, passing, failing = None, 0.0, None
        for _ in range(most):
            job = finish(self._job.towards(goal_at(strength)))
            if self._passes(job):
                passing, best = strength, job if _is_better(job, best) else best
            else:
                failing = strength
            if (strongest if failing is None else failing) - passing <= resolution:
                break
            strength = min(2 * strength, strongest) if failing is None else (passing + failing) / 2
        if best is None and strength and self._job.settings.quantize:  # int8 alone may pass
            job = finish(self._job.towards(goal_at(0)))
            best = job if self._passes(job) and _is_better(job, None) else None
        return best

    def _refusal(self, goal: Goal) -> GateError:
        wanted = f"reaches {goal} with" if goal.is_promise else "keeps"
        lines = [f"no pruned model {wanted} {self._limits}. The nearest candidates:"]
        for manifest in sorted(
            (c.manifest for c in self._candidates), key=lambda m: m.speedup or 0
        ):
            speed = "unmeasured" if manifest.speedup is None else f"{manifest.speedup:.2f}x"
            lines.append(f"  {speed}: {'; '.join(manifest.broken) or 'passes the gates'}")
        return GateError("\n".join(lines), self._candidates)

    def _accept(self, job: Job) -> None:
        assert job.emitted is not None and job.chosen is not None
        tester = Scorer(job.analysis.graph, self._original, self._samples.test)
        with job.stage("test"):
            test = tester.figures(job.emitted.predictor())
        selection, size = job.chosen.manifest.figures, self._samples.batch_size
        counts = (len(scorer.items) * size for scorer in (self._scorer, tester))
        job.acceptance = Acceptance(str(self._limits), next(counts), selection, next(counts), test)
        job.candidates = self._candidates
        for split, scorer in (("selection", self._scorer), ("test", tester)):
            if scorer.ignores_labels:
                job.notes.append(f"On the {split} split {MISFIT}, so they were not used.")
        if repeats := self._samples.repeats_in_test:
            job.notes.append(f"{repeats} test samples were also fitted to or selected on.")
        if broken := self._limits.broken(selection | test):
            job.notes.append(f"On the test split, which decides nothing, {'; '.join(broken)}.")


def _faster(doublings: float) -> Goal:
    return Goal(share=2**-doublings)


def _thinner(ratio: float) -> Goal:
    return Goal(ratio=ratio)


def _is_better(job: Job, best: Job | None) -> bool:
    """A later candidate is a stronger one, but only a measured gain counts."""
    assert job.goal is not None
    if job.cut.is_empty and not job.conversion:
        return job.goal.ratio == 0
    if job.goal.ratio is not None or job.latency is None:
        return True
    return job.latency.speedup > (best.latency.speedup if best and best.latency else 1)
