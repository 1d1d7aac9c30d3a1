"""Decides which layers can carry a pattern of zeros, and which of them do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..compiler.cut import Cut
from ..compiler.execute.executor import Executor
from ..compiler.execute.layers import Layer
from ..compiler.execute.moments import Trial, floored, ridge_for
from ..compiler.execute.sparse import by_magnitude, by_surgeon
from ..compiler.execute.writeback import Slot
from ..compiler.graph import Node
from ..compiler.heads import HeadWidth
from ..compiler.ranking import Ranking
from ..compiler.report import Mark, Sparsity
from ..compiler.sparsity import Pattern, SparseLayer, reduction_axis
from .job import Job

# A smaller gain is within the noise of a kernel's time.
LEAST_GAIN = 1.03


def _obstacle(job: Job, executor: Executor, node: Node) -> str | None:
    if not node.inputs[1].static:
        return "its weight depends on the inputs"
    if not Layer.fits(node):
        return "a transposed convolution" if node.attrs["transposed"] else "a grouped convolution"
    if node in job.kept:
        return "kept whole, as asked"
    if not Slot.of(executor, node.inputs[1]):
        return "its weight is shared, quantised or computed"
    return None if node in executor.nodes else "it comes after a selection, such as an NMS"


def _misfit(cut: Cut, node: Node, pattern: Pattern) -> str | None:
    shape, axis = cut.shape(node.inputs[1]), reduction_axis(node)
    sizes = zip(
        ("outputs", "inputs"), (shape[1 - axis], shape[axis]), pattern.multiples, strict=True
    )
    faults = [f"its {n} {side} are no multiple of {m}" for side, n, m in sizes if n % m]
    return faults[-1] if faults else None


def _layers(job: Job) -> list[Node]:
    nodes = job.analysis.graph.nodes
    return [node for node in nodes if node.op in ("conv", "linear") and node.inputs[0].varies]


def offer_sparsity(job: Job) -> None:
    """Lists the candidates, and keeps their widths at the pattern's multiples."""
    if (pattern := job.settings.pattern) is None:
        if job.source.pattern and (marks := existing_marks(job)):  # a refit would fill the zeros
            job.sparse, job.settings = marks, replace(job.settings, pattern=marks[0].pattern)
            _align(job, marks[0].pattern)
        return
    executor = Executor(job.analysis, job.analysis.graph.observed)
    nodes = (node for node in _layers(job) if not _obstacle(job, executor, node))
    job.sparse = [SparseLayer(node, pattern) for node in nodes]
    if not pattern.everywhere:
        whole, has_path = Cut(job.analysis), job.lut.runs_sparse(pattern.name)
        job.sparse = [s for s in job.sparse if has_path and job.cost.sparse_gain(s.node, whole)]
        if job.has_speed_goal:
            job.legal |= {layer: [0, 1] for layer in job.sparse if _gains(job, layer, whole)}
    for layer in job.sparse if job.has_speed_goal or job.lut.target is None else ():
        job.cost.offer(layer)
    _align(job, pattern)


def _gains(job: Job, layer: SparseLayer, cut: Cut) -> bool:
    fits = not _misfit(cut, layer.node, layer.pattern)
    return fits and (job.cost.sparse_gain(layer.node, cut) or 0) >= LEAST_GAIN


def _align(job: Job, pattern: Pattern) -> None:
    nodes, multiple = {layer.node for layer in job.sparse}, pattern.alignment
    for group, legal in job.groups.items():
        if nodes.intersection(group.producers + group.consumers):
            fitting = group.steps_aligned_to(multiple)
            job.legal[group] = sorted(set(legal) & set(fitting))
    for heads in (choice for choice in job.legal if isinstance(choice, HeadWidth)):
        if nodes.intersection(heads.nodes):
            *narrower, whole = job.legal[heads]
            job.legal[heads] = [*(n for n in narrower if n % multiple == 0), whole]


def marked(job: Job, cut: Cut) -> Cut:
    """The cut with the layers that get the pattern: all that fit, or those that gain from it."""
    chosen = [
        layer
        for layer in job.sparse
        if layer.node not in cut.dropped and not _misfit(cut, layer.node, layer.pattern)
        if layer.pattern.everywhere
        or (layer in cut.rewrites if job.has_speed_goal else _gains(job, layer, cut))
    ]
    return cut.without(job.sparse).including(dict.fromkeys(chosen, 0))


