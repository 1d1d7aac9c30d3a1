"""A target whose times follow from formulas, so that tests about speed time nothing."""

import math

import torch
from support import weight_count
from torch import nn


class Formulaic:
    """A layer takes a microsecond a weight, in tiles; a model takes `overhead` on top.

    Each reduction takes `barrier`. `noise` holds the slowdowns of successive batches' slow runs,
    and `drift` those of successive models.
    """

    name, threads = "formulaic", 1

    def __init__(self, overhead=0.0, drift=(), tile=8, barrier=0.0, noise=()):
        self.overhead, self.tile, self.barrier = overhead, tile, barrier
        self.drift, self.noise, self.timed, self.models = list(drift), list(noise), 0, 0

    def fingerprint(self):
        formula = f"{self.tile} {self.barrier} {self.overhead}"
        return {"target": self.name, "threads": "1", "formula": formula}

    def _kernel(self, step):
        if step.op not in ("linear", "conv"):
            return self.barrier * (step.op == "reduce")
        groups, (rows, *rest) = dict(step.attrs).get("groups", 1), step.operands[1].shape
        shape = (rows // groups, *rest)
        return (
            groups
            * math.prod(n if n in (1, 3, 10) else -(-n // self.tile) * self.tile for n in shape)
            / 1e3
        )

    def time_kernels(self, kernels):
        self.timed += len(kernels)
        slow = self.noise.pop(0) if self.noise else 1
        return [
            [self._kernel(kernel[0]) * slow**run for run in (0, 1, 1, 2, 2)] for kernel in kernels
        ]

    def milliseconds(self, model):
        if isinstance(model, nn.Module):
            nodes = torch.fx.symbolic_trace(model).graph.nodes
            reductions = sum("mean" in str(node.target) for node in nodes)
        else:
            reductions = sum(node.op_type == "ReduceMean" for node in model.graph.node)
        return weight_count(model) / 1e3 + self.barrier * reductions + self.overhead

    def runner(self, emitted):
        self.models += 1
        time = self.milliseconds(emitted.model) * (self.drift.pop(0) if self.drift else 1)
        return lambda feeds: time
