"""Refits the surviving weights, front to back, by least squares.

A layer sees the pruned model's own activations and aims at the unpruned model's output, so it
also repairs what went wrong before it. A layer that ends a residual branch aims at the sum.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..compiler.execute.bases import OutputMap
from ..compiler.execute.executor import Executor, Frame, widened
from ..compiler.execute.layers import Layer, rows_for, sample_rows
from ..compiler.execute.memory import release_memory
from ..compiler.execute.ops import product
from ..compiler.execute.ridge import Ridge
from ..compiler.execute.sparse import by_surgeon
from ..compiler.execute.writeback import Slot, bias_slot
from ..compiler.graph import Array, Node, Value
from .excite import fold_gates
from .heads import turn_heads
from .job import Job
from .sparsity import is_sparse

# What the activations in flight may take. Early layers have large maps and need few samples, so
# chunks join the sweep as maps shrink.
FRAME_BYTES = 2 * 2**30
CHECKING_CHUNK = 4  # every so many chunks check the ridge


def refit(job: Job) -> None:
    job.refitted = job.folded = {}
    if job.chunks and not job.cut.is_empty:
        job.refitted = _Sweep(job).run() or job.folded


@dataclass(frozen=True)
class _Branch:
    """How a layer's output reaches a residual sum: through `path`, to be added to `skip`."""

    path: list[Node]
    skip: Value


