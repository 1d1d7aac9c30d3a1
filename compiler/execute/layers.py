"""Linear layers and convolutions, as one matrix that maps rows of inputs to rows of outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from ..cut import Cut
from ..graph import Node, Value
from .executor import Executor
from .ops import OPS, pad, product, window_pads
from .writeback import Slot, bias_slot

# A covariance costs the square of the width for each row, so wide layers get fewer rows a column.
FEWEST_ROWS_A_COLUMN, MOST_ROWS_A_COLUMN, PRODUCTS = 12, 64, 2e11
FEWEST_ROWS = 16384  # enough for a covariance that is never inverted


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

    def effect(
        self,
        matrix: Tensor,
        bias: Tensor,
        tensors: Mapping[Value, Tensor],
        slopes: Mapping[Value, Tensor],
    ) -> Tensor:
        """For each item, the first-order effect of adding these. It is computed in their type."""
        x, gradient = tensors[self.node.inputs[0]], slopes[self.node.output]
        batch = x.flatten(0, 1).to(matrix.dtype)
        y: Tensor = OPS[self.node.op](batch, self.weight(matrix), bias, **self.node.attrs)
        effects = y.reshape(gradient.shape) * gradient
        return effects.sum(tuple(range(1, effects.ndim)), dtype=torch.float32)

    def kept(self, cut: Cut) -> tuple[Tensor, Tensor]:
        """The outputs and the columns that stay, in their new order."""
        rule = cut.analysis.rules[self.node]
        outputs, channels = (
            np.arange(axis.size) if (kept := cut.kept(axis)) is None else kept
            for axis in (rule.produced[0], rule.contracted[0])
        )
        columns = channels[:, None] * self.taps + np.arange(self.taps)
        return torch.as_tensor(outputs), torch.as_tensor(columns.ravel())

    def kept_matrix(self, executor: Executor) -> Tensor:
        outputs, columns = self.kept(executor.cut)
        return self.matrix(executor.static(self.node.inputs[1]))[outputs][:, columns]

    def absorbed(self, executor: Executor, mean: Tensor) -> Tensor:
        """The part of its inputs that a refit gets for free: their mean, if there is a bias."""
        return mean if bias_slot(executor, self.node) else torch.zeros_like(mean)

    def add_to_kept(self, executor: Executor, slot: Slot, change: Tensor) -> None:
        outputs, columns = self.kept(executor.cut)
        whole = change.new_zeros(self.outputs, self.columns)
        whole[outputs[:, None], columns] = change
        slot.add(executor, self.weight(whole))

    @property
    def statistics_bytes(self) -> int:
        return 4 * (self.columns**2 + min(self.columns, self.outputs) ** 2)

    @property
    def widens(self) -> bool:
        """If so, it is cheaper to work with the gradient at the columns than at the outputs."""
        return self.outputs > self.columns

    def _channels_last(self, y: Tensor) -> Tensor:
        return y.movedim(2, -1) if self.is_conv else y

    def row_weights(self, gradient: Tensor) -> Tensor:
        """Each row's share of its item's gradient, by which a class token is not outvoted."""
        sizes: Tensor = torch.linalg.vector_norm(self._channels_last(gradient), dim=-1)
        weights = sizes.float().reshape(len(gradient), -1)
        return weights / weights.sum(1, keepdim=True).clamp_min(1e-30)

    def slopes(self, gradient: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
        """Rows of the gradient at the outputs, or at the columns if the layer `widens`."""
        rows = self.output_rows(gradient, chosen).float()
        return product(rows, self.matrix(weight).T.float()) if self.widens else rows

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
    places = np.unravel_index(chosen.numpy(force=True), tensor.shape[:row_axes])
    return tensor[tuple(map(torch.as_tensor, places))].flatten(1)


def rows_for(columns: int) -> float:
    """How many rows estimate a covariance well enough to invert it."""
    affordable = min(PRODUCTS / columns**2, MOST_ROWS_A_COLUMN * columns)
    return max(affordable, FEWEST_ROWS_A_COLUMN * columns, FEWEST_ROWS)


def sample_rows(weights: Tensor, count: float, generator: torch.Generator) -> Tensor:
    """Up to `count` rows, in order, each about as often as its weight says."""
    count = max(1, min(ceil(count), int(weights.count_nonzero())))
    ends = weights.flatten().double().cumsum(0)
    # One draw from each of `count` equal slices, so that equal weights give each row once.
    draws = torch.arange(count) + torch.rand(count, dtype=torch.float64, generator=generator)
    return torch.searchsorted(ends, draws * ends[-1] / count, right=True).clamp_max(len(ends) - 1)
