"""Gives every choice its loss curve, in waves whose statistics fit in memory."""

from __future__ import annotations

from collections.abc import Iterator

from ..compiler.execute.layers import Layer
from ..compiler.groups import Group
from ..compiler.sparsity import SparseLayer
from .calibrate import calibrate
from .excite import rank_gates
from .heads import rank_heads
from .job import WAVE_BYTES, Job
from .magnitude import rank_by_magnitude
from .rescale import rescale_losses
from .sparsity import rank_sparse
from .surgeon import rank_by_surgeon


def rank(job: Job) -> None:
    if not job.chunks:
        rank_by_magnitude(job)
        return
    for index, wave in enumerate(_waves(job) if job.legal or job.sparse else ()):
        with job.stage("calibrate"):
            calibrate(job, wave, is_first=not index)
        with job.stage("eliminate"):
            rank_sparse(job, [layer for layer in wave if isinstance(layer, SparseLayer)])
            rank_by_surgeon(job, [group for group in wave if isinstance(group, Group)])
            if not index:
                rank_gates(job)
                rank_heads(job)
        with job.stage("rescale_losses"):
            rescale_losses(job)


def _waves(job: Job) -> Iterator[list[Group | SparseLayer]]:
    """Each costs a pass over the samples, so all but very large models have one."""
    wave: list[Group | SparseLayer] = []
    layers: set[Layer] = set()
    for group in (choice for choice in job.legal if isinstance(choice, Group | SparseLayer)):
        own = set(job.readers(group))
        if wave and sum(layer.statistics_bytes for layer in layers | own) > WAVE_BYTES:
            yield wave
            wave, layers = [], set()
        wave.append(group)
        layers |= own
    yield wave
