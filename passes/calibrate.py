"""Streams the samples forwards and backwards through the unpruned graph, and gathers statistics."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..compiler.barriers import Barrier
from ..compiler.criteria import CRITERIA
from ..compiler.execute.gradients import Gradients
from ..compiler.execute.layers import FEWEST_ROWS, Layer, rows_for, sample_rows
from ..compiler.execute.memory import release_memory
from ..compiler.execute.moments import Moments
from ..compiler.execute.outputs import Output
from ..compiler.graph import Axis, Feeds, Value
from ..compiler.groups import Group
from ..compiler.sparsity import SparseLayer
from .excite import gate_mean
from .job import Job

SPREAD_ROWS = 64  # of each chunk
RELEASING_CHUNK = 8  # more often, mapping the memory again would cost time


def calibrate(job: Job, groups: Sequence[Group | SparseLayer], is_first: bool) -> None:
    """For these groups; the first time, also for all that is no group."""
    calibration = _Calibration(job, groups, is_first)
    for done, chunk in enumerate(job.progress(job.ranking_chunks, "Calibrating"), start=1):
        calibration.add(chunk)
        if not done % RELEASING_CHUNK:
            release_memory()
    # The refit uses every chunk, and only a backward pass tells which of their rows matter.
    if is_first and calibration.found_padding:
        for chunk in job.progress(job.chunks[len(job.ranking_chunks) :], "Finding padding"):
            calibration.add(chunk, ranks=False)


class _Calibration:
    def __init__(self, job: Job, groups: Sequence[Group | SparseLayer], is_first: bool) -> None:
        analysis, graph = job.analysis, job.analysis.graph
        self._statistics, self._is_first = job.statistics, is_first
        self._items, self._seen = sum(map(len, job.ranking_chunks)), 0
        self.found_padding = False
        self._generator = job.generator()
        nodes = [node for node in graph.needed_for(graph.observed) if node.output.varies]
        read = [
            (node, axis)
            for node in nodes
            for axis in analysis.rules[node].contracted
            if analysis.shares(axis).keys() & groups
        ]
        self._ranked = {layer.node for group in groups for layer in job.readers(group)}
        self._ranked &= set(nodes)
        self._sparse = {layer.node for layer in job.sparse if is_first}
        self._layers = [
            Layer(n) for n in nodes if n in self._ranked or (is_first and Layer.fits(n))
        ]
        # A recurrent layer reads its own state, which only its output shows.
        self._salient = {
            axis if axis.value.varies else node.output.axis(-1): not Layer.fits(node)
            for node, axis in read
            if not Layer.fits(node) or job.settings.criterion in CRITERIA
        }
        self._gates = [c for c in job.legal if isinstance(c, Barrier) and is_first]
        self._bases = [b for own in job.statistics.bases.values() for b in own if is_first]
        sources = [layer.node.output for layer in self._layers]
        sources += [axis.value for axis in self._salient] + [basis.probe for basis in self._bases]
        seen = [node.inputs[0] for node in self._ranked | self._sparse]
        seen += [value for gate in self._gates for value in (gate.gate, gate.features) if value]
        self._gradients = Gradients(analysis, sources, seen, self._generator, job.is_rough)

    def add(self, chunk: list[Feeds], ranks: bool = True) -> None:
        tensors, gradients = self._gradients.run(chunk)
        for layer in self._layers:
            gradient, weights = self._weighted(layer, tensors, gradients[layer.node.output])
            if ranks and layer.node in self._ranked:
                self._add_layer(layer, tensors[layer.node.inputs[0]], gradient, weights)
            if layer.node in self._sparse:
                self._add_spread(layer, tensors[layer.node.inputs[0]], weights)
        self._seen += len(chunk)
        means = self._statistics.gate_means
        for gate in self._gates:
            assert gate.gate is not None
            mean = gate_mean(gate, tensors[gate.gate].float(), tensors[gate.features])
            means[gate] = means.get(gate, mean).lerp(mean, len(chunk) / self._seen)
        for basis in self._bases if ranks else ():
            basis.add(tensors[basis.probe], gradients[basis.probe])
        for axis in self._salient if ranks else ():
            self._add_saliency(axis, tensors[axis.value], gradients[axis.value])

    def _weighted(
        self, layer: Layer, tensors: dict[Value, Tensor], gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient at a layer's output, and how much each row matters."""
        node, weights = layer.node, layer.row_weights(gradient)
        if not weights.any():
            # Something without a derivative, such as a threshold, lies between here and the output.
            output = Output(node.output, "features", None)
            y = tensors[node.output].float().flatten(0, 1).flatten(1)
            gradient = output.probe(y, self._generator).view(gradient.shape)
            weights = layer.row_weights(gradient)
        if self._is_first:
            self._statistics.row_weights.setdefault(node, []).append(weights)
        live = weights > 0
        # Rows that are dead in every item, as behind a class token, can be foreseen.
        self.found_padding |= float(live.sum()) < 0.9 * len(live) * float(live.any(0).sum())
        return gradient, weights

    def _add_layer(self, layer: Layer, x: Tensor, gradient: Tensor, weights: Tensor) -> None:
        node, statistics, share = layer.node, self._statistics, len(x) / self._items
        chosen = sample_rows(weights, rows_for(layer.columns) * share, self._generator)
        rows = layer.input_rows(x, chosen).float()
        width, live = min(layer.columns, layer.outputs), weights > 0
        if node not in statistics.inputs:
            statistics.inputs[node] = Moments(rows.mean(0))
            statistics.gradients[node] = Moments(rows.new_zeros(width))
        statistics.inputs[node].add(rows)
        chosen = sample_rows(live, FEWEST_ROWS * share, self._generator)
        slopes = layer.slopes(gradient, self._gradients.executor.static(node.inputs[1]), chosen)
        statistics.gradients[node].add(
            slopes * (float(live.sum()) / len(chosen) / self._items) ** 0.5
        )

    def _add_spread(self, layer: Layer, x: Tensor, weights: Tensor) -> None:
        rows = layer.input_rows(x, sample_rows(weights, SPREAD_ROWS, self._generator)).float()
        spreads = self._statistics.spreads
        spreads[layer.node] = spreads.get(layer.node, 0) + rows.var(0, correction=0)

    def _add_saliency(self, axis: Axis, tensor: Tensor, gradient: Tensor) -> None:
        effect = (tensor * gradient).float().movedim(axis.dim + 1, 1)
        effect = effect.reshape(len(tensor), axis.size, -1).sum(2)
        statistics = self._statistics
        saliency = statistics.saliency if self._salient[axis] else statistics.first_order
        saliency[axis] = saliency.get(axis, 0) + effect.square().sum(0) / (2 * self._items)
