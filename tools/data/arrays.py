"""Reads samples from numpy's files."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.lib import format as npy

from ...compiler.errors import InputError, first_line
from ...compiler.graph import Array
from ...compiler.samples import MAX_BYTES
from .request import Request


def read_arrays(path: Path, request: Request, most: int) -> Any:
    """An `.npz` with an array for each input, or an `.npy` for a model with one input."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _some_rows({"": file}, request, most)[""]
        with ZipFile(path) as archive:
            members = {n.removesuffix(".npy"): archive.open(n) for n in archive.namelist()}
            arrays = _some_rows(members, request, most)
    except (OSError, KeyError, ValueError, EOFError, BadZipFile, ZlibError) as error:
        is_foreign = isinstance(error, KeyError | BadZipFile)
        cause = "it is not a numpy file of numbers" if is_foreign else first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error
    # Arrays saved without names go to the inputs in order.
    unnamed = arrays and all(name.startswith("arr_") for name in arrays)
    return [tuple(arrays.values())] if unnamed else arrays


def _some_rows(files: dict[str, IO[bytes]], request: Request, most: int) -> dict[str, Array]:
    """numpy would hold whole arrays in memory. Arrays of one length give the same rows."""
    headers = {}
    for name, file in files.items():
        with suppress(ValueError):  # a stray member
            is_first_format = npy.read_magic(file) == (1, 0)
            header = (npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0)(
                file
            )
            if not header[2].hasobject:  # such as file names, which are no input
                headers[name] = header
    sizes = {name: prod(shape[1:]) * dtype.itemsize for name, (shape, _, dtype) in headers.items()}
    most = min(most, max(MAX_BYTES // max(sum(sizes.values()), 1), 3))
    arrays = {}
    for name, (shape, is_by_column, dtype) in headers.items():
        file, start = files[name], files[name].tell()
        chosen = np.sort(request.some(shape[0], most)) if shape and shape[0] > most else None
        if chosen is None or is_by_column:
            file.seek(0)
            arrays[name] = npy.read_array(file)[... if chosen is None else chosen]
            continue
        arrays[name] = np.empty((len(chosen), *shape[1:]), dtype)
        for index, row in enumerate(chosen.tolist()):
            file.seek(start + row * sizes[name])
            arrays[name][index] = np.frombuffer(file.read(sizes[name]), dtype).reshape(shape[1:])
    return arrays
