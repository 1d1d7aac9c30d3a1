"""Streams the samples forwards and backwards through the unpruned graph, and gathers statistics."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from ..compiler.barriers import Barrier
from ..compiler.execute.gradients import Gradients
from ..compiler.execute.layers import Layer, rows_for, sample_rows
from ..compiler.execute.moments import Moments, Statistics
from ..compiler.execute.outputs import Output
from ..compiler.graph import Axis, Feeds, Value
from .gates import gate_mean
from .job import Job


def calibrate(job: Job) -> None:
    if not job.chunks or not job.legal:
        return
    ranking = job.chunks[: len(job.chunks) - len(job.weighing_chunks)]
    calibration = _Calibration(job, sum(map(len, ranking)))
    for chunk in job.progress(ranking, "Calibrating"):
        calibration.add(chunk)
    job.statistics = calibration.statistics
    # The refit uses every chunk, and only a backward pass tells which of their rows matter.
    if len(ranking) < len(job.chunks) and calibration.found_padding:
        for chunk in job.progress(job.chunks[len(ranking) :], "Finding padding"):
            calibration.add(chunk)


class _Calibration:
    def __init__(self, job: Job, items: int) -> None:
        analysis, graph = job.analysis, job.analysis.graph
        self.statistics = Statistics(row_weights=defaultdict(list))
        self._items, self._seen = items, 0
        self.found_padding = False
        self._generator = torch.Generator().manual_seed(job.seed)
        nodes = [node for node in graph.needed_for(graph.observed) if node.output.varies]
        self._layers = [Layer(node) for node in nodes if Layer.fits(node)]
        read = [
            (node, axis)
            for node in nodes
            for axis in analysis.rules[node].contracted
            if job.legal.keys() & analysis.shares(axis).keys()
        ]
        self._ranked = {node for node, _ in read if Layer.fits(node)}
        # A recurrent layer reads its own state, which only its output shows.
        self._other_reads = {
            axis if axis.value.varies else node.output.axis(-1): None
            for node, axis in read
            if not Layer.fits(node)
        }
        sources = [layer.node.output for layer in self._layers] + [
            a.value for a in self._other_reads
        ]
        seen = [node.inputs[0] for node in self._ranked]
        self._gates = [choice for choice in job.legal if isinstance(choice, Barrier)]
        seen += [value for gate in self._gates for value in (gate.gate, gate.features) if value]
        self._gradients = Gradients(analysis, sources, seen, self._generator)

    def add(self, chunk: list[Feeds]) -> None:
        tensors, gradients = self._gradients.run(chunk)
        for layer in self._layers:
            self._add_layer(layer, tensors, gradients[layer.node.output], len(chunk))
        self._seen += len(chunk)
        means = self.statistics.gate_means
        for gate in self._gates:
            assert gate.gate is not None
            mean = gate_mean(gate, tensors[gate.gate], tensors[gate.features])
            means[gate] = means.get(gate, mean).lerp(mean, len(chunk) / self._seen)
        for axis in self._other_reads:
            self._add_saliency(axis, tensors[axis.value], gradients[axis.value])

    def _add_layer(
        self, layer: Layer, tensors: dict[Value, Tensor], gradient: Tensor, items: int
    ) -> None:
        node, statistics = layer.node, self.statistics
        weights = layer.row_weights(gradient)
        if not weights.any():
            # Something without a derivative, such as a threshold, lies between here and the output.
            output = Output(node.output, "features", None)
            y = tensors[node.output].flatten(0, 1).flatten(1)
            gradient = output.probe(y, self._generator).view(gradient.shape)
            weights = layer.row_weights(gradient)
        statistics.row_weights[node].append(weights)
        live = weights > 0
        # Rows that are dead in every item, as behind a class token, can be foreseen.
        self.found_padding |= float(live.sum()) < 0.9 * items * float(live.any(0).sum())
        if node not in self._ranked:
            return
        wanted = rows_for(layer.columns) * items / self._items
        chosen = sample_rows(weights, wanted, self._generator)
        rows = layer.input_rows(tensors[node.inputs[0]], chosen)
        if node not in statistics.inputs:
            statistics.inputs[node] = Moments(rows.mean(0))
            statistics.gradients[node] = Moments(rows.new_zeros(layer.outputs))
        statistics.inputs[node].add(rows)
        chosen = sample_rows(live, wanted, self._generator)
        weight = float(live.sum()) / len(chosen) / self._items
        statistics.gradients[node].add(layer.output_rows(gradient, chosen) * weight**0.5)

    def _add_saliency(self, axis: Axis, tensor: Tensor, gradient: Tensor) -> None:
        effect = (
            (tensor * gradient).movedim(axis.dim + 1, 1).reshape(len(tensor), axis.size, -1).sum(2)
        )
        saliency = self.statistics.saliency
        saliency[axis] = saliency.get(axis, 0) + effect.square().sum(0) / (2 * self._items)
