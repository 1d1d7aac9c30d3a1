"""A candidate of a gated compile: its plan, and a manifest of its making and its scores."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from .errors import InputError
from .files import staged
from .plan import Origin, Plan
from .records import Record, read_record
from .report import Figure

MANIFEST, PLAN = "manifest.json", "plan.json"
READ_ONLY = 0o444


class Manifest(Record):
    model_config = Record.model_config | {"ser_json_inf_nan": "constants"}

    format: Literal["secateur-manifest"] = "secateur-manifest"
    version: Literal[1] = 1
    source: Origin
    plan_sha256: str
    data_sha256: str
    seed: int
    target: dict[str, str]
    versions: dict[str, str]
    limits: str
    speedup: float | None
    speedup_is_predicted: bool
    figures: dict[str, Figure]  # on the selection split
    broken: list[str]


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("secateur", "torch", "onnx", "onnxruntime", "numpy")}


@dataclass(frozen=True)
class Candidate:
    manifest: Manifest
    plan: Plan = field(repr=False)

    @property
    def name(self) -> str:
        """Follows from all that it holds, so a name never comes to mean another candidate."""
        return hashlib.sha256(self.manifest.model_dump_json().encode()).hexdigest()[:12]

    def save(self, folder: str | Path) -> Path:
        """Write read-only files to a subfolder of that name, unless they are there."""
        home = Path(folder, self.name)
        if not (home / MANIFEST).exists():
            with staged(home, create=True) as scratch:
                self.plan.write(scratch / PLAN)
                (scratch / MANIFEST).write_text(self.manifest.model_dump_json(indent=1), "utf-8")
                for path in scratch.iterdir():
                    path.chmod(READ_ONLY)
        return home

    @classmethod
    def load(cls, folder: str | Path) -> Candidate:
        manifest = read_record(Manifest, Path(folder, MANIFEST), "manifest")
        plan = Plan.load(Path(folder, PLAN))
        if plan.digest() != manifest.plan_sha256:
            raise InputError(f"the plan in {folder} is not the one that its manifest describes")
        return cls(manifest, plan)
