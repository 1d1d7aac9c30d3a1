"""Reads calibration data from files."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.lib import format as npy

from ..compiler.errors import InputError, first_line
from ..compiler.graph import Array
from ..compiler.samples import MAX_SAMPLES


def read_data(path: Path, seed: int = 0) -> Any:
    """An `.npz` with an array for each input, or an `.npy` for a model with one input."""
    if path.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"--data takes an .npz or .npy file, not {path}")
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {}
        with ZipFile(path) as archive:
            for name in archive.namelist():
                with suppress(ValueError):  # Python objects, such as file names, are no input
                    arrays[name.removesuffix(".npy")] = _some_rows(archive, name, seed)
    except (OSError, ValueError, EOFError, BadZipFile, ZlibError) as error:
        cause = "it is not a numpy file of numbers" if "pickle" in str(error) else first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error
    # Arrays saved without names go to the inputs in order.
    unnamed = arrays and all(name.startswith("arr_") for name in arrays)
    return [tuple(arrays.values())] if unnamed else arrays


def _some_rows(archive: ZipFile, name: str, seed: int) -> Array:
    """numpy would hold a whole member in memory. Members of one length give the same rows."""
    with archive.open(name) as file:
        is_first_format = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
        shape, is_by_column, dtype = read_header(file)
        if len(shape) < 1 or shape[0] <= MAX_SAMPLES or dtype.hasobject:
            file.seek(0)
            return npy.read_array(file)
        chosen = np.sort(np.random.default_rng(seed).permutation(shape[0])[:MAX_SAMPLES])
        if is_by_column:
            file.seek(0)
            return np.asarray(npy.read_array(file)[chosen])
        start, size = file.tell(), prod(shape[1:]) * dtype.itemsize
        rows = np.empty((len(chosen), *shape[1:]), dtype)
        for index, row in enumerate(chosen.tolist()):
            file.seek(start + row * size)
            rows[index] = np.frombuffer(file.read(size), dtype).reshape(shape[1:])
        return rows
