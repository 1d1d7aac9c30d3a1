"""Compares the insides of a student and its teacher: residual sums, and attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..analysis import Analysis
from ..cut import Cut
from ..graph import Node, Value
from ..recovery import Recovery
from .executor import Executor, widened
from .ops import OPS, product

MOST_PAIRS = 8
# Sums give a steadier gradient than the outputs do, so at a weight of 1 they count for more.
FEATURE_SCALE = 8.0
# The share of a sum's error that counts in every direction, whatever the outputs depend on.
EVEN_SHARE = 0.2
LEAST_ERROR = 1e-4  # keeps the slope of the root finite

Tensors = Mapping[Value, Tensor]


def relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    spread = teacher.var() if teacher.numel() > 1 else teacher.square().mean()
    return F.mse_loss(student, teacher) / spread.clamp_min(1e-20)


def weighted_error(student: Tensor, teacher: Tensor, gradient: Tensor) -> Tensor:
    """Of (items, rows, channels). Rows and directions count as far as the outputs depend on them.

    A refit has spent the student's capacity in that way, and a plain error would undo it. The
    root gives slightly and badly damaged items, and depths, a similar say.
    """
    sizes = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
    weights = sizes / sizes.sum(1, keepdim=True).clamp_min(1e-30)
    directions = (gradient * (weights.sqrt() / sizes.clamp_min(1e-30))).flatten(0, 1).T
    fisher = product(directions, directions) * ((1 - EVEN_SHARE) / len(gradient))
    fisher.diagonal().add_(EVEN_SHARE / len(fisher))
    error = student - teacher
    errors = (product(error, fisher) * error * weights).sum((1, 2))
    spread = (teacher.square() * weights).sum(1).mean().clamp_min(1e-20)
    return torch.sqrt(errors / spread + LEAST_ERROR).mean().sub(LEAST_ERROR**0.5)


class _Tap(NamedTuple):
    node: Node
    channels: int  # the axis


def _places(tap: _Tap) -> tuple[int, ...]:
    """The sizes that two tensors must share to be compared: all but channels or heads."""
    node = tap.node
    if node.op == "attention":
        return node.output.shape[-2], node.inputs[1].shape[-2]
    if node.computes("Softmax"):
        return node.output.shape[-2:]
    return tuple(size for dim, size in enumerate(node.output.shape) if dim != tap.channels)


def _pairs(student: list[_Tap], teacher: list[_Tap], is_same: bool) -> list[tuple[_Tap, _Tap]]:
    """A few, spread over the depth. In another graph the partner is the one at the same depth."""
    pairs = []
    for place in range(len(student) - 1, -1, -max(len(student) // MOST_PAIRS, 1)):
        tap, depth = student[place], (place + 1) / len(student)
        alike = [(i, other) for i, other in enumerate(teacher) if _places(other) == _places(tap)]
        if is_same:
            pairs.append((tap, tap))
        elif alike:
            _, partner = min(alike, key=lambda entry: abs((entry[0] + 1) / len(teacher) - depth))
            pairs.append((tap, partner))
    return pairs


def _channel_axis(analysis: Analysis, value: Value) -> int:
    """The one that groups hold. If all are pinned, a map is taken to have its channels first."""
    held = (axis.dim for axis in value.axes() if analysis.shares(axis))
    return next(held, 1 if value.rank > 3 else value.rank - 1)


def _sums(cut: Cut) -> list[_Tap]:
    analysis, graph = cut.analysis, cut.analysis.graph
    nodes = (n for n in graph.needed_for(graph.observed) if n.is_sum and n.output.rank > 1)
    return [
        _Tap(node, _channel_axis(analysis, node.output))
        for node in nodes
        if node not in cut.dropped and node.output not in cut.trimmed
    ]


def _attentions(cut: Cut) -> list[_Tap]:
    graph = cut.analysis.graph
    nodes = (
        n for n in graph.needed_for(graph.observed) if n not in cut.dropped and n.output.rank == 4
    )
    return [
        _Tap(n, 1)
        for n in nodes
        if n.op == "attention" or (n.computes("Softmax") and n.attrs["dims"] == [3])
    ]


def _attention_map(executor: Executor, node: Node, tensors: Tensors, cut: Cut) -> Tensor:
    """Averaged over the heads that `cut` keeps. Attending to an identity gives the weights."""
    weights = tensors[node.output].float()
    if node.op == "attention":
        query, key, _, *mask = (
            widened(tensors[v]) if v in tensors else executor.static(v) for v in node.inputs
        )
        query = executor.zero_removed(query, node.inputs[0].axis(-1))
        eye = torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)
        scale, causal = executor.attention_scale(node), node.attrs["causal"]
        weights = OPS["attention"](query, key, eye, *mask, scale=scale, causal=causal)
    kept = cut.kept(node.output.axis(1))
    return (weights if kept is None else weights[:, :, kept]).mean(2)


def _rows(tap: _Tap, tensors: Tensors, cut: Cut | None) -> Tensor:
    """As (items, rows, channels), at the positions that `cut` keeps."""
    tensor = tensors[tap.node.output].float()
    for axis in tap.node.output.axes():
        if cut and (kept := cut.kept(axis)) is not None:
            tensor = tensor.index_select(axis.dim + 1, torch.as_tensor(kept))
    return tensor.movedim(tap.channels + 1, -1).flatten(1, -2)


def _energy(tap: _Tap, rows: Tensor) -> Tensor:
    """Where in each feature map the energy lies."""
    maps = rows.square().mean(-1).unflatten(1, (tap.node.output.shape[0], -1))
    return F.normalize(maps, dim=-1)


class Matching(nn.Module):
    """Holds the learned projections, which only a student with a graph of its own needs."""

    def __init__(self, cut: Cut, teacher: Analysis, recovery: Recovery) -> None:
        super().__init__()
        self._recovery, self._is_same_graph = recovery, teacher is cut.analysis
        sums = _sums(cut) if recovery.features or recovery.attention else []
        self._features = _pairs(sums, _sums(Cut(teacher)), self._is_same_graph)
        attending = _attentions(cut) if recovery.attention else []
        self._maps = _pairs(attending, _attentions(Cut(teacher)), self._is_same_graph)
        self.projections = nn.ModuleList(map(self._projection, self._features))
        self.student_taps, self.teacher_taps = self._taps(0), self._taps(1)
        # The teacher's gradient is needed at these.
        self.weighted = [tap.node.output for _, tap in self._features if recovery.features]

    def _taps(self, side: int) -> list[Value]:
        nodes = [pair[side].node for pair in self._features + self._maps]
        attending = (v for node in nodes if node.op == "attention" for v in node.inputs)
        return [node.output for node in nodes] + [value for value in attending if not value.static]

    def _projection(self, pair: tuple[_Tap, _Tap]) -> nn.Module:
        if self._is_same_graph:
            return nn.Identity()
        own, theirs = (tap.node.output.shape[tap.channels] for tap in pair)
        layer = nn.Linear(own, theirs, bias=False)
        nn.init.eye_(layer.weight) if own == theirs else nn.init.zeros_(layer.weight)
        return layer

    def forward(
        self, student: Executor, own: Tensors, teacher: Executor, taught: Tensors, slopes: Tensors
    ) -> Tensor:
        features, maps, cut = [], [], student.cut if self._is_same_graph else None
        for (tap, partner), projection in zip(self._features, self.projections, strict=True):
            rows, target = _rows(tap, own, cut), _rows(partner, taught, cut)
            if self._recovery.attention and tap.node.output.rank > 3:
                moved = _energy(tap, rows) - _energy(partner, target)
                maps.append(moved.square().sum(-1).mean())
            if self.weighted:
                gradient = _rows(partner, slopes, cut)
                features.append(FEATURE_SCALE * weighted_error(projection(rows), target, gradient))
        for tap, partner in self._maps:
            weights = _attention_map(student, tap.node, own, student.cut)
            target = _attention_map(teacher, partner.node, taught, cut or teacher.cut)
            maps.append(relative_error(weights, target))
        terms = ((self._recovery.features, features), (self._recovery.attention, maps))
        means = [weight * torch.stack(losses).mean() for weight, losses in terms if losses]
        return sum(means, torch.zeros(()))
