"""A torch module as a source for the passes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, fx, nn

from ...compiler.analysis import Analysis
from ...compiler.cut import Cut, Weights
from ...compiler.errors import InputError, first_line
from ...compiler.execute.executor import to_tensor
from ...compiler.graph import Array, Feeds, Node, Value
from ...compiler.plan import Origin, Plan
from ...compiler.samples import as_array
from ...compiler.tolerance import relative_error, tolerance
from ..onnx.runtime import run_model
from .calls import Call
from .capture import capture, export_onnx
from .copies import copy_with
from .lower_layers import LAYERS, elementwise
from .lower_movement import MOVEMENT
from .patch import Recorder, patch_graph
from .reader import Reader
from .restore import Attributes, ClassMismatch, Restorer, Sightings, set_attributes

LOWERINGS = LAYERS | MOVEMENT


def structure_hash(module: nn.Module) -> str:
    tensors = [
        (name, list(t.shape)) for name, t in module.state_dict().items() if isinstance(t, Tensor)
    ]
    return hashlib.sha256(repr((type(module).__name__, sorted(tensors))).encode()).hexdigest()


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(
                tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def same_outputs(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    return len(expected) == len(actual) and all(
        relative_error(as_array(a), as_array(b)) <= tolerance(str(a.dtype).removeprefix("torch."))
        for a, b in zip(expected, actual, strict=True)
    )


class TorchSource:
    """`dynamic` names the input axes along which calibration data differs from the example."""

    def __init__(
        self, module: nn.Module, call: Call, dynamic: Mapping[str, Collection[int]]
    ) -> None:
        self.original, self.call, self.example = module, call, call.feeds
        # Shares the caller's storage, which capturing only reads. Switching to training first
        # makes modules drop what they cached for inference.
        self.module = copy_with(module, Tensor.cpu).train().eval()
        self.reader = Reader(capture(self.module, call, dynamic), call)
        self.graph = self.reader.read(LOWERINGS, elementwise)

    def check_item(self, item: Feeds) -> None:
        try:
            self.call.fed(item).run(self.reader.captured)
        except Exception as error:
            sizes = ", ".join(f"{name}={list(array.shape)}" for name, array in item.items())
            raise InputError(
                f"the model does not take the data's {sizes}: {first_line(error)}"
            ) from error

    def origin(self) -> Origin:
        return Origin(
            frontend="torch",
            structure=structure_hash(self.original),
            weights=weights_hash(self.original),
            input_shapes={name: array.shape for name, array in self.example.items()},
        )

    def other_examples(self) -> list[Feeds]:
        return []

    def emit(self, cut: Cut, refitted: Weights) -> EmittedModule:
        return EmittedModule(self, cut, refitted)

    def with_open_batch(self) -> TorchSource:
        """The same module, captured for any batch size, which takes a batch of two or more."""
        shapes = {
            name: (max(len(a), 2), *a.shape[1:]) for name, a in self.example.items() if a.ndim
        }
        return TorchSource(
            self.original, self.call.reshaped(shapes), {n: range(len(s)) for n, s in shapes.items()}
        )


class EmittedModule:
    """The patched FX graph, and from it the user's own class where that can be had."""

    def __init__(self, source: TorchSource, cut: Cut, refitted: Weights) -> None:
        self.source, self._cut, self._refitted = source, cut, refitted
        tensors = source.reader.tensors
        self._new = {_identity(tensors[v]): to_tensor(a) for v, a in cut.weights(refitted).items()}
        self.graph_module = patch_graph(source.reader, cut, self._contents)

    def _contents(self, tensor: Tensor) -> Tensor:
        return self._new.get(_identity(tensor), tensor)

    def _copied(self, tensor: Tensor) -> Tensor:
        return self._contents(tensor).clone()

    @cached_property
    def attributes(self) -> Attributes | ClassMismatch:
        """What makes the user's class compute the compact graph, or why nothing does."""
        if self._cut.is_empty:
            return {}
        source, seen = self.source, Sightings()
        Recorder(self.graph_module, lambda _, tensor: seen.add(tensor)).record(
            source.call.fed(source.example).leaves
        )
        expected = source.call.run(self.graph_module)
        restorer = Restorer(
            source.reader, self._cut, lambda: copy_with(source.module, self._contents), seen
        )
        try:
            return restorer.attributes(source.call, lambda actual: same_outputs(expected, actual))
        except ClassMismatch as mismatch:
            return mismatch

    @property
    def form(self) -> str:
        return "fx" if isinstance(self.attributes, ClassMismatch) else "class"

    @property
    def reason(self) -> str | None:
        return str(self.attributes) if isinstance(self.attributes, ClassMismatch) else None

    def obstacles(self) -> list[Node]:
        if not isinstance(self.attributes, ClassMismatch):
            return []
        return self.source.reader.nodes_under(self.attributes.path)

    def _build(self, contents: Callable[[Tensor], Tensor]) -> nn.Module:
        if isinstance(self.attributes, ClassMismatch):
            return patch_graph(self.source.reader, self._cut, contents)
        return set_attributes(copy_with(self.source.module, contents), self.attributes)

    @cached_property
    def model(self) -> nn.Module:
        """Owns its tensors, and is on the device and in the mode of the source."""
        original = self.source.original
        if self.form == "fx":
            model: nn.Module = self.as_graph_module()
        else:
            model = self._build(self._copied)
            for part, source_part in zip(model.modules(), original.modules(), strict=True):
                part.training = source_part.training
        self._weights_at_birth = weights_hash(model)
        devices = {parameter.device for parameter in original.parameters()}
        return model.to(devices.pop()) if len(devices) == 1 else model

    def for_timing(self) -> nn.Module:
        return self._build(self._copied)

    def as_graph_module(self) -> fx.GraphModule:
        """With symbolic sizes if the module can be captured so, and else for the example's only."""
        call = self.source.call
        with suppress(Exception):
            source = self.source.with_open_batch()
            plan = Plan.of(self._cut, self._refitted, None)
            emitted = source.emit(*plan.resolve(Analysis(source.graph)))
            model = patch_graph(source.reader, emitted._cut, emitted._copied)
            source.call.run(model)
            if same_outputs(call.run(self.graph_module), call.run(model)):
                return model
        return patch_graph(self.source.reader, self._cut, self._copied)

    def run(self, feeds: Sequence[Feeds], taps: Sequence[Value]) -> list[dict[Value, Array]]:
        wanted = {value.name: value for value in taps}

        def run_once(item: Feeds) -> dict[Value, Array]:
            found = {}

            def see(name: str, tensor: Tensor) -> None:
                if name in wanted:  # copied, since a later op may write to it
                    found[wanted[name]] = as_array(tensor.clone())

            Recorder(self.graph_module, see).record(self.source.call.fed(item).leaves)
            return found

        return [run_once(item) for item in feeds]

    def outputs(self, feeds: Feeds) -> list[Array]:
        return [as_array(t) for t in self.source.call.fed(feeds).run(self._build(self._contents))]

    @cached_property
    def _exported(self) -> ModelProto:
        return checked_export(self._build(self._contents), self.source.call)

    def onnx(self) -> ModelProto:
        return self._exported

    def current_onnx(self) -> ModelProto:
        """The bytes that were timed, unless the user has trained `model` since."""
        if "_exported" in vars(self) and weights_hash(self.model) == self._weights_at_birth:
            return self._exported
        return checked_export(copy_with(self.model, Tensor.cpu).eval(), self.source.call)


def _identity(tensor: Tensor) -> Any:
    """Equal for a tensor and the views of it that capturing makes."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def checked_export(module: nn.Module, call: Call) -> ModelProto:
    """The module as ONNX, after seeing that ONNX Runtime gets the module's outputs from it."""
    model = export_onnx(module, call)
    try:
        actual = run_model(model, call.feeds)
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot run the exported model: {first_line(error)}"
        ) from error
    if not same_outputs(call.run(module), [torch.from_numpy(array) for array in actual]):
        raise InputError("torch's ONNX export of the model does not give the model's outputs")
    return model
