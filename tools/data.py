"""Reads calibration data from files."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from ..compiler.errors import InputError, first_line


def read_data(path: Path) -> Any:
    """An `.npz` with an array for each input, or an `.npy` for a model with one input."""
    if path.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"--data takes an .npz or .npy file, not {path}")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = {}
            for name in loaded:
                with suppress(ValueError):  # Python objects, such as file names, are no input
                    arrays[name] = loaded[name]
    except (OSError, ValueError, EOFError, BadZipFile, ZlibError) as error:
        cause = "it is not a numpy file of numbers" if "pickle" in str(error) else first_line(error)
        raise InputError(f"cannot read {path}: {cause}") from error
    # Arrays saved without names go to the inputs in order.
    unnamed = arrays and all(name.startswith("arr_") for name in arrays)
    return [tuple(arrays.values())] if unnamed else arrays
