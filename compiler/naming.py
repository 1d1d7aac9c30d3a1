"""Translates between a cut and edits, which name stored tensors and positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .analysis import Analysis
from .barriers import Barrier
from .blocks import Block
from .cut import Cut, Rewritable
from .edits import Edit, FixGate, Keep, NarrowHeads, Permute, RemoveBlock, Sparsify, TrimTokens
from .errors import InputError
from .graph import Array, Axis, Value
from .heads import HeadWidth
from .labels import FREE
from .sparsity import Pattern, SparseLayer
from .tokens import Trim


def edits_of(cut: Cut) -> list[Edit]:
    edits: list[Edit] = [TrimTokens()] * bool(cut.trims)
    for rewrite, kept in cut.rewrites.items():
        if isinstance(rewrite, Trim):
            continue
        assert rewrite.anchor is not None
        tensor = rewrite.anchor.name
        if isinstance(rewrite, HeadWidth):
            edits.append(NarrowHeads(tensor=tensor, part=rewrite.part, width=kept))
        elif isinstance(rewrite, SparseLayer):
            edits.append(Sparsify(tensor=tensor, pattern=rewrite.pattern.name))
        else:
            edits.append((FixGate if isinstance(rewrite, Barrier) else RemoveBlock)(tensor=tensor))
    labels = cut.analysis.labels
    for axis in _naming_axes(cut.analysis, cut.removed):
        kept_positions = tuple(np.flatnonzero(~cut.removed[labels.of(axis)]).tolist())
        edits.append(Keep(tensor=axis.value.name, axis=axis.dim, positions=kept_positions))
    if cut.order is not None:
        for axis in _naming_axes(cut.analysis, cut.order != np.arange(labels.count)):
            sources = tuple(cut.sources(axis).tolist())
            edits.append(Permute(tensor=axis.value.name, axis=axis.dim, positions=sources))
    return edits


def _naming_axes(analysis: Analysis, marked: Array) -> Iterator[Axis]:
    """Each marked unit is named once, by the first stored tensor that holds it."""
    unnamed = marked.copy()
    for axis in (axis for value in analysis.graph.constants for axis in value.axes()):
        if unnamed[analysis.labels.of(axis)].any():
            unnamed[analysis.labels.of(axis)] = False
            yield axis


def stored_value(analysis: Analysis, name: str) -> Value:
    if name not in analysis.stored:
        raise InputError(f"the plan edits '{name}', which this model does not have")
    return analysis.stored[name]


def cut_of(edits: Sequence[Edit], analysis: Analysis) -> Cut:
    """Refuses edits that make no sense in this graph."""
    keeps = {edit: _axis(analysis, edit) for edit in edits if isinstance(edit, Keep)}
    removed = [_dropped(analysis, edit, axis) for edit, axis in keeps.items()]
    cut = Cut(analysis, removed, dict(_rewrites(edits, analysis)))
    for edit, axis in keeps.items():
        if (~cut.removed[analysis.labels.of(axis)]).sum() != len(edit.positions):
            raise InputError(f"the plan keeps positions of '{edit.tensor}' tied to removed ones")
    _check_counts(cut)
    permutes = [edit for edit in edits if isinstance(edit, Permute)]
    return cut.permuted(_order(cut, permutes)) if permutes else cut


def _axis(analysis: Analysis, edit: Keep | Permute) -> Axis:
    axis = Axis(stored_value(analysis, edit.tensor), edit.axis)
    if axis.dim >= axis.value.rank or not edit.positions or max(edit.positions) >= axis.size:
        raise InputError(f"the plan's edit of '{edit.tensor}' does not fit {axis.value}")
    return axis


def _order(cut: Cut, permutes: list[Permute]) -> Array:
    analysis = cut.analysis
    order = np.arange(analysis.labels.count)
    for edit in permutes:
        labels = analysis.labels.of(_axis(analysis, edit))
        if sorted(edit.positions) != list(range(len(labels))):
            raise InputError(f"the plan's order of '{edit.tensor}' is no permutation")
        order[labels] = labels[list(edit.positions)]
    cells = np.arange(len(order))
    for cell in (cell for group in analysis.prunable for cell in group.cells):
        if len(kept := cell[~cut.removed[cell]]):
            cells[kept] = kept[0]
    if (cells[order] != cells).any() or len(np.unique(order)) < len(order):
        raise InputError("the plan exchanges channels that are pinned, removed or differently tied")
    return order


def _rewrites(edits: Sequence[Edit], analysis: Analysis) -> Iterator[tuple[Rewritable, int]]:
    for edit in edits:
        if isinstance(edit, TrimTokens):
            yield from ((trim, 0) for trim in analysis.trims)
        elif isinstance(edit, FixGate):
            yield _anchored(analysis.barriers, edit.tensor, "fixes a gate"), 0
        elif isinstance(edit, RemoveBlock):
            yield _anchored(analysis.blocks, edit.tensor, "removes a block"), 0
        elif isinstance(edit, NarrowHeads):
            fitting = (w for w in analysis.head_widths if w.part == edit.part)
            wide = [width for width in fitting if width.steps >= edit.width]
            yield _anchored(wide, edit.tensor, "narrows heads"), edit.width
        elif isinstance(edit, Sparsify):
            pattern = Pattern.parse(edit.pattern)
            layers = [SparseLayer(node, pattern) for node in analysis.graph.nodes]
            own = [x for x in layers if x.anchor and x.anchor.name == edit.tensor]
            if not own:
                raise InputError(f"the plan marks '{edit.tensor}', which is no layer's weight")
            yield from ((layer, 0) for layer in own)


def _anchored(
    candidates: Sequence[Barrier | Block | HeadWidth], tensor: str, action: str
) -> Rewritable:
    found = [c for c in candidates if c.anchor and c.anchor.name == tensor]
    if len(found) != 1:
        raise InputError(f"the plan {action} at '{tensor}', where there is none")
    return found[0]


def _dropped(analysis: Analysis, edit: Keep, axis: Axis) -> Array:
    positions = list(edit.positions)
    if positions != sorted(set(positions)):
        raise InputError(f"the positions that the plan keeps of '{edit.tensor}' must ascend")
    labels = analysis.labels
    dropped = np.delete(labels.of(axis), positions)
    if (cause := labels.pin[dropped].min(initial=FREE)) != FREE:
        raise InputError(f"the plan cuts '{edit.tensor}', pinned: {labels.pins[cause].reason}")
    return dropped


def _check_counts(cut: Cut) -> None:
    for node, rule in cut.analysis.rules.items():
        if any(0 in cut.shape(value) and value.size for value in node.outputs):
            raise InputError(f"the plan leaves nothing of {node}")
        for axis, starts, length, required in rule.balances:
            counts = {cut.offset(axis, at + length) - cut.offset(axis, at) for at in starts}
            if required and len(counts) > 1:
                raise InputError(f"the plan leaves {node} with unequal groups")
