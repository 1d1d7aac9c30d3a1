"""Chooses every group's width: by a ratio, or by searching and timing until a speed goal is met."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from ..compiler.cost import Choice
from ..compiler.cut import Cut, Rewritable
from ..compiler.errors import GoalError
from ..compiler.groups import Group
from ..compiler.report import Latency, Timing
from ..compiler.search import rank_rewrites, search_widths
from .job import Job
from .sparsity import marked

# Timing is noisy, so the search aims this far past the goal, and settles within the slack.
AIM, SLACK = 1.022, 0.01
MOST_ROUNDS = 6
TRIAL_SECONDS = 4.0


class _Trial(NamedTuple):
    share: float  # of the source's time, as predicted
    cut: Cut
    latency: Latency
    margin: float


def price_kernels(job: Job) -> None:
    """Also refuses a goal that is out of reach, before any long work."""
    if not job.goal or not job.goal.is_promise:
        return
    if narrowest_share(job) * 2 > _needed_share(job):
        trial = _time(job, _narrowest(job), is_fresh=True)
        if trial.margin < 1:
            raise unreachable(job, trial.latency)


def _narrowest(job: Job) -> Cut:
    return _cut(job, {choice: steps[0] for choice, steps in job.legal.items()})


def narrowest_share(job: Job) -> float:
    return predicted_share(job, _narrowest(job))


def choose_widths(job: Job) -> None:
    assert job.goal is not None
    if job.has_speed_goal:
        job.cut = _search_and_time(job) if job.goal.share is None else _search(job, job.goal.share)
        job.rewrites = rank_rewrites(job.cost, job.legal, job.rankings, job.cut)
        return
    ratio = job.goal.ratio or 0

    def rounded_up() -> dict[Choice, int]:
        return {group: group.steps_at(ratio, legal) for group, legal in job.groups.items()}

    job.cut = _settle(job, rounded_up)
    if ratio and not job.cut.changes_sizes:
        job.notes.append("Nothing was removed: every group is pinned, kept or one tile wide.")


def unreachable(job: Job, best: Latency) -> GoalError:
    return GoalError(
        f"{job.goal} is out of reach: the best is {best.speedup:.2f}x "
        f"({best.after.median_ms:.3g} ms) on {best.target}"
    )


def _cut(job: Job, steps: dict[Choice, int]) -> Cut:
    """Before the ranking, any units do, since only time is asked about."""
    removed = (
        job.rankings[group].removed(kept)
        if group in job.rankings
        else group.first_units(group.steps - kept)
        for group, kept in steps.items()
        if isinstance(group, Group)
    )
    rewrites = {choice: kept for choice, kept in steps.items() if not isinstance(choice, Group)}
    return marked(job, Cut(job.analysis, removed, rewrites))


def _settle(job: Job, choose: Callable[[], dict[Choice, int]]) -> Cut:
    """The cut for a choice of widths, less what the user's class cannot take."""
    while True:
        cut = _cut(job, steps := choose())
        if job.baseline.form == "onnx" or not (job.settings.keep_class or cut.blocks or cut.heads):
            return cut
        if (emitted := job.source.emit(cut, {})).form != "fx":
            return cut
        if _forgo(job, cut):
            continue
        if not job.settings.keep_class:
            return cut
        if cut.blocks or cut.heads:
            emitted = job.source.emit(cut.without([*cut.blocks, *cut.heads]), {})
        obstacles = set(emitted.obstacles())
        narrowed = [group for group in job.groups if steps[group] < group.steps]
        inner = [g for g in narrowed if obstacles.issuperset(g.producers + g.consumers)]
        touched = [g for g in narrowed if obstacles.intersection(g.producers + g.consumers)]
        heads = [group for group in inner if group.kind == "heads"]
        gates = [gate for gate in cut.gates if obstacles.issuperset(gate.nodes)]
        if trims := [trim for trim in cut.trims if obstacles.intersection(trim.layers)]:
            job.legal |= {trim: [1] for trim in trims}
            continue
        if not job.has_speed_goal and not gates and _match_streams(job, steps, heads, touched):
            continue
        suspects: Sequence[Choice] = (
            gates or heads or inner or touched or narrowed or cut.gates or cut.trims
        )
        for choice in suspects:
            job.legal[choice] = [choice.steps]
        job.notes.append(f"'{suspects[0].name}' stays whole, to keep the model's class.")


def _forgo(job: Job, cut: Cut) -> bool:
    """Narrower heads and removed blocks are not worth a module's class. Says if they cost it."""
    heads, blocks = list[Rewritable](cut.heads), list[Rewritable](cut.blocks)
    for taken in dict.fromkeys(map(tuple, (heads, blocks, heads + blocks))):
        if taken and job.source.emit(cut.without(taken), {}).form != "fx":
            kinds = {rewrite.rewrite for rewrite in taken}
            job.legal |= {c: [c.steps] for c in job.legal if getattr(c, "rewrite", None) in kinds}
            job.notes.append(f"The model's class cannot take {' or '.join(sorted(kinds))}.")
            return True
    return False


