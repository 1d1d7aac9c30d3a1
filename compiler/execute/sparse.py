"""Chooses a weight's zeros and refits the rest, by Optimal Brain Surgeon, column by column."""

from __future__ import annotations

import torch
from torch import Tensor

from ..sparsity import Pattern
from .ops import product

# The errors of about this many columns are passed on to the later ones in one product.
PANEL = 128
POLISHING_STEPS = 12


def _by_tap(columns: int, taps: int) -> Tensor:
    """The order in which the channels of each kernel position lie side by side."""
    return torch.arange(columns).view(-1, taps).T.flatten()


def _keep(scores: Tensor, pattern: Pattern) -> Tensor:
    if pattern.bundle:
        tiles = scores.reshape(-1, pattern.bundle)
    else:
        rows, columns = pattern.tile
        tiles = (
            scores.reshape(-1, rows, scores.shape[1] // columns, columns).sum((1, 3)).view(1, -1)
        )
    count = min(round(pattern.zeros * tiles.shape[1]), tiles.shape[1] - 1)
    weakest = tiles.topk(count, largest=False, sorted=False).indices
    keep = torch.ones_like(tiles, dtype=torch.bool).scatter_(1, weakest, False)
    if pattern.bundle:
        return keep.view(scores.shape)
    keep = keep.view(len(scores) // rows, -1)
    return keep.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def by_magnitude(matrix: Tensor, pattern: Pattern, taps: int) -> Tensor:
    order = _by_tap(matrix.shape[1], taps)
    return matrix * _keep(matrix[:, order].square(), pattern)[:, order.argsort()]


def by_surgeon(matrix: Tensor, covariance: Tensor, pattern: Pattern, taps: int) -> Tensor:
    """The sparse matrix whose outputs are nearest to this one's. `covariance` has its ridge."""
    order = _by_tap(matrix.shape[1], taps)
    scale = covariance.diagonal().sqrt()[order]
    correlation = (covariance[order][:, order] / scale / scale[:, None]).float()
    dense = matrix[:, order] * scale.float()
    sparse, keep = _eliminate(dense, correlation, pattern)
    sparse = _polished(sparse, keep, dense, correlation)
    return (sparse / scale.float())[:, order.argsort()]


def _eliminate(dense: Tensor, correlation: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Each column's error goes to the columns after it, which are still free."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(correlation))
    factor = torch.linalg.cholesky(inverse)
    columns, keep = dense.T.clone(memory_format=torch.contiguous_format), list[Tensor]()
    unit = pattern.bundle or pattern.tile[1]
    panel = max(PANEL // unit, 1) * unit
    for start in range(0, len(columns), panel):
        own = slice(start, start + panel)
        part, local, errors = columns[own], factor[own, own], []
        for at in range(len(part)):
            if at % (span := pattern.bundle or panel) == 0:
                scores = part[at : at + span] / local.diagonal()[at : at + span, None]
                keep += _keep(scores.T.square(), pattern).T
            errors.append(part[at] * ~keep[start + at] / local[at, at])
            part[at:].addr_(local[at:, at], errors[-1], alpha=-1)
        columns[own.stop :] -= product(factor[own.stop :, own], torch.stack(errors, 1))
    mask = torch.stack(keep, 1)
    return columns.T * mask, mask


def _polished(sparse: Tensor, keep: Tensor, dense: Tensor, correlation: Tensor) -> Tensor:
    """Conjugate gradients on each row's survivors, so early columns make up for late ones."""
    direction = residual = product(dense - sparse, correlation) * keep
    size = residual.square().sum(1, keepdim=True)
    for _ in range(POLISHING_STEPS):
        pushed = product(direction, correlation) * keep
        step = size / (direction * pushed).sum(1, keepdim=True).clamp_min(1e-30)
        sparse, residual = sparse + step * direction, residual - step * pushed
        size, before = residual.square().sum(1, keepdim=True), size
        direction = residual + size / before.clamp_min(1e-30) * direction
    return sparse
