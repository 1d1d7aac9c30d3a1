"""A plan: the edits of a compile as data, and its file format.

Edits name stored tensors and positions, not groups, so a plan does not depend on how a release
numbers or names its groups.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from .analysis import Analysis
from .barriers import Barrier
from .blocks import Block
from .cut import Cut, Rewritable, Weights
from .errors import InputError
from .files import staged
from .graph import Array, Axis, Value
from .heads import HeadWidth, Part
from .labels import FREE


class Record(BaseModel):
    """Part of a stored file."""

    model_config = ConfigDict(frozen=True, extra="forbid")


R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path, what: str) -> R:
    try:
        return kind.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not a {what}: it is not UTF-8 text") from error
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "contents"
        message = f"{path} is not a {what} that this release reads ({place}: {fault['msg']})"
        raise InputError(message) from error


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


Edit = Keep | Bake | FixGate | TrimTokens | RemoveBlock | NarrowHeads


class Origin(Record):
    """The model that a plan was made for."""

    frontend: Literal["onnx", "torch"]
    structure: str
    weights: str
    input_shapes: dict[str, tuple[NonNegativeInt, ...]]


class _PlanFile(Record):
    format: Literal["secateur-plan"]
    version: Literal[1, 2]
    origin: Origin | None
    tensors_sha256: str | None
    edits: list[Edit]


def tensors_path(plan_path: Path) -> Path:
    return plan_path.with_suffix(".safetensors")


@dataclass
class Plan:
    """`tensors` holds refitted weights, in compact shapes. A hand-made plan has no origin."""

    edits: list[Edit]
    tensors: dict[str, Array] = field(default_factory=dict, repr=False)
    origin: Origin | None = None

    @classmethod
    def of(cls, cut: Cut, refitted: Weights, origin: Origin | None) -> Plan:
        """Name each removed unit once, by the first stored tensor that holds it."""
        labels, unnamed, edits = cut.analysis.labels, cut.removed.copy(), list[Edit]()
        edits += [FixGate(tensor=gate.anchor.name) for gate in cut.gates if gate.anchor]
        edits += [TrimTokens()] * bool(cut.trims)
        edits += [RemoveBlock(tensor=block.anchor.name) for block in cut.blocks if block.anchor]
        edits += [
            NarrowHeads(tensor=heads.anchor.name, part=heads.part, width=width)
            for heads, width in cut.heads.items()
            if heads.anchor
        ]
        for value in cut.analysis.graph.constants:
            for axis in value.axes():
                if unnamed[labels.of(axis)].any():
                    unnamed[labels.of(axis)] = False
                    kept = np.flatnonzero(~cut.removed[labels.of(axis)])
                    edits.append(
                        Keep(tensor=value.name, axis=axis.dim, positions=tuple(kept.tolist()))
                    )
        return cls(edits, {value.name: array for value, array in refitted.items()}, origin)

    @property
    def bakes(self) -> bool:
        return any(isinstance(edit, Bake) for edit in self.edits)

    def structure(self) -> Plan:
        """Without the tensors, and so with the gates left in: their means are in the tensors."""
        return Plan([e for e in self.edits if not isinstance(e, FixGate)], {}, self.origin)

    def check_origin(self, model: Origin, structure_only: bool) -> None:
        if self.origin is None:
            return
        if self.origin.frontend != model.frontend:
            raise InputError(
                f"the plan was made for a model in {self.origin.frontend}, not in {model.frontend}"
            )
        if self.origin.structure != model.structure:
            raise InputError("the plan was made for a model with another structure")
        if self.origin.weights != model.weights and not structure_only:
            raise InputError(
                "the plan was made for other weights; "
                "pass --structure-only (structure_only=True) to slice these ones by it"
            )

    def resolve(self, analysis: Analysis) -> tuple[Cut, dict[Value, Array]]:
        """The cut and the refitted weights in terms of a graph, if they make sense there."""
        stored = {value.name: value for value in analysis.graph.constants}
        keeps = [edit for edit in self.edits if isinstance(edit, Keep)]
        for name in [edit.tensor for edit in keeps] + list(self.tensors):
            if name not in stored:
                raise InputError(f"the plan edits '{name}', which this model does not have")
        axes = [Axis(stored[edit.tensor], edit.axis) for edit in keeps]
        pairs = list(zip(keeps, axes, strict=True))
        removed = [_dropped(analysis, edit, axis) for edit, axis in pairs]
        cut = Cut(analysis, removed, dict(self._rewrites(analysis)))
        for edit, axis in pairs:
            if (~cut.removed[analysis.labels.of(axis)]).sum() != len(edit.positions):
                raise InputError(
                    f"the plan keeps positions of '{edit.tensor}' tied to removed ones"
                )
        _check_counts(cut)
        for name, array in self.tensors.items():
            if array.shape != cut.shape(stored[name]):
                raise InputError(f"the plan's tensor '{name}' does not fit its edits")
        return cut, {stored[name]: array for name, array in self.tensors.items()}

    def _rewrites(self, analysis: Analysis) -> Iterator[tuple[Rewritable, int]]:
        for edit in self.edits:
            if isinstance(edit, TrimTokens):
                yield from ((trim, 0) for trim in analysis.trims)
            elif isinstance(edit, FixGate):
                yield _anchored(analysis.barriers, edit.tensor, "fixes a gate"), 0
            elif isinstance(edit, RemoveBlock):
                yield _anchored(analysis.blocks, edit.tensor, "removes a block"), 0
            elif isinstance(edit, NarrowHeads):
                fitting = [
                    w for w in analysis.head_widths if w.part == edit.part and w.steps >= edit.width
                ]
                yield _anchored(fitting, edit.tensor, "narrows heads"), edit.width

    def write(self, path: Path) -> None:
        """Write in place; `save` is the safe form."""
        digest = None
        if self.tensors:
            packed = {name: np.ascontiguousarray(array) for name, array in self.tensors.items()}
            blob = safetensors.numpy.save(packed)
            tensors_path(path).write_bytes(blob)
            digest = hashlib.sha256(blob).hexdigest()
        record = _PlanFile(
            format="secateur-plan",
            version=2,
            origin=self.origin,
            tensors_sha256=digest,
            edits=self.edits,
        )
        path.write_text(record.model_dump_json() + "\n", encoding="utf-8")

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write the JSON file, and the refitted tensors beside it."""
        with staged(Path(path).parent, force) as scratch:
            self.write(scratch / Path(path).name)

    @classmethod
    def load(cls, path: str | Path, *, structure_only: bool = False) -> Plan:
        record = read_record(_PlanFile, Path(path), "plan")
        if structure_only or record.tensors_sha256 is None:
            return cls(record.edits, {}, record.origin)
        beside = tensors_path(Path(path))
        if not beside.is_file():
            raise InputError(
                f"the plan's refitted weights {beside} are missing; "
                "pass --structure-only (structure_only=True) to slice without them"
            )
        blob = beside.read_bytes()
        if hashlib.sha256(blob).hexdigest() != record.tensors_sha256:
            raise InputError(f"{beside} is damaged or belongs to another plan")
        return cls(record.edits, safetensors.numpy.load(blob), record.origin)


