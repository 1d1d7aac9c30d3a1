"""What a compile returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .compiler.analysis import Analysis
from .compiler.candidates import MANIFEST, PLAN, Candidate
from .compiler.errors import InputError
from .compiler.files import staged
from .compiler.lut import Lut
from .compiler.plan import Plan, tensors_path
from .compiler.protocols import Emitted
from .compiler.report import Report
from .frontends.onnx.storage import write_model

if TYPE_CHECKING:
    from .frontends.torch.emitted import EmittedModule


def plan_path(output: Path) -> Path:
    """Where the plan of an ONNX file goes."""
    return output.with_suffix(".plan.json")


def output_files(path: Path, is_onnx: bool) -> list[Path]:
    """What `Result.save` is sure to write, in a folder that exists. Refuses misleading names."""
    if path.suffix.lower() == ".onnx":
        return [path, plan_path(path)]
    if is_onnx:
        raise InputError(f"an ONNX model is saved to a name that ends in .onnx, not {path}")
    if path.suffix.lower() in (".pt", ".pth", ".pt2", ".safetensors"):
        raise InputError(f"a module is saved as NAME.onnx or as a folder, not as {path}")
    return [path / PLAN] if path.is_dir() else [path]


@dataclass
class Result:
    """`model` is of the kind that was given: a module, or an `onnx.ModelProto`."""

    model: Any = field(repr=False)
    plan: Plan = field(repr=False)
    report: Report
    _emitted: Emitted = field(repr=False)
    _input_files: Sequence[Path] = field(repr=False)
    analysis: Analysis = field(repr=False)  # of the source
    lut: Lut = field(repr=False)
    # Under quality gates: the candidate that this is, and all that were tried.
    chosen: Candidate | None = field(default=None, repr=False)
    candidates: Sequence[Candidate] = field(default=(), repr=False)

    def save(self, path: str | Path, *, force: bool = False) -> list[Path]:
        """Write `NAME.onnx` with its plan, or a module as a folder for `secateur.load`."""
        path, is_onnx = Path(path), self.report.form == "onnx"
        module = cast("EmittedModule", self._emitted)
        if plan_path(path) in output_files(path, is_onnx):
            plan, manifest = plan_path(path), path.with_suffix(f".{MANIFEST}")
            writing = staged(path.parent, force, self._input_files)
        else:
            plan, manifest = path / PLAN, path / MANIFEST
            writing = staged(path, force, create=True)
        replaces = plan.exists()
        with writing as scratch:
            if plan == plan_path(path):
                write_model(self.model if is_onnx else module.current_onnx(), scratch / path.name)
            else:
                from .frontends.torch.storage import write_module

                write_module(module, self.model, scratch)
            self.plan.write(scratch / plan.name)
            if self.chosen:
                (scratch / manifest.name).write_text(
                    self.chosen.manifest.model_dump_json(indent=1), "utf-8"
                )
            written = [plan.parent / file.name for file in sorted(scratch.iterdir())]
        # These would describe the model that was replaced.
        for stale in {tensors_path(plan), manifest} - set(written) if replaces else ():
            stale.unlink(missing_ok=True)
        return written
