"""Checks a command's outputs before any long work, and writes them afterwards."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..compiler.errors import InputError
from ..compiler.files import check_writable, staged
from .summary import summary
from .text import printable

if TYPE_CHECKING:
    from ..result import Result

# What a command has to say: as JSON, and as text.
Answer = tuple[Any, str]


def _paths(*inputs: Any) -> list[Path]:
    return [path for path in inputs if isinstance(path, Path)]


def check_output(output: Path, force: bool, model: Any, *inputs: Any) -> None:
    from ..result import output_files

    check_writable(output_files(output, isinstance(model, Path)), force, _paths(model, *inputs))


def check_page(path: Path | None, force: bool, *inputs: Any) -> None:
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the page's name must end in .html, not {path}")
    check_writable(_paths(path), force, _paths(*inputs))


def write_page(path: Path, page: str, force: bool) -> None:
    with staged(path.parent, force) as scratch:
        (scratch / path.name).write_text(page, encoding="utf-8", errors="replace")


def saved(result: Result, output: Path, force: bool) -> Answer:
    written = [str(path) for path in result.save(output, force=force)]
    text = f"{summary(result.report)}\n\nWrote {printable(', '.join(written))}"
    return result.report.to_dict() | {"files": written}, text