def _match_streams(
    job: Job, steps: dict[Choice, int], heads: list[Group], touched: list[Group]
) -> bool:
    """Many classes need heads times head size to be the stream's width. Says if one was widened."""
    share = max((Fraction(steps[group], group.steps) for group in heads), default=0)
    narrower = [g for g in touched if g.kind != "heads" and steps[g] < share * g.steps]
    for group in narrower:
        job.legal[group] = [kept for kept in job.legal[group] if kept >= share * group.steps]
    return bool(narrower)


def predicted_share(job: Job, cut: Cut) -> float:
    return float(job.cost.latency(job.cost.shares(cut))) / (float(job.cost.latency({})) or 1)


def _needed_share(job: Job) -> float:
    """Of the whole model's time; under int8, of its time in int8."""
    assert job.goal is not None
    if job.goal.speedup and not job.settings.quantize:
        return 1 / job.goal.speedup
    return _time(job, Cut(job.analysis)).margin


def _trial_names(job: Job, cut: Cut) -> list[str]:
    """Under which the table remembers a trial, so that the same compile gives the same plan."""
    widths = [cut.width(group) for group in job.analysis.prunable]
    rewrites = [(rewrite.name, rewrite.rewrite, kept) for rewrite, kept in cut.rewrites.items()]
    model = job.origin.structure, job.origin.input_shapes, job.settings.dtype, job.settings.quantize
    digest = hashlib.sha256(repr((model, widths, rewrites)).encode()).hexdigest()[:24]
    return [f"trial {digest} {side}" for side in ("before", "after")]


def _time(job: Job, cut: Cut, is_fresh: bool = False) -> _Trial:
    """What is remembered only steers the search: a refusal or a result is always timed anew."""
    assert job.goal is not None
    target, names = job.lut.target, _trial_names(job, cut)
    before, after = map(job.lut.recall, names)
    if target and before and after and not is_fresh and not job.misses:
        latency = Latency(
            target.name, target.threads, Timing(before), Timing(after), before / after
        )
    else:
        latency = job.time(cut, job.for_timing(cut), TRIAL_SECONDS)
        after = latency.after.median_ms
        job.lut.remember(dict(zip(names, (after * latency.speedup, after), strict=True)))
    return _Trial(predicted_share(job, cut), cut, latency, job.goal.margin(latency))


def _search(job: Job, share: float) -> Cut:
    budget = share * float(job.cost.latency({}))
    return _settle(job, partial(search_widths, job.cost, job.legal, job.rankings, budget))


def _search_and_time(job: Job) -> Cut:
    aim, needed = AIM + SLACK * job.misses, _needed_share(job)
    if needed >= aim - SLACK:
        job.notes.append(f"Nothing was removed: the model already runs within {job.goal}.")
        return _cut(job, {})
    share, trials = needed / aim, list[_Trial]()
    for attempt in job.progress(range(MOST_ROUNDS + 1), "Searching and timing"):
        if attempt == MOST_ROUNDS:
            if any(trial.margin >= 1 for trial in trials):
                break
            share = 0
        cut = _search(job, share)
        repeats = (trial for trial in trials if trial.cut.same_as(cut))
        trials.append(next(repeats, None) or _time(job, cut))
        if abs(trials[-1].margin - aim) <= SLACK:
            break
        share = _corrected(trials, needed, aim)
    fastest = max(trials, key=lambda trial: trial.margin)
    if fastest.margin < 1 and (fastest := _time(job, fastest.cut, is_fresh=True)).margin < 1:
        raise unreachable(job, fastest.latency)
    safe = [trial for trial in trials if trial.margin >= aim - SLACK]
    return min(safe or [fastest], key=lambda trial: trial.margin).cut


def _corrected(trials: list[_Trial], needed: float, aim: float) -> float:
    """The predicted share at which the measured one should be on target."""
    wanted = needed / aim
    points = [(1.0, 1.0), *((trial.share, needed / trial.margin) for trial in trials)]
    slow = min((p for p in points if p[1] > wanted), default=(1.0, 1.0))
    fast = max((p for p in points if p[1] <= wanted and p[0] < slow[0]), default=None)
    if fast is not None:
        return fast[0] + (slow[0] - fast[0]) * (wanted - fast[1]) / max(slow[1] - fast[1], 1e-9)
    # How much of a predicted saving has been real so far.
    real = max((1 - slow[1]) / (1 - slow[0]), 0.25) if slow[0] < 1 else 1.0
    return slow[0] - (slow[1] - wanted) / real
