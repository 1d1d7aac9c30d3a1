"""Patterns of zeros in a weight, and the layers that carry one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import ceil, lcm, log2

import numpy as np

from .errors import InputError
from .graph import Array, Node, Value, first_weight

# Sparse tensor cores take reductions and outputs in these multiples; torch wants the first of both.
HARDWARE_COLUMNS, HARDWARE_ROWS = 16, 8
INDEX_BYTES = 4

_FORMS = "N:M, N:M:all, block:ROWSxCOLUMNS:SHARE or unstructured:SHARE"
_RATIO = re.compile(r"([1-9]\d?):([1-9]\d?)(:all)?")
_SHARE = re.compile(r"(?:block:([1-9]\d{0,2})x([1-9]\d{0,2})|unstructured):(0?\.\d{1,6})")


@dataclass(frozen=True)
class Pattern:
    """A share `zeros` of a weight's tiles is zero: in each `bundle` of columns, or else overall."""

    name: str
    zeros: float
    bundle: int = 0
    tile: tuple[int, int] = (1, 1)
    everywhere: bool = True  # whatever the target measures

    @classmethod
    def parse(cls, text: str) -> Pattern:
        if (match := _RATIO.fullmatch(text)) and (kept := int(match[1])) < (size := int(match[2])):
            return cls(f"{kept}:{size}", 1 - kept / size, size, everywhere=bool(match[3]))
        if (match := _SHARE.fullmatch(text)) and float(match[3]):
            return cls(text, float(match[3]), tile=(int(match[1] or 1), int(match[2] or 1)))
        raise InputError(f"the sparsity must be {_FORMS}, such as 2:4, not '{text}'")

    @property
    def multiples(self) -> tuple[int, int]:
        """Of a layer's outputs and input channels."""
        return (HARDWARE_ROWS, lcm(HARDWARE_COLUMNS, self.bundle)) if self.bundle else self.tile

    @property
    def alignment(self) -> int:
        return lcm(*self.multiples)

    def holds(self, weight: Array, axis: int) -> bool:
        """Whether an N:M pattern runs along that axis."""
        if not self.bundle or weight.shape[axis] % self.bundle:
            return False
        bundles = np.moveaxis(weight == 0, axis, -1).reshape(-1, self.bundle)
        return bool((bundles.sum(1) >= round(self.zeros * self.bundle)).all())

    def stored_share(self, element_bytes: int) -> float:
        """The size of a compressed weight, with its indices, over that of the dense one."""
        tile = self.tile[0] * self.tile[1]
        index = ceil(log2(self.bundle)) / 8 if self.bundle else INDEX_BYTES / tile
        return (1 - self.zeros) * (1 + index / element_bytes)


@dataclass(eq=False, repr=False)
class SparseLayer:
    node: Node
    pattern: Pattern

    steps, rewrite = 1, "sparsify"

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def consumers(self) -> list[Node]:
        return [self.node]

    @property
    def anchor(self) -> Value | None:
        return first_weight([self.node])


def reduction_axis(layer: Node) -> int:
    """Of a convolution's or a linear layer's weight."""
    return int(layer.op == "conv" or layer.attrs["transposed"])
