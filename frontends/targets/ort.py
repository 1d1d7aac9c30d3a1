"""ONNX Runtime on this machine's processor."""

from __future__ import annotations

import json
import os
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort

from ...compiler.graph import Feeds
from ...compiler.kernels import Kernel, Operand, Step
from ...compiler.protocols import Emitted
from ...compiler.report import Latency
from ..onnx.runtime import accepted, open_session, session_options
from .kernel_models import SCAFFOLD, kernel_model
from .timing import time_in_turns

KERNEL_ROUNDS = 7
# The width of a vector of floats, where the runtime has no blocked layout to tell a tile by.
PLAIN_TILE = 4


class OrtCpu:
    name = "ort-cpu"

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads

    def _options(self) -> ort.SessionOptions:
        return session_options(optimize=True, threads=self.threads)

    @cached_property
    def tile(self) -> int:
        """The runtime pads a convolution's filters to its block size, so four of them show it."""
        operands = (Operand((1, 4, 8, 8), False), Operand((4, 4, 1, 1), True))
        attrs = {
            "strides": (1, 1),
            "pads": "SAME_UPPER",
            "dilations": (1, 1),
            "groups": 1,
            "transposed": False,
        }
        model, _ = kernel_model((Step("conv", tuple(attrs.items()), operands, (1, 4, 8, 8), True),))
        with TemporaryDirectory() as folder:
            options = self._options()
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            open_session(model, options)
            weights = onnx.load(options.optimized_model_filepath).graph.initializer
        return max(PLAIN_TILE, *(int(weight.dims[0]) for weight in weights))

    def fingerprint(self) -> dict[str, str]:
        return {
            "target": self.name,
            "processor": _processor(),
            "cores": str(os.cpu_count()),
            "runtime": ort.__version__,
            "threads": str(self.threads),
        }

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        """Kernels take turns, so each finds the cache as cold as it would inside a model."""
        with TemporaryDirectory() as folder:
            sessions = []
            for index, kernel in enumerate(kernels):
                model, feeds = kernel_model(kernel)
                options = self._options()
                options.enable_profiling = True
                options.profile_file_prefix = str(Path(folder, str(index)))
                sessions.append((open_session(model, options), feeds))
            for session, feeds in sessions * KERNEL_ROUNDS:
                session.run(None, feeds)
            return [_kernel_time(Path(session.end_profiling())) for session, _ in sessions]

    def compare(self, before: Emitted, after: Emitted, feeds: Feeds, seconds: float) -> Latency:
        sessions = (open_session(model.onnx(), self._options()) for model in (before, after))
        first, second = (partial(s.run, None, accepted(s, feeds)) for s in sessions)
        return Latency(self.name, self.threads, *time_in_turns(first, second, seconds))


def _processor() -> str:
    """Linux gives the processor's name only in /proc."""
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = re.findall(r"^(?:model name|model|cpu family|CPU part)\s*: (.*)", described, re.M)
    return " ".join(dict.fromkeys([platform.machine(), *names, platform.processor()])).strip()


def _kernel_time(profile: Path) -> float:
    """Noise only ever adds time, so a low quantile is the steadiest figure."""
    microseconds = defaultdict(list)
    for event in json.loads(profile.read_text()):
        if event["name"].endswith("_kernel_time") and not event["name"].startswith(SCAFFOLD):
            if not event["args"]["op_name"].startswith("Reorder"):
                microseconds[event["name"]].append(event["dur"])
    return float(sum(np.quantile(times, 0.25) for times in microseconds.values())) / 1e3