def _anchored(
    candidates: Sequence[Barrier | Block | HeadWidth], tensor: str, action: str
) -> Rewritable:
    found = [c for c in candidates if c.anchor and c.anchor.name == tensor]
    if len(found) != 1:
        raise InputError(f"the plan {action} at '{tensor}', where there is none")
    return found[0]


def _dropped(analysis: Analysis, edit: Keep, axis: Axis) -> Array:
    positions = list(edit.positions)
    if axis.dim >= axis.value.rank or not positions or max(positions) >= axis.size:
        raise InputError(f"the plan's edit of '{edit.tensor}' does not fit {axis.value}")
    if positions != sorted(set(positions)):
        raise InputError(f"the positions that the plan keeps of '{edit.tensor}' must ascend")
    labels = analysis.labels
    dropped = np.delete(labels.of(axis), positions)
    if (cause := labels.pin[dropped].min(initial=FREE)) != FREE:
        raise InputError(f"the plan cuts '{edit.tensor}', pinned: {labels.pins[cause].reason}")
    return dropped


def _check_counts(cut: Cut) -> None:
    for node, rule in cut.analysis.rules.items():
        if any(0 in cut.shape(value) and value.size for value in node.outputs):
            raise InputError(f"the plan leaves nothing of {node}")
        for axis, starts, length, required in rule.balances:
            counts = {cut.offset(axis, at + length) - cut.offset(axis, at) for at in starts}
            if required and len(counts) > 1:
                raise InputError(f"the plan leaves {node} with unequal groups")