class _Sweep:
    def __init__(self, job: Job) -> None:
        self.job, self.graph = job, job.analysis.graph
        self.dense = Executor(job.analysis, self.graph.observed, rough=job.is_rough)
        self.pruned = Executor(job.analysis, self.graph.observed, job.cut, rough=job.is_rough)
        self._position = {node: index for index, node in enumerate(self.dense.nodes)}
        observed = self.graph.observed
        self._ends = {*observed, *(v for y in observed if y.producer for v in y.producer.inputs)}
        self._frames: list[tuple[Frame, Frame]] = []
        self._generator = job.generator()
        self._maps: list[tuple[Node, OutputMap]] = []

    def run(self) -> dict[Value, Array]:
        job = self.job
        folded, scalings = fold_gates(self.pruned, job.statistics.gate_means)
        turned, turns = turn_heads(self.pruned, job.statistics.bases)
        written, self._maps = folded + turned, scalings + turns
        job.folded = self._compact(written)
        layers = self._damaged_layers()
        rooms = self._chunks_that_fit([node for node, _ in layers])
        for (node, slot), room in job.progress(list(zip(layers, rooms, strict=True)), "Refitting"):
            del self._frames[room:]
            for chunk in job.chunks[len(self._frames) : room]:
                self._frames.append((self.dense.start(chunk), self.pruned.start(chunk)))
            written += self._refit(Layer(node), slot)
            release_memory()
        return self._compact(written)

    def _compact(self, values: list[Value]) -> dict[Value, Array]:
        return {v: self.pruned.compact(v) for v in values}

    def _damaged_layers(self) -> list[tuple[Node, Slot]]:
        damaged, layers = set[Value](), []
        cut = self.job.cut
        for node in self.dense.nodes:
            if node in cut.dropped:
                continue
            rule = self.job.analysis.rules[node]
            is_cut = any(
                cut.size(a) < a.size for a in rule.contracted + rule.paired + rule.statistics
            )
            is_cut = is_cut or any(value.producer in cut.bypassed for value in node.inputs)
            if node in cut.sparse and not is_sparse(self.pruned, node, cut.sparse[node]):
                is_cut = True
            if is_cut or node in cut.bypassed or damaged.intersection(node.inputs):
                damaged.update(node.outputs)
            slot = node in self.job.statistics.row_weights and Slot.of(self.pruned, node.inputs[1])
            branch = self._branch(node) if slot else None
            # Least squares shrinks what it cannot predict, which distorts a nonlinearity after it.
            # So a layer that has all its inputs is refitted only before a sum or an output.
            is_hurt = node.output in damaged and (is_cut or branch or node.output in self._ends)
            if slot and (is_hurt or (branch and branch.skip in damaged)):
                damaged.add(node.output)
                layers.append((node, slot))
        return layers

    def _chunks_that_fit(self, layers: list[Node]) -> list[int]:
        """For each layer, how many chunks fit in memory from there on.

        An output, such as the scores of a vocabulary, limits only its own layer.
        """
        nodes = self.dense.nodes
        change, widths = np.zeros(len(nodes) + 1), dict[Value, int]()

        def note_width(value: Value, tensor: Tensor) -> Tensor:
            widths[value] = tensor.element_size()
            return tensor

        self.dense.run(self.job.chunks[0][:1], note_width)
        for value, (born, dies) in self.dense.lifetimes().items():
            size = widths.get(value, 4) * value.size
            change[born] += size
            change[dies + 1] -= size
        held = np.cumsum(change)[[self._position[node] for node in layers]]
        inner = held * [node.output not in self._ends for node in layers]
        peaks = np.maximum(held, np.maximum.accumulate(inner[::-1])[::-1])
        peaks *= 2 * len(self.job.chunks[0]) * self._growth()
        return [max(CHECKING_CHUNK, int(FRAME_BYTES // max(peak, 1))) for peak in peaks]

    def _growth(self) -> float:
        """How much larger than the example the largest calibration item is."""
        sizes = (sum(array.size for array in chunk[0].values()) for chunk in self.job.chunks)
        return max(sizes) / sum(value.size for value in self.graph.inputs)

    def _refit(self, layer: Layer, slot: Slot) -> list[Value]:
        node, position = layer.node, self._position[layer.node]
        (outputs, columns), weight = layer.kept(self.job.cut), layer.kept_matrix(self.pruned)
        own_bias = self.pruned.static(node.inputs[2])[outputs] if node.inputs[2:] else 0
        branch, ridge = self._branch(node), Ridge()
        wanted = rows_for(len(columns)) / len(self._frames)
        for index, (dense, pruned) in enumerate(self._frames):
            self.dense.advance(dense, position + 1)
            self.pruned.advance(pruned, position)
            target = widened(dense.tensors[node.output])
            for rewritten, changed in self._maps:
                target = changed(target) if rewritten is node else target
            if branch:
                target = target + self._pulled_back(branch, node.output, dense, pruned)
            weights = self.job.statistics.weights_of(
                node, index, len(target), target[0].numel() // layer.outputs
            )
            chosen = sample_rows(weights, wanted, self._generator)
            rows = layer.input_rows(pruned.tensors[node.inputs[0]], chosen)
            rows = widened(rows.index_select(1, columns))
            error = (
                layer.output_rows(target, chosen).index_select(1, outputs)
                - own_bias
                - product(rows, weight)
            )
            ridge.add(rows, error, checks=index % CHECKING_CHUNK == 1)

        bias = bias_slot(self.pruned, node)
        fit = ridge.solve(intercept=bias is not None)
        change, intercept = fit.matrix, fit.intercept
        if pattern := self.job.cut.sparse.get(node):
            dense_weight = (weight + change).float()
            change = by_surgeon(dense_weight, fit.covariance, pattern, layer.taps) - weight
            intercept = intercept + (fit.matrix - change).float() @ fit.mean
        layer.add_to_kept(self.pruned, slot, change)
        if bias is None:
            return [slot.stored]
        shift = torch.zeros(layer.outputs).index_copy(0, outputs, intercept * bias[1])
        bias[0].add(self.pruned, shift)
        return [slot.stored, bias[0].stored]

    def _branch(self, layer: Node) -> _Branch | None:
        """Only where the way to the sum scales and moves elements, and the skip is known."""
        path, value = list[Node](), layer.output
        while node := self.graph.only_reader(value):
            others = [operand for operand in node.operands if operand is not value]
            if not all(self._known_before(operand, layer) for operand in others):
                break
            if node.is_sum and others:
                return _Branch(path, others[0])
            is_affine = node.op in ("batch_norm", "reshape", "transpose") or node.computes(
                "Add", "Cast", "Identity", "Mul"
            )
            if not is_affine or (not others and len(node.inputs) > 1):
                break
            if any(v.varies for v in others) or node.output.size != value.size:
                break
            path.append(node)
            value = node.output
        return None

    def _known_before(self, value: Value, layer: Node) -> bool:
        return (
            value.static
            or not value.producer
            or self._position[value.producer] < self._position[layer]
        )

    def _pulled_back(self, branch: _Branch, output: Value, dense: Frame, pruned: Frame) -> Tensor:
        """The change of a layer's output that makes up for the error in the skip."""

        def through(tensor: Tensor) -> Tensor:
            value = output
            for node in branch.path:
                operands = [
                    tensor if v is value else self.pruned.read(pruned, v) for v in node.operands
                ]
                (tensor,), value = self.pruned.call(node, operands), node.output
            return tensor

        error = widened(dense.tensors[branch.skip]) - pruned.tensors[branch.skip]
        shape = dense.tensors[output].shape
        with torch.enable_grad():
            zeros = torch.zeros(shape, dtype=error.dtype, requires_grad=True)
            base = through(zeros)
            gain = (through(torch.ones_like(zeros[:1])) - base[:1]).detach().square()
            # A channel that the branch has all but switched off should not be forced back on.
            return torch.autograd.grad(base, zeros, error / (gain + 1e-2 * gain.mean() + 1e-30))[0]
