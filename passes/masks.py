"""Says how much sparsity became shape, and what the rest would need in order to pay."""

from __future__ import annotations

import timeit
import warnings
from math import prod

import numpy as np
import torch
from torch import Tensor

from ..compiler.execute.executor import Executor
from ..compiler.execute.layers import Layer
from ..compiler.execute.ops import product
from ..compiler.report import Masks
from ..compiler.sparsity import INDEX_BYTES
from .job import Job

SPARSITIES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
MOST_ROWS = 1024


def account_for_masks(job: Job) -> None:
    """After a compile, only for the patterns that no hardware speeds up."""
    pattern, cut = job.settings.pattern, job.cut
    if job.goal is not None and (pattern is None or pattern.bundle):
        return
    executor = Executor(job.analysis, (), cut, job.refitted if job.goal else None)
    layers = {
        n.inputs[1]: Layer(n)
        for n in job.analysis.graph.nodes
        if n.op in ("conv", "linear") and n.inputs[1].static
    }
    if not layers:
        return
    zeros = {weight: (executor.static(weight) == 0).numpy() for weight in layers}
    left = {weight: cut.take(weight, marks) for weight, marks in zeros.items()}
    before, after = (sum(int(marks.sum()) for marks in side.values()) for side in (zeros, left))
    remaining = after / sum(marks.size for marks in left.values())
    sparsest = max(left, key=lambda weight: left[weight].sum())
    layer, element = (
        layers[sparsest],
        2 if sparsest.dtype.endswith("16") else np.dtype(sparsest.dtype).itemsize,
    )
    shape = layer.matrix(torch.from_numpy(left[sparsest])).shape
    rows = min(layer.node.output.size // layer.outputs, MOST_ROWS)
    job.masks = Masks(
        zeros_before=before / sum(weight.size for weight in layers),
        zeros_became_shape=1 - after / before if before else 0.0,
        zeros_after=remaining,
        bytes_break_even=INDEX_BYTES
        / (INDEX_BYTES + element * prod(pattern.tile if pattern else ())),
        time_break_even=_time_break_even(shape, rows) if remaining >= 0.01 else None,
    )


def _time_break_even(shape: torch.Size, rows: int) -> float | None:
    """The least sparsity at which torch's compressed-row product beats its dense one."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (
        torch.rand(shape, generator=generator),
        torch.rand(rows, shape[1], generator=generator),
    )
    dense = min(timeit.repeat(lambda: product(x, weight), number=1, repeat=9))
    columns = x.T.contiguous()

    def sparse_time(matrix: Tensor) -> float:
        with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta
            compressed = matrix.to_sparse_csr()
        return min(timeit.repeat(lambda: compressed @ columns, number=1, repeat=5))

    return next((s for s in SPARSITIES if sparse_time(weight * (weight > s)) < dense), None)
