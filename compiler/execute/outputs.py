"""How far a model's outputs are from the original's, and the gradients of that distance.

Class scores are compared as softened distributions, anything else by squared error relative to
its spread. The graph does not say which an output is, so scores keep a little of the second
measure, in case they are really a regression.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph import Graph, Value
from .executor import widened

# A trained model is sure of most calibration data. Each row of scores is softened until its top
# class has no more than this probability, so that every sample counts.
SUREST, TEMPERATURES = 0.7, (1.0, 1.25, 1.6, 2.0, 3.0, 4.0, 6.0)
LEADING_CLASSES = 1024
SQUARED_SHARE_OF_SCORES = 0.02


def temperature_for(rows: Tensor) -> Tensor:
    leading = rows.detach().topk(min(rows.shape[-1], LEADING_CLASSES), sorted=False).values
    options = rows.new_tensor(TEMPERATURES)
    is_too_sure = (leading / options[:-1, None, None]).softmax(-1).amax(-1) > SUREST
    return options[is_too_sure.sum(0)][:, None]


def _holds_scores(value: Value) -> bool:
    """Whether the last axis comes from a layer, with nothing but a bias or pooling after."""
    width, node = value.shape[-1] if value.rank else 1, value.producer
    while node is not None and width > 1:
        if node.op in ("linear", "conv"):
            return node.output.shape[1 if node.op == "conv" else -1] == width
        activations = [v for v in node.inputs if v.varies]
        passes = node.op == "reshape" or node.computes(
            "Add", "Cast", "Identity", "Mean", "LogSoftmax"
        )
        if not passes or len(activations) != 1:
            break
        node = activations[0].producer
    return False


@dataclass(frozen=True)
class Output:
    value: Value
    kind: str  # "scores", "probabilities" or "features"
    mask: Value | None  # the input that marks this output's padding tokens

    @classmethod
    def of(cls, graph: Graph, value: Value) -> Output:
        node = value.producer
        while node is not None and node.computes("Identity", "Cast"):
            node = node.inputs[0].producer
        if node is not None and node.computes("Softmax") and node.attrs["dims"] == [value.rank - 1]:
            kind = "probabilities"
        else:
            kind = "scores" if _holds_scores(value) else "features"
        masks = (
            mask
            for mask in graph.inputs
            if "mask" in mask.name.lower() and "key_padding" not in mask.name
            if not mask.is_float and mask.rank == 2 and value.rank == 3
            if mask.shape == value.shape[:2]
        )
        return cls(value, kind, next(masks, None))

    def rows(self, tensors: Mapping[Value, Tensor]) -> Tensor:
        """The output without padding, one row for each sample or token."""
        y = widened(tensors[self.value])
        if self.kind == "probabilities":
            y = y.clamp_min(1e-12).log()
        if self.mask is not None:
            return y[tensors[self.mask] != 0]
        return (
            y.flatten(0, -2)
            if self.kind != "features"
            else y.flatten(min(2, y.ndim - 1)).flatten(0, -2)
        )

    def _squared_weight(self, rows: Tensor) -> Tensor:
        share = 1.0 if self.kind == "features" else SQUARED_SHARE_OF_SCORES
        spread = rows.var() if rows.numel() > 1 else rows.square().mean()
        return share / (spread.clamp_min(1e-20) * rows.shape[-1])

    def divergence(self, original: Tensor, other: Tensor) -> Tensor:
        """The distance of each row."""
        distance = (other - original).square().sum(-1) * self._squared_weight(original) / 2
        if self.kind == "features":
            return distance
        temperature = temperature_for(original)
        p, q = ((rows / temperature).log_softmax(-1) for rows in (original, other))
        return distance + (p.exp() * (p - q)).sum(-1)

    def probe(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """A random output gradient whose covariance is the curvature of `divergence`."""

        def signs() -> Tensor:
            return torch.randint(2, rows.shape, generator=generator).to(rows) * 2 - 1

        gradient = signs() * self._squared_weight(rows).sqrt()
        if self.kind == "features":
            return gradient
        temperature = temperature_for(rows)
        p = (rows / temperature).softmax(-1)
        noise = p.sqrt() * signs()
        return gradient + (noise - p * noise.sum(-1, keepdim=True)) / temperature
