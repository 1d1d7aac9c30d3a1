"""ONNX Runtime, on the processor or on any other provider that is installed."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort

from ...compiler.errors import InputError, first_line
from ...compiler.graph import Feeds
from ...compiler.kernels import Kernel
from ...compiler.protocols import Emitted
from ...compiler.timing import milliseconds
from ..onnx.runtime import CPU, accepted, open_session, session_options
from .kernel_models import IDLE, SCAFFOLD, kernel_model
from .machine import KERNEL_ROUNDS, machine_fingerprint


def target_name(provider: str) -> str:
    return f"ort-{provider.removesuffix('ExecutionProvider').lower()}"


class OrtProvider:
    """A provider's profile may show launches rather than work, so kernels go by the clock."""

    def __init__(self, provider: str, threads: int = 1) -> None:
        self.provider, self.threads, self.name = provider, threads, target_name(provider)

    def fingerprint(self) -> dict[str, str]:
        devices = (d.device for d in ort.get_ep_devices() if d.ep_name == self.provider != CPU)
        described = {"device": " ".join(f"{d.vendor} {d.device_id}" for d in devices)}
        return machine_fingerprint(self.name, self.threads, ort.__version__) | described

    def _open(self, model: onnx.ModelProto, profile: Path | None = None) -> ort.InferenceSession:
        options = session_options(optimize=True, threads=self.threads)
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        try:
            session = open_session(model, options, self.provider)
        except Exception as error:
            raise InputError(f"{self.name} cannot load the model: {first_line(error)}") from error
        if self.provider not in session.get_providers():  # it would fall back without a word
            raise InputError(f"{self.provider} is installed but did not start")
        return session

    def runner(self, model: Emitted) -> Callable[[Feeds], object]:
        session = self._open(model.onnx())
        names = [spec.name for spec in session.get_inputs()]
        return lambda feeds: session.run(None, {name: feeds[name] for name in names})

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        """Less the time of a model that only moves the same inputs and outputs."""
        pairs = []
        for kernel in kernels:
            built = (kernel_model(kernel, self.threads, hollow) for hollow in (False, True))
            sessions = [(self._open(model), feeds) for model, feeds in built]
            pairs.append([partial(s.run, None, accepted(s, feeds)) for s, feeds in sessions])
        rounds = [
            [[milliseconds(run) for run in pair] for pair in pairs] for _ in range(KERNEL_ROUNDS)
        ]
        full, hollow = np.array(rounds[1:]).T
        return [list(times) for times in full - np.median(hollow, axis=1, keepdims=True)]


class OrtCpu(OrtProvider):
    """Here the profiler tells a kernel, with the reorders that it forces, from its scaffold."""

    def __init__(self, threads: int = 1) -> None:
        super().__init__(CPU, threads)

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        with TemporaryDirectory() as folder:
            sessions = []
            for index, kernel in enumerate(kernels):
                model, feeds = kernel_model(kernel, self.threads)
                sessions.append((self._open(model, Path(folder, str(index))), feeds))
            for session, feeds in sessions * KERNEL_ROUNDS:
                session.run(None, feeds)
            profiles = (Path(session.end_profiling()) for session, _ in sessions)
            return list(map(_kernel_times, profiles, kernels))


def _kernel_times(profile: Path, kernel: Kernel) -> list[float]:
    microseconds, reorders, idle = defaultdict(list), {}, []
    is_int8_conv = (kernel[0].op, kernel[0].dtype) == ("conv", "int8")
    for event in json.loads(profile.read_text()):
        if not (name := event["name"]).endswith("_kernel_time"):
            continue
        if name.startswith(IDLE):
            idle.append(event["dur"])
        elif is_int8_conv:
            # Inside a model the maps stay rounded, and in the layout that these kernels take.
            if event["args"]["op_name"] in ("QLinearConv", "ConvTranspose"):
                microseconds[name].append(event["dur"])
        elif not name.startswith(SCAFFOLD):
            microseconds[name].append(event["dur"])
            if event["args"]["op_name"] == "ReorderOutput":
                reorders[name] = int(event["args"]["output_size"])
    # Each tiled sink ends in a reorder of a single pixel.
    sinks = sum(step.leaves == "tiled" for step in kernel)
    for name in sorted(reorders, key=reorders.__getitem__)[:sinks]:
        del microseconds[name]
    own = np.reshape(list(microseconds.values()), (-1, KERNEL_ROUNDS))[:, 1:] - min(idle)
    return [float(total) / 1e3 for total in own.clip(min=0).sum(axis=0)]