def rank_sparse(job: Job, layers: Sequence[SparseLayer]) -> None:
    """By a real mask and refit of each, which the rescaling then weighs."""
    executor = Executor(job.analysis, ())
    for sparse in layers:
        layer, moments = Layer(sparse.node), job.statistics.inputs[sparse.node]
        matrix = layer.matrix(executor.static(layer.node.inputs[1])).float()
        mean = layer.absorbed(executor, moments.mean())
        covariance = moments.scatter(mean)
        spread = floored(covariance.diagonal(), mean, moments.count)
        covariance.diagonal().add_(ridge_for(layer.columns, moments.count) * spread)
        change = by_surgeon(matrix, covariance, sparse.pattern, layer.taps) - matrix
        effect = partial(layer.effect, change, -change @ mean.float())
        job.rankings[sparse] = Ranking.of_curve(np.arange(2.0))
        job.statistics.trials[sparse] = Trial([layer.node.output], layer.node.inputs[:1], effect)


def mask_by_magnitude(job: Job) -> None:
    """What stands without data, or where a refit does not beat it."""
    if not job.cut.sparse:
        return
    executor, folded = Executor(job.analysis, (), job.cut, job.folded), dict(job.folded)
    for node, pattern in job.cut.sparse.items():
        layer, slot = Layer(node), Slot.of(executor, node.inputs[1])
        assert slot is not None
        matrix = layer.kept_matrix(executor)
        layer.add_to_kept(executor, slot, by_magnitude(matrix, pattern, layer.taps) - matrix)
        folded[slot.stored] = executor.compact(slot.stored)
    job.folded, job.refitted = folded, job.refitted or folded


def is_sparse(executor: Executor, node: Node, pattern: Pattern) -> bool:
    weight = node.inputs[1]
    return pattern.holds(executor.compact(weight), reduction_axis(node))


def existing_marks(job: Job) -> list[SparseLayer]:
    """The layers whose zeros training must keep: by the model's own pattern, or else 2:4."""
    executor, pattern = Executor(job.analysis, job.analysis.graph.observed), job.source.pattern
    pattern = replace(pattern or Pattern.parse("2:4"), everywhere=True)
    nodes = (node for node in _layers(job) if not _obstacle(job, executor, node))
    return [
        SparseLayer(node, pattern)
        for node in nodes
        if is_sparse(executor, node, pattern)
        or (
            not pattern.bundle
            and (executor.static(node.inputs[1]) == 0).float().mean() > 0.9 * pattern.zeros
        )
    ]


def account_for_sparsity(job: Job) -> None:
    if (pattern := job.settings.pattern) is None:
        return
    executor = Executor(job.analysis, job.analysis.graph.observed)
    marks = []
    for node in (node for node in _layers(job) if node not in job.cut.dropped):
        gain = (
            job.cost.sparse_gain(node, job.cut) if job.sparse and not pattern.everywhere else None
        )
        reason = _obstacle(job, executor, node) or _misfit(job.cut, node, pattern)
        if reason is None and node not in job.cut.sparse:
            reason = "it was dense in the source" if pattern.everywhere else _declined(gain)
        was_sparse = node.inputs[1].static and is_sparse(executor, node, pattern)
        marks.append(Mark(node.name, node in job.cut.sparse, was_sparse, gain, reason))
    job.sparsity = Sparsity(pattern.name, marks, pattern.stored_share(element_bytes=4))
    target = job.lut.fingerprint["target"]
    if not pattern.bundle:
        job.notes.append(
            f"{pattern.name} makes a compressed checkpoint smaller, and nothing faster."
        )
    elif not job.lut.runs_sparse(pattern.name):
        hint = "" if pattern.everywhere else f"; {pattern.name}:all marks layers for other hardware"
        job.notes.append(
            f"{target} has no sparse path, so {pattern.name} buys nothing on it{hint}."
        )


def _declined(gain: float | None) -> str:
    if gain is None:
        return "the target has no sparse path for it"
    if gain < LEAST_GAIN:
        return f"it measured {gain:.2f}x of its dense speed"
    return "other cuts save as much for less loss"
