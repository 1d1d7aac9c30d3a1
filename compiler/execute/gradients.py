"""Gradients of a random projection of the outputs; their squares estimate Fisher information."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..analysis import Analysis
from ..errors import InputError
from ..graph import Feeds, Value
from .executor import Executor, Frame
from .outputs import Output


class Gradients:
    """Differentiates with respect to `sources`; `seen` are only returned."""

    def __init__(
        self,
        analysis: Analysis,
        sources: Iterable[Value],
        seen: Iterable[Value],
        generator: torch.Generator,
        rough: bool,
    ) -> None:
        graph = analysis.graph
        self._sources, self._generator = dict.fromkeys(sources), generator
        # No gradient comes back through these, so what they read counts as an output.
        walls = (
            node
            for node in graph.needed_for(graph.observed)
            if node.op == "opaque" or (node.run_numpy and not node.computes("Resize"))
        )
        hidden = [
            v for node in walls for v in node.inputs if v.varies and v.is_float and v.producer
        ]
        self._outputs = [
            Output.of(graph, value) for value in dict.fromkeys(graph.observed + hidden)
        ]
        ends = [value for output in self._outputs for value in (output.value, output.mask) if value]
        self.executor = Executor(analysis, [*ends, *self._sources, *seen], rough=rough)

    def run(self, chunk: Sequence[Feeds]) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        return self.of(self.executor.start(chunk))

    def of(self, frame: Frame) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        """The tensors, and the gradients."""
        if not self._sources:
            return self.executor.finish(frame), {}
        count = len(next(iter(frame.tensors.values())))

        def track(value: Value, tensor: Tensor) -> Tensor:
            starts = value in self._sources and not tensor.requires_grad
            return tensor.detach().requires_grad_() if starts else tensor

        with torch.enable_grad():
            tensors = self.executor.finish(frame, track)
            total = torch.zeros((), requires_grad=True)
            for output in self._outputs:
                rows = output.rows(tensors)
                probe = output.probe(rows.detach(), self._generator)
                total = total + (rows * probe).sum() * (count / max(len(rows), 1)) ** 0.5
            if not total.isfinite():
                raise InputError("the model gives NaN or infinite outputs on the calibration data")
            inputs = [tensors[value] for value in self._sources]
            found = torch.autograd.grad(total, inputs, materialize_grads=True)
        finite = (g if g.sum().isfinite() else g.nan_to_num(0, 0, 0) for g in found)
        detached = {value: tensor.detach() for value, tensor in tensors.items()}
        return detached, dict(zip(self._sources, finite, strict=True))
