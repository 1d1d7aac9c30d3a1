"""The losses by which a student learns from its teachers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..analysis import Analysis
from ..cut import Cut
from ..errors import InputError
from ..graph import Node, Value
from ..recovery import Recovery
from .executor import Executor, Frame
from .ops import OPS
from .outputs import SQUARED_SHARE_OF_SCORES, Output

MOST_PAIRS = 8

Tensors = Mapping[Value, Tensor]


def soft_loss(
    student: Tensor, teachers: Sequence[Tensor], temperature: float, cap: float | None
) -> Tensor:
    """KL from the teachers' mean distribution, times T squared, averaged over the batch."""
    target = torch.stack([(logits / temperature).softmax(-1) for logits in teachers]).mean(0)
    if cap is not None:
        top, even = target.amax(-1, keepdim=True), 1 / target.shape[-1]
        smoothing = ((top - cap) / (top - even).clamp_min(1e-12)).clamp(0, 1)
        target = target * (1 - smoothing) + even * smoothing
    guess = (student / temperature).log_softmax(-1)
    return F.kl_div(guess, target, reduction="batchmean") * temperature**2


def _relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    spread = teacher.var() if teacher.numel() > 1 else teacher.square().mean()
    return F.mse_loss(student, teacher) / spread.clamp_min(1e-20)


def _like(theirs: list[Value], own: list[Value]) -> list[Value]:
    """A teacher's inputs or outputs in the student's order: by name if they share all of them."""
    named = {value.name: value for value in theirs}
    return [named[v.name] for v in own] if named.keys() == {v.name for v in own} else theirs


class _Pair(NamedTuple):
    student: Node
    teacher: Node


