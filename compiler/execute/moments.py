"""Streaming means and covariances."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..graph import Axis, Node

# Rows are multiplied in blocks of about this many elements, as adding a product is not free.
BLOCK_ELEMENTS = 2**22


def gram(rows: Tensor) -> Tensor:
    """`rows.T @ rows`. numpy uses the symmetry, which halves the work; torch does not."""
    array = rows.numpy()
    return torch.from_numpy(array.T @ array)


class Moments:
    """Sums of rows and of their outer products, taken about `origin` to keep float32 accurate."""

    def __init__(self, origin: Tensor) -> None:
        self.origin, self.count = origin, 0
        self._sum = torch.zeros(len(origin), dtype=torch.float64)
        self._products = torch.zeros(len(origin), len(origin))
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)
        self._waiting.append(rows.float() - self.origin)
        if sum(block.numel() for block in self._waiting) >= BLOCK_ELEMENTS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            self._sum += rows.sum(0)
            self._products += gram(rows)

    def mean(self) -> Tensor:
        self._flush()
        return self.origin + self._sum / max(self.count, 1)

    def scatter(self, about: Tensor) -> Tensor:
        """The sum of outer products of the rows less `about`, in float64."""
        self._flush()
        shift = (self.origin - about).double()
        half = torch.outer(self._sum + self.count * shift / 2, shift)
        return half.add(half.T).add_(self._products)


@dataclass
class Statistics:
    """What calibration learns about the unpruned model."""

    inputs: dict[Node, Moments] = field(default_factory=dict)
    # For each layer, the summed outer products of the gradients at its output.
    fisher: dict[Node, Tensor] = field(default_factory=dict)
    # The loss of zeroing each position, on axes that something other than a plain layer reads.
    saliency: dict[Axis, Tensor] = field(default_factory=dict)
    # For each layer and chunk, the rows that reach the output: not those of padding tokens.
    live: dict[Node, list[Tensor]] = field(default_factory=dict)
