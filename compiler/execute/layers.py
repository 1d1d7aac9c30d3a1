"""Linear layers and convolutions, as one matrix that maps rows of inputs to rows of outputs."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from ..graph import Node
from .ops import OPS, pad, window_pads


@dataclass(frozen=True)
class Layer:
    """A row is one token, or one patch of a feature map. Tensors carry the executor's item axis."""

    node: Node

    @staticmethod
    def fits(node: Node) -> bool:
        plain = node.op == "conv" and node.attrs["groups"] == 1 and not node.attrs["transposed"]
        return (plain or node.op == "linear") and node.inputs[0].varies and node.inputs[1].static

    @property
    def is_conv(self) -> bool:
        return self.node.op == "conv"

    @property
    def taps(self) -> int:
        """The columns that each input channel has, side by side."""
        return prod(self.node.inputs[1].shape[2:])

    @property
    def columns(self) -> int:
        return self.node.inputs[0].shape[1 if self.is_conv else -1] * self.taps

    @property
    def outputs(self) -> int:
        return self.node.output.shape[1 if self.is_conv else -1]

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight as (outputs, columns)."""
        return weight.flatten(1) if self.is_conv or self.node.attrs["transposed"] else weight.T

    def weight(self, matrix: Tensor) -> Tensor:
        """The inverse of `matrix`."""
        stored = matrix if self.is_conv or self.node.attrs["transposed"] else matrix.T
        return stored.reshape(self.node.inputs[1].shape)

    def apply(self, x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        """The layer's output, had it this matrix and bias."""
        weight = self.weight(matrix)
        y: Tensor = OPS[self.node.op](x.flatten(0, 1), weight, bias, **self.node.attrs)
        return y.reshape(*x.shape[:2], *y.shape[1:])

    def _channels_last(self, y: Tensor) -> Tensor:
        return y.movedim(2, -1) if self.is_conv else y

    def live_rows(self, gradient: Tensor) -> Tensor:
        """Marks the rows of a gradient at the output that are not all zero."""
        return self._channels_last(gradient).abs().amax(-1).flatten() > 0

    def output_rows(self, y: Tensor, chosen: Tensor) -> Tensor:
        return _pick(self._channels_last(y), y.ndim - 1, chosen)

    def input_rows(self, x: Tensor, chosen: Tensor) -> Tensor:
        """The rows that give `output_rows(y, chosen)`."""
        if not self.is_conv:
            return _pick(x, x.ndim - 1, chosen)
        attrs, kernel = self.node.attrs, self.node.inputs[1].shape[2:]
        x = x.flatten(0, 1)
        patches = pad(
            x, window_pads(x, attrs["pads"], kernel, attrs["strides"], attrs["dilations"])
        )
        windows = zip(kernel, attrs["strides"], attrs["dilations"], strict=True)
        for dim, (size, stride, dilation) in enumerate(windows, start=2):
            patches = patches.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return _pick(patches.movedim(1, 1 + len(kernel)), 1 + len(kernel), chosen)


def _pick(tensor: Tensor, row_axes: int, chosen: Tensor) -> Tensor:
    """Rows by their flat number, without copying the others."""
    places = np.unravel_index(chosen.numpy(), tensor.shape[:row_axes])
    return tensor[tuple(map(torch.from_numpy, places))].flatten(1)


def sample_rows(live: Tensor, count: float, generator: torch.Generator) -> Tensor:
    """Up to `count` of the rows that `live` marks, in order."""
    rows = live.nonzero()[:, 0]
    return rows[torch.randperm(len(rows), generator=generator)[: ceil(count)]].sort().values