def _pairs(student: list[Node], teacher: list[Node], is_same_graph: bool) -> list[_Pair]:
    """A few, spread over the depth. In another graph the partner is the one at the same depth."""
    pairs = []
    for place in range(len(student) - 1, -1, -max(len(student) // MOST_PAIRS, 1)):
        node, depth = student[place], (place + 1) / len(student)
        alike = [(i, other) for i, other in enumerate(teacher) if _places(other) == _places(node)]
        if is_same_graph:
            pairs.append(_Pair(node, node))
        elif alike:
            _, partner = min(alike, key=lambda entry: abs((entry[0] + 1) / len(teacher) - depth))
            pairs.append(_Pair(node, partner))
    return pairs


def _channel_axis(value: Value) -> int:
    """That of the nearest layer's output: a map may have its channels first or last."""
    node = value.producer
    while node is not None and node.op not in ("conv", "linear", "transpose"):
        node = next((v.producer for v in node.inputs if v.varies and v.rank == value.rank), None)
    return 1 if value.rank > 3 or (node is not None and node.op == "conv") else value.rank - 1


def _places(node: Node) -> tuple[int, ...]:
    """The sizes that two tensors must share to be compared: all but channels or heads."""
    if node.op == "attention":
        return node.output.shape[-2], node.inputs[1].shape[-2]
    if node.computes("Softmax"):
        return node.output.shape[-2:]
    return tuple(n for d, n in enumerate(node.output.shape) if d != _channel_axis(node.output))


def _sums(cut: Cut) -> list[Node]:
    graph = cut.analysis.graph
    nodes = (n for n in graph.needed_for(graph.observed) if n.is_sum and n.output.rank > 1)
    return [node for node in nodes if node not in cut.dropped and node.output not in cut.trimmed]


def _attentions(cut: Cut) -> list[Node]:
    graph = cut.analysis.graph
    nodes = (
        n for n in graph.needed_for(graph.observed) if n not in cut.dropped and n.output.rank == 4
    )
    return [
        n
        for n in nodes
        if n.op == "attention" or (n.computes("Softmax") and n.attrs["dims"] == [3])
    ]


def _attention_map(executor: Executor, node: Node, tensors: Tensors, cut: Cut) -> Tensor:
    """Averaged over the heads that `cut` keeps. Attending to an identity gives the weights."""
    weights = tensors[node.output]
    if node.op == "attention":
        query, key, _, *mask = (
            tensors[v] if v in tensors else executor.static(v) for v in node.inputs
        )
        query = executor.zero_removed(query, node.inputs[0].axis(-1))
        eye = torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)
        scale, causal = executor.attention_scale(node), node.attrs["causal"]
        weights = OPS["attention"](query, key, eye, *mask, scale=scale, causal=causal)
    kept = cut.kept(node.output.axis(1))
    return (weights if kept is None else weights[:, :, kept]).mean(2)


class Distillation(nn.Module):
    """Holds the learned projections. The first teacher is the one whose insides are matched."""

    def __init__(self, cut: Cut, teachers: Sequence[Analysis], recovery: Recovery) -> None:
        super().__init__()
        self._cut, self._recovery, graph = cut, recovery, cut.analysis.graph
        self.outputs = [Output.of(graph, value) for value in graph.observed]
        for teacher in teachers:
            theirs = [value.shape for value in _like(teacher.graph.observed, graph.observed)]
            own = [value.shape for value in graph.observed]
            if theirs != own:
                raise InputError(f"the teacher's outputs have shapes {theirs}, the student's {own}")
        first, self._is_same_graph = Cut(teachers[0]), teachers[0] is cut.analysis
        matches_sums = recovery.features or recovery.attention
        self._features = _pairs(
            _sums(cut) if matches_sums else [], _sums(first), self._is_same_graph
        )
        attending = _attentions(cut) if recovery.attention else []
        self._maps = _pairs(attending, _attentions(first), self._is_same_graph)
        self.projections = nn.ModuleList(map(self._projection, self._features))
        masks = [v for v in graph.inputs if not v.is_float]
        self.wanted = [*graph.observed, *masks, *self._taps(0)]
        self._teachers = [
            Executor(t, t.graph.observed + (self._taps(1) if t is teachers[0] else []), rough=True)
            for t in teachers
        ]

    def _taps(self, side: int) -> list[Value]:
        nodes = [pair[side] for pair in self._features + self._maps]
        attending = (v for node in nodes if node.op == "attention" for v in node.inputs)
        return [node.output for node in nodes] + [value for value in attending if not value.static]

    def _projection(self, pair: _Pair) -> nn.Module:
        if self._is_same_graph:
            return nn.Identity()
        own, theirs = (node.output.shape[_channel_axis(node.output)] for node in pair)
        layer = nn.Linear(own, theirs, bias=False)
        nn.init.eye_(layer.weight) if own == theirs else nn.init.zeros_(layer.weight)
        return layer

    @torch.no_grad()
    def teach(self, inputs: Sequence[Tensor]) -> list[Tensors]:
        own = self._cut.analysis.graph.inputs
        frames = (
            Frame(dict(zip(_like(t.analysis.graph.inputs, own), inputs, strict=True)))
            for t in self._teachers
        )
        return [
            teacher.finish(frame) for teacher, frame in zip(self._teachers, frames, strict=True)
        ]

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
                    graph, _like(graph.observed, self._cut.analysis.graph.observed)[index]
                )
                kind = output.kind if "features" in (output.kind, theirs.kind) else theirs.kind
                seen = {**student, output.value: tensors[theirs.value]}
                targets.append(Output(output.value, kind, output.mask).rows(seen))
            found.append((output, output.rows(student), targets))
        return found

    def forward(
        self, executor: Executor, inputs: Sequence[Tensor], labels: Tensor | None
    ) -> Tensor:
        """`labels` holds a class for each sample and for its partner in a blend, then its share."""
        recovery, taught = self._recovery, self.teach(inputs)
        graph = executor.analysis.graph
        student = executor.finish(Frame(dict(zip(graph.inputs, inputs, strict=True))))
        loss = torch.zeros(())
        for output, rows, targets in self.rows(student, taught):
            error = _relative_error(rows, torch.stack(targets).mean(0))
            if output.kind == "features":
                loss = loss + error
                continue
            soft = soft_loss(rows, targets, recovery.temperature, recovery.confidence_cap)
            if labels is not None:
                classes = (
                    labels[:2].long().where((labels[:2] >= 0) & (labels[:2] < rows.shape[1]), -100)
                )
                own, partner = (F.cross_entropy(rows, c, reduction="none") for c in classes)
                soft, labels = soft.lerp(partner.lerp(own, labels[2]).mean(), recovery.alpha), None
            loss = loss + soft + SQUARED_SHARE_OF_SCORES * error
        return loss + self._inner_loss(executor, student, taught[0])

    def _inner_loss(self, executor: Executor, student: Tensors, teacher: Tensors) -> Tensor:
        features, maps = [], []
        for pair, projection in zip(self._features, self.projections, strict=True):
            own, theirs = student[pair.student.output], teacher[pair.teacher.output]
            for axis in pair.student.output.axes():
                if self._is_same_graph and (kept := executor.cut.kept(axis)) is not None:
                    own, theirs = (
                        t.index_select(axis.dim + 1, torch.as_tensor(kept)) for t in (own, theirs)
                    )
            sides = zip((own, theirs), pair, strict=True)
            own, theirs = (t.movedim(_channel_axis(node.output) + 1, -1) for t, node in sides)
            if own.ndim > 4:  # where in a feature map the energy lies
                energies = (
                    F.normalize(t.square().mean(-1).flatten(2), dim=-1) for t in (own, theirs)
                )
                maps.append((next(energies) - next(energies)).square().sum(-1).mean())
            mask = Output.of(executor.analysis.graph, pair.student.output).mask
            if mask is not None:
                own, theirs = (t[student[mask] != 0] for t in (own, theirs))
            features.append(_relative_error(projection(own), theirs))
        heads = executor.cut if self._is_same_graph else self._teachers[0].cut
        for pair in self._maps:
            own = _attention_map(executor, pair.student, student, executor.cut)
            theirs = _attention_map(self._teachers[0], pair.teacher, teacher, heads)
            maps.append(_relative_error(own, theirs))
        terms = ((self._recovery.features, features), (self._recovery.attention, maps))
        means = [weight * torch.stack(losses).mean() for weight, losses in terms if losses]
        return sum(means, torch.zeros(()))
