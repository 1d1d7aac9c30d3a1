"""A plan: the edits of a compile as data, and its file format.

Edits name stored tensors and positions, not groups, so a plan does not depend on how a release
numbers or names its groups.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike
from pydantic import (
    NonNegativeInt,
)

from .analysis import Analysis
from .cut import Cut, Weights
from .edits import Bake, Convert, Edit, FixGate, Permute, Sparsify
from .errors import InputError, first_line
from .files import staged, write_tensors
from .goal import Goal
from .graph import Array, Value
from .groups import Group
from .naming import cut_of, edits_of, stored_value
from .ranking import Ranking
from .records import Record, read_record
from .samples import as_array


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
        tensors = {value.name: array for value, array in refitted.items()}
        return cls(edits_of(cut), tensors, origin)

    @classmethod
    def from_scores(
        cls, analysis: Analysis, scores: Mapping[Group, ArrayLike], ratio: float, align: int = 1
    ) -> Plan:
        """Remove that share of each scored group, lowest first. Each unit has a score."""
        Goal(ratio=ratio)  # refuses one that makes no sense
        by_label, removed = np.zeros(analysis.labels.count), []
        for group, own in scores.items():
            if group not in analysis.prunable:
                raise InputError(f"{group} is not a prunable group of this analysis")
            if (values := as_array(own)).shape != (group.width,) or not np.isfinite(values).all():
                raise InputError(f"{group} needs {group.width} finite scores")
            by_label[group.units] = values
            kept = group.steps_at(ratio, group.steps_aligned_to(align))
            removed.append(Ranking.of_scores(group, by_label).removed(kept))
        return cls.of(Cut(analysis, removed), {}, None)

    @property
    def bakes(self) -> bool:
        return any(isinstance(edit, Bake) for edit in self.edits)

    def structure(self) -> Plan:
        """Without the tensors, and so without the edits whose values are in them."""
        valued = FixGate | Permute | Sparsify | Convert
        return Plan([edit for edit in self.edits if not isinstance(edit, valued)], {}, self.origin)

    @property
    def conversion(self) -> Convert | None:
        return next((edit for edit in self.edits if isinstance(edit, Convert)), None)

    @property
    def marks(self) -> dict[str, str]:
        return {edit.tensor: edit.pattern for edit in self.edits if isinstance(edit, Sparsify)}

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
        cut, refitted = cut_of(self.edits, analysis), {}
        for name, array in self.tensors.items():
            refitted[value := stored_value(analysis, name)] = array
            if array.shape != cut.shape(value):
                raise InputError(f"the plan's tensor '{name}' does not fit its edits")
        return cut, refitted

    def digest(self) -> str:
        """Of the edits and the tensors."""
        digest = hashlib.sha256("".join(edit.model_dump_json() for edit in self.edits).encode())
        for name, array in sorted(self.tensors.items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()

    def write(self, path: Path) -> None:
        """Write in place; `save` is the safe form."""
        digest = None
        if self.tensors:
            packed = {name: np.ascontiguousarray(array) for name, array in self.tensors.items()}
            write_tensors(safetensors.numpy.save_file, packed, tensors_path(path))
            with tensors_path(path).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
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
        try:
            return cls(record.edits, safetensors.numpy.load(blob), record.origin)
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(f"cannot read {beside}: {first_line(error)}") from error
