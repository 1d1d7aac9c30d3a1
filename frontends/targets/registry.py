"""The targets by name."""

from __future__ import annotations

from collections.abc import Callable

import onnxruntime as ort

from ...compiler.errors import InputError
from ...compiler.protocols import Target
from .ort import OrtCpu, OrtProvider, target_name

TORCH_TARGETS = ("torch-cpu", "torch-cuda")
DTYPES = ("fp32", "fp16", "bf16")
REGISTERED: dict[str, Callable[[int, str], Target]] = {}


def register_target(name: str, make: Callable[[int, str], Target]) -> None:
    """Make `target=name` available. `make` is given the thread count and the dtype."""
    REGISTERED[name] = make


def find_target(name: str | Target, threads: int = 1, dtype: str = "fp32") -> Target:
    if not isinstance(name, str):
        return name
    if threads < 1:
        raise InputError(f"the thread count must be at least 1, not {threads}")
    if dtype not in DTYPES:
        raise InputError(f"there is no dtype '{dtype}'; they are {', '.join(DTYPES)}")
    if name in REGISTERED:
        return REGISTERED[name](threads, dtype)
    if name in TORCH_TARGETS:
        from .eager import EagerTorch

        return EagerTorch(name.removeprefix("torch-"), threads, dtype)
    # Azure's provider calls a remote service, and runs no kernels.
    providers = {target_name(p): p for p in ort.get_available_providers() if "Azure" not in p}
    if name not in providers:
        known = ", ".join([*providers, *TORCH_TARGETS, *REGISTERED])
        raise InputError(f"there is no target '{name}'; those installed are {known}")
    if dtype == "bf16":
        raise InputError(f"{name} takes fp32 or fp16; bf16 is for the torch- targets")
    return OrtCpu(threads) if name == "ort-cpu" else OrtProvider(providers[name], threads)
