"""Picks the reader for a path."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...compiler.errors import InputError
from ..models import optional
from .arrays import read_arrays
from .request import Request


def read_data(path: Path, request: Request, most: int) -> Any:
    """Batches, as the library takes them, of up to `most` samples drawn at random."""
    if not path.exists():
        raise InputError(f"cannot read {path}: there is no such file or folder")
    if path.is_dir():
        optional("PIL", "pillow")
        from .images import read_images

        return read_images(path, request, most)
    if path.suffix.lower() in (".txt", ".csv", ".tsv", ".jsonl"):
        from .texts import read_texts

        return read_texts(path, request, most)
    if path.suffix.lower() in (".npz", ".npy"):
        return read_arrays(path, request, most)
    raise InputError(
        f"data is a folder of images or an .npz, .npy, .txt, .csv, .tsv or .jsonl file, not {path}"
    )
