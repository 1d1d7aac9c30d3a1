"""Eager torch, on the processor or on a CUDA device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compiler.errors import InputError, first_line
from ...compiler.execute.functions import FUNCTIONS
from ...compiler.execute.ops import OPS
from ...compiler.graph import Feeds
from ...compiler.kernels import Kernel, Operand, Step, is_fused_affine
from ...compiler.protocols import Emitted
from ...compiler.sparsity import HARDWARE_COLUMNS
from ...compiler.timing import milliseconds
from ..torch.calls import tensors_in
from ..torch.emitted import EmittedModule
from ..torch.sparse import TWO_OF_FOUR, compress, compressible
from .machine import KERNEL_ROUNDS, machine_fingerprint

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Launches on a GPU overlap with the work before them, as they do inside a model.
CUDA_REPEATS = 10


def _map(*inputs: Tensor, fn: str, **_: Any) -> Tensor:
    own = {"Clip": F.relu6, "HardSigmoid": F.hardsigmoid, "Silu": F.silu}
    if len(inputs) > 1:
        return inputs[0] * inputs[1] if fn == "Mul" else sum(inputs[1:], inputs[0])
    if fn in ("Add", "Div", "Mul", "Pow", "Sub"):
        return inputs[0] * 2
    known = fn in ("Erf", "Gelu", "HardSwish", "Identity", "LeakyRelu", "Relu", "Sigmoid")
    result: Tensor = own.get(fn, FUNCTIONS[fn] if known else torch.tanh)(inputs[0])
    return result


def _axiswise(
    x: Tensor, *, fn: str, dims: list[int], shape: tuple[int, ...], **attrs: Any
) -> Tensor:
    if fn.endswith("Softmax"):
        return x.softmax(dims[-1])
    if "kernel" in attrs and x.ndim == 4:
        pool = F.max_pool2d if fn == "MaxPool" else F.avg_pool2d
        y: Tensor = pool(
            x,
            attrs["kernel"],
            attrs["strides"],
            [k // 2 if attrs["pads"][0][0] else 0 for k in attrs["kernel"]],
        )
        if y.shape == shape:
            return y
    return x.new_ones(shape)


# The executor's kernels are written for batching; these are the calls that a module makes.
_CALLS: dict[str, Callable[..., Tensor]] = {
    "attention": lambda q, k, v, mask=None, causal=False, **_: F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, enable_gqa=q.shape[:-2] != k.shape[:-2]
    ),
    "axiswise": _axiswise,
    "batch_norm": lambda x, scale, shift, mean, var, **_: F.batch_norm(x, mean, var, scale, shift),
    "concat": lambda *parts, **_: torch.cat(parts, 1),
    "copy": lambda x, **_: x.clone(),
    "linear": lambda x, w, *bias, transposed, **_: F.linear(x, w if transposed else w.T, *bias),
    "map": _map,
    "normalize": lambda x, dims, **_: F.layer_norm(x, x.shape[-len(dims) :]),
    "reduce": lambda x, dims, keepdims, **_: x.mean(dims, keepdims),
}


def _call(step: Step, inputs: list[Tensor]) -> Tensor:
    attrs = dict(step.attrs)
    if step.op in _CALLS:
        return _CALLS[step.op](*inputs, shape=step.shape, **attrs)
    if step.op == "conv" and attrs["transposed"]:
        attrs["groups"] = step.shape[1] // inputs[1].shape[1]
    result: Tensor = OPS[step.op](*inputs, **attrs)
    return result


class EagerTorch:
    def __init__(self, device: str, threads: int = 1, dtype: str = "fp32") -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError("the target torch-cuda needs a CUDA device, and torch finds none")
        self.name, self.threads = f"torch-{device}", threads
        self._device, self._dtype = torch.device(device), DTYPES[dtype]
        # Sparse tensor cores came with compute capability 8.
        has_cores = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
        self.sparse_paths = [(TWO_OF_FOUR.name, "linear")] if has_cores and dtype != "fp32" else []

    def fingerprint(self) -> dict[str, str]:
        device = torch.cuda.get_device_name() if self._device.type == "cuda" else ""
        own = {"device": device, "dtype": str(self._dtype)}
        return machine_fingerprint(self.name, self.threads, str(torch.__version__)) | own

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Leaves only when the device has finished."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.inference_mode():
                yield
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        finally:
            torch.set_num_threads(threads)

    def runner(self, model: Emitted) -> Callable[[Feeds], object]:
        if not isinstance(model, EmittedModule):
            raise InputError(
                f"{self.name} runs torch modules; for an ONNX model use an ort- target"
            )
        module, call = model.for_timing().to(self._device, self._dtype), model.source.call
        compress(compressible(module) if self.sparse_paths else [])

        def run(feeds: Feeds) -> object:
            with self._running():
                args, kwargs = call.moved(feeds, self._device, self._dtype)
                return [output.cpu() for output in tensors_in(module(*args, **kwargs))]

        try:
            run(model.source.example)
        except Exception as error:  # an FX graph fixes the types and device of its capture
            message = f"the model does not run on {self.name} in {self._dtype}: {first_line(error)}"
            raise InputError(message) from error
        return run

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        repeats = CUDA_REPEATS if self._device.type == "cuda" else 1

        def run(kernel: Kernel, tensors: dict[int | Operand, Tensor]) -> None:
            with self._running():
                for _ in range(repeats):
                    known = dict(tensors)
                    for index, step in enumerate(kernel):
                        inputs = [known[operand] for operand in step.operands]
                        known[index] = (
                            inputs[0] if is_fused_affine(kernel, index) else _call(step, inputs)
                        )

        runs = [partial(run, kernel, self._operands(kernel)) for kernel in kernels]
        rounds = [[milliseconds(one) / repeats for one in runs] for _ in range(KERNEL_ROUNDS)]
        return [list(times) for times in zip(*rounds[1:], strict=True)]

    def _operands(self, kernel: Kernel) -> dict[int | Operand, Tensor]:
        operands = (o for step in kernel for o in step.operands if isinstance(o, Operand))
        tensors: dict[int | Operand, Tensor] = {o: self._full(o.shape) for o in operands}
        if "sparsity" in (attrs := dict(kernel[0].attrs)):
            weight = kernel[0].operands[1]
            # torch packs (outputs, inputs) in whole tiles; a layer of other sizes gains nothing.
            if attrs["transposed"] and not any(n % HARDWARE_COLUMNS for n in tensors[weight].shape):
                tensors[weight][:, ::2] = 0
                tensors[weight] = torch.sparse.to_sparse_semi_structured(tensors[weight])
        return tensors

    def _full(self, shape: tuple[int, ...]) -> Tensor:
        return torch.full(shape, 0.01, dtype=self._dtype, device=self._device)
