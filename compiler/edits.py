"""The edits that a plan is made of."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from .heads import Part
from .records import Record


class Keep(Record):
    """Keep these positions along one axis of a stored tensor, and whatever is tied to them."""

    edit: Literal["keep"] = "keep"
    tensor: str
    axis: NonNegativeInt
    positions: tuple[NonNegativeInt, ...]


class Bake(Record):
    """Multiply masks and parametrizations into the weights. It comes before any other edit."""

    edit: Literal["bake"] = "bake"


class FixGate(Record):
    """Remove the gate whose first weight this is. Its mean is in the plan's tensors."""

    edit: Literal["fix_gate"] = "fix_gate"
    tensor: str


class TrimTokens(Record):
    """Give the layers of which only one token is read that token alone."""

    edit: Literal["trim_tokens"] = "trim_tokens"


class RemoveBlock(Record):
    """Remove the residual branch whose first weight this is."""

    edit: Literal["remove_block"] = "remove_block"
    tensor: str


class NarrowHeads(Record):
    """Keep the first directions of each head, in the attention that this weight projects for."""

    edit: Literal["narrow_heads"] = "narrow_heads"
    tensor: str
    part: Part
    width: PositiveInt


class Permute(Record):
    """Fill each position along an axis from the one that is listed for it; ties follow."""

    edit: Literal["permute"] = "permute"
    tensor: str
    axis: NonNegativeInt
    positions: tuple[NonNegativeInt, ...]


class Sparsify(Record):
    """Mark the layer that has this weight. Its zeros are in the plan's tensors."""

    edit: Literal["sparsify"] = "sparsify"
    tensor: str
    pattern: str


class Convert(Record):
    """Convert the ONNX form, last of all. Int8 has a range for each activation that it rounds."""

    edit: Literal["convert"] = "convert"
    dtype: Literal["fp16", "int8"]
    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]] = Field(default_factory=dict)


Edit = Keep | Bake | FixGate | TrimTokens | RemoveBlock | NarrowHeads | Permute | Sparsify | Convert
