"""A recovery's state on disk, so that it goes on after a kill."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ..errors import InputError, first_line
from ..files import staged, write_tensors
from ..recovery import CHECKPOINT_NAME

FORMAT = {"format": "secateur-checkpoint", "version": "1"}


class Checkpoint:
    """`key` stands for everything that the run depends on, so another run never resumes it."""

    def __init__(self, folder: str | Path | None, key: str) -> None:
        self._path = None if folder is None else Path(folder, CHECKPOINT_NAME.format(key[:16]))

    def load(self) -> dict[str, Tensor]:
        if self._path is None or not self._path.exists():
            return {}
        try:
            return safetensors.torch.load_file(self._path)
        except (OSError, safetensors.SafetensorError) as error:
            message = (
                f"cannot resume from {self._path}: {first_line(error)}; delete it to start anew"
            )
            raise InputError(message) from error

    def save(self, state: dict[str, Tensor]) -> None:
        if self._path is not None:
            packed = {name: t.detach().cpu().contiguous().clone() for name, t in state.items()}
            with staged(self._path.parent, create=True) as scratch:
                save = partial(safetensors.torch.save_file, metadata=FORMAT)
                write_tensors(save, packed, scratch / self._path.name)
