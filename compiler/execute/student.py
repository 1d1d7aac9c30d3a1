"""A graph under a cut, as a module that can be trained."""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

from ..analysis import Analysis
from ..cut import Cut, Weights
from ..errors import InputError
from ..graph import Array, Node, Value
from ..recovery import Recovery
from .distill import Distillation
from .executor import Executor
from .writeback import Slot

# A tensor that starts at zero, such as a bias, still has to move.
LEAST_SCALE = 0.02
# A weight with more zeros than this was masked, whether or not it is marked.
SPARSE_SHARE = 0.1


def _learned(node: Node) -> list[Value]:
    """Weights, biases and gains; not statistics, masks or scales."""
    if node.op in ("conv", "linear", "batch_norm"):
        return node.inputs[1:3]
    vectors = (v for v in node.inputs if v.size > 1 and v.size == max(v.shape))
    source = next((v.producer for v in node.inputs if v.varies), None)
    is_affine = (
        node.computes("Add", "Mul") and source is not None and not source.computes("Softmax")
    )
    return [v for v in vectors if v.static] if is_affine else []


class Student(nn.Module):
    """Weights keep their full shapes, and the executor applies the cut, so it can change."""

    def __init__(
        self,
        cut: Cut,
        weights: Weights,
        teachers: Sequence[Analysis],
        recovery: Recovery,
        rough: Container[Analysis] = (),
    ) -> None:
        super().__init__()
        self.losses = Distillation(cut, teachers, recovery, rough)
        self.executor = Executor(
            cut.analysis, self.losses.wanted, cut, weights, rough=cut.analysis in rough
        )
        nodes = (node for node in self.executor.nodes if node not in cut.dropped)
        slots = (Slot.of(self.executor, value) for node in nodes for value in _learned(node))
        self.values = list(dict.fromkeys(slot.stored for slot in slots if slot))
        if not self.values:
            raise InputError("the model has no float weights that recovery could train")
        self.weights = nn.ParameterList(self.executor.static(v).clone() for v in self.values)
        pairs = zip(self.values, self.weights, strict=True)
        marked = {slot.stored for n in cut.sparse if (slot := Slot.of(self.executor, n.inputs[1]))}
        self._masks = [
            (weight, weight != 0)
            for value, weight in pairs
            if value in marked or (value.rank > 1 and (weight == 0).float().mean() > SPARSE_SHARE)
        ]

    def groups(self) -> list[dict[str, object]]:
        """Each tensor moves in proportion to its size, since folded norms make sizes arbitrary."""
        sizes = (float(w.detach().square().mean().sqrt()) for w in self.weights)
        own = [
            {"params": [w], "scale": size if w.ndim > 1 and size else max(size, LEAST_SCALE)}
            for w, size in zip(self.weights, sizes, strict=True)
        ]
        return own + [{"params": [w], "scale": 1.0} for w in self.losses.parameters()]

    def bind(self) -> None:
        for value, weight in zip(self.values, self.weights, strict=True):
            self.executor.store(value, weight)

    @torch.no_grad()
    def reapply_masks(self) -> None:
        for weight, keep in self._masks:
            weight.mul_(keep)

    def forward(self, inputs: Sequence[Tensor], labels: Tensor | None) -> Tensor:
        self.bind()
        loss: Tensor = self.losses(self.executor, inputs, labels)
        return loss

    def compact(self) -> dict[Value, Array]:
        self.bind()
        return {value: self.executor.compact(value).copy() for value in self.values}
