"""Writing files whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError

from .errors import InputError, first_line


def check_writable(paths: Iterable[Path], force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse to replace an input ever, and another file without `force`."""
    protected = [path for path in inputs if path.exists()]
    for path in paths:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")
        if not path.exists():
            continue
        if any(path.samefile(other) for other in protected):
            raise InputError(f"{path} is an input and is never replaced; choose another output")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not force:
            raise InputError(f"{path} exists; pass --force (force=True) to replace it")


@contextmanager
def staged(
    folder: Path, force: bool = True, inputs: Iterable[Path] = (), *, create: bool = False
) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` once all of them are written."""
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".secateur-") as scratch:
            yield Path(scratch)
            written = sorted(Path(scratch).iterdir())
            check_writable((folder / path.name for path in written), force, inputs)
            for path in written:
                path.replace(folder / path.name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from error


def write_tensors(
    save: Callable[[Any, Path], None], tensors: Mapping[str, Any], path: Path
) -> None:
    """Straight to the file, since a blob in memory would take twice the tensors' size."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save(tensors, path)
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    path.chmod(mode)  # safetensors makes it private
