"""The targets by name."""

from __future__ import annotations

from ...compiler.errors import InputError
from ...compiler.protocols import Target
from .ort import OrtCpu


def find_target(name: str | Target, threads: int) -> Target:
    if not isinstance(name, str):
        return name
    if threads < 1:
        raise InputError(f"the thread count must be at least 1, not {threads}")
    if name != OrtCpu.name:
        raise InputError(f"there is no target '{name}'; the targets are: {OrtCpu.name}")
    return OrtCpu(threads)
