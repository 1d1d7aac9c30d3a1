"""Streaming ridge regression, with the ridge chosen on rows that it was not fitted to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .moments import Moments, floored, ridge_for
from .ops import product

# As shares of each column's variance, strongest first.
RIDGES = (30.0, 3.0, 0.3, 0.03, 0.003, 0.0003)


class _Fold:
    def __init__(self, origin: Tensor, outputs: int) -> None:
        self.inputs = Moments(origin)
        self.target_sum = torch.zeros(outputs, dtype=torch.float64)
        self._cross = torch.zeros(len(origin), outputs)

    def add(self, rows: Tensor, targets: Tensor) -> None:
        self.inputs.add(rows)
        self.target_sum += targets.sum(0)
        self._cross += product((rows - self.inputs.origin).T, targets.T)

    def equations(self, mean: Tensor, target_mean: Tensor) -> tuple[Tensor, Tensor]:
        """The normal equations of rows and targets less those means."""
        inputs = self.inputs
        cross = self._cross + torch.outer(inputs.origin - mean, self.target_sum)
        cross -= torch.outer((inputs.mean() - mean) * inputs.count, target_mean)
        return inputs.scatter(mean), cross


class Fit(NamedTuple):
    matrix: Tensor  # (outputs, columns)
    intercept: Tensor
    mean: Tensor  # of the rows, if there is an intercept
    covariance: Tensor  # about that, with a ridge that makes it safe to invert


class Ridge:
    def __init__(self) -> None:
        self._folds: list[_Fold] = []

    def add(self, rows: Tensor, targets: Tensor, *, checks: bool) -> None:
        """Rows that `check` choose the ridge first, and then join the fit."""
        rows, targets = rows.float(), targets.float()
        if not self._folds:
            self._folds = [_Fold(rows.mean(0), targets.shape[1]) for _ in range(2)]
        self._folds[checks].add(rows, targets)

    def solve(self, *, intercept: bool) -> Fit:
        count = sum(fold.inputs.count for fold in self._folds)
        share = intercept / count
        mean = torch.stack([f.inputs.mean() * f.inputs.count for f in self._folds]).sum(0) * share
        target_mean = torch.stack([fold.target_sum for fold in self._folds]).sum(0) * share
        (scatter, cross), (check_scatter, check_cross) = (
            f.equations(mean, target_mean) for f in self._folds
        )
        spread = scatter.diagonal() + check_scatter.diagonal()
        spread = floored(spread, mean, count)

        def fitted(ridge: float) -> Tensor:
            factor = torch.linalg.cholesky(
                scatter.diagonal_scatter(scatter.diagonal() + ridge * spread)
            )
            return torch.cholesky_solve(cross, factor)

        def error(ridge: float) -> float:
            matrix = fitted(ridge).float()
            return float(
                (matrix * (product(check_scatter.float(), matrix.T) - 2 * check_cross)).sum()
            )

        # The error is close to unimodal in the ridge, so walk downhill from the likeliest one.
        place = 1 + sum(count > len(mean) * rows for rows in (1, 4, 24))
        if self._folds[True].inputs.count:
            errors = {place: error(RIDGES[place])}
            for direction in (1, -1):
                while 0 <= (step := place + direction) < len(RIDGES) and step not in errors:
                    errors[step] = error(RIDGES[step])
                    place = min(errors, key=errors.__getitem__)
        scatter += check_scatter
        cross += check_cross
        matrix = fitted(RIDGES[place])
        scatter.diagonal().add_(ridge_for(len(mean), count) * spread)
        return Fit(matrix.T.float(), (target_mean - mean @ matrix).float(), mean.float(), scatter)
