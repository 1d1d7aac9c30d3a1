"""What a compile returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .compiler.errors import InputError
from .compiler.files import staged
from .compiler.plan import Plan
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
    return [path / "plan.json"] if path.is_dir() else [path]


@dataclass
class Result:
    """`model` is of the kind that was given: a module, or an `onnx.ModelProto`."""

    model: Any = field(repr=False)
    plan: Plan = field(repr=False)
    report: Report
    _emitted: Emitted = field(repr=False)
    _input_files: Sequence[Path] = field(repr=False)

    def save(self, path: str | Path, *, force: bool = False) -> list[Path]:
        """Write `NAME.onnx` with its plan, or a module as a folder for `secateur.load`."""
        path, is_onnx = Path(path), self.report.form == "onnx"
        module = cast("EmittedModule", self._emitted)
        if plan_path(path) in output_files(path, is_onnx):
            with staged(path.parent, force, self._input_files) as scratch:
                write_model(self.model if is_onnx else module.current_onnx(), scratch / path.name)
                self.plan.write(plan_path(scratch / path.name))
                return [path.parent / file.name for file in sorted(scratch.iterdir())]

        from .frontends.torch.storage import PLAN, write_module

        with staged(path, force, create=True) as scratch:
            write_module(module, self.model, scratch)
            self.plan.write(scratch / PLAN)
            return [path / file.name for file in sorted(scratch.iterdir())]
