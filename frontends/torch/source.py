"""A torch module as a source for the passes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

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
from .copies import copy_with, identity, structure_hash, weights_hash
from .lower import read_graph
from .patch import Recorder, patch_graph
from .restore import ONE_TOKEN, Attributes, ClassMismatch, Restorer, Sightings, set_attributes
from .training import follow_in_training, training_fault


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
        self.reader, self.graph = read_graph(self.module, capture(self.module, call, dynamic), call)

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
        self._new = {identity(tensors[v]): to_tensor(a) for v, a in cut.weights(refitted).items()}
        self.notes: list[str] = []
        self.graph_module = patch_graph(source.reader, cut, self._contents)

    def _contents(self, tensor: Tensor) -> Tensor:
        return self._new.get(identity(tensor), tensor)

    def _copied(self, tensor: Tensor) -> Tensor:
        return self._contents(tensor).clone()

    @cached_property
    def attributes(self) -> Attributes | ClassMismatch:
        """What makes the user's class compute the compact graph, or why nothing does."""
        if self._cut.is_empty:
            return {}
        if self._cut.trims:
            return self._with_hooks()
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

    def _with_hooks(self) -> Attributes | ClassMismatch:
        """The attributes of the same cut without its trims, and a hook on each trimmed layer."""
        source, cut = self.source, self._cut
        untrimmed = Cut(cut.analysis, [cut.removed.nonzero()[0]], cut.gates)
        attributes = source.emit(untrimmed, self._refitted).attributes
        if isinstance(attributes, ClassMismatch):
            return attributes
        for trim in cut.trims:
            for layer in trim.layers:
                path = next(p for p, nodes in source.reader.scopes.items() if layer in nodes)
                module = source.module.get_submodule(path)
                if not isinstance(module, nn.Linear) or source.reader.scopes[path] != [layer]:
                    return ClassMismatch(path, module, "it cannot be given one token alone")
                attributes[path] = attributes.get(path, {}) | {ONE_TOKEN: [trim.dim, trim.index]}
        self.notes += [
            f"From '{trim.name}' on, hooks compute only the token that the output reads."
            for trim in cut.trims
        ]
        return attributes

    @property
    def form(self) -> str:
        return "fx" if isinstance(self.attributes, ClassMismatch) else "class"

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
        if isinstance(self.attributes, ClassMismatch):
            self.notes.append(
                f"The result is an FX GraphModule, for eval mode only: {self.attributes}."
            )
            model: nn.Module = self.as_graph_module()
        else:
            self._keep_trainable(self.attributes)
            model, parts = self._build(self._copied), dict(original.named_modules())
            for path, part in model.named_modules():
                part.training = parts[path].training
        self._at_birth = structure_hash(model), weights_hash(model)
        devices = {parameter.device for parameter in original.parameters()}
        return model.to(devices.pop()) if len(devices) == 1 else model

    def _keep_trainable(self, attributes: Attributes) -> None:
        """Parameters that the capture never reached may still read channels that went."""
        source, graph = self.source, self.source.graph
        reached = {identity(source.reader.tensors[value]) for value in graph.constants}
        idle = [name for name, p in source.module.named_parameters() if identity(p) not in reached]
        if not idle or self._cut.is_empty:
            return
        if training_fault(self._build(self._contents), source.call) and not training_fault(
            source.module, source.call
        ):
            tensors, sizes = follow_in_training(
                source.module, source.call, self._cut, self._contents
            )
            self._new = tensors | self._new
            attributes.update(
                {path: values | attributes.get(path, {}) for path, values in sizes.items()}
            )
            idle = [
                name for name in idle if identity(source.module.get_parameter(name)) not in tensors
            ]
            if fault := training_fault(self._build(self._contents), source.call):
                self.notes.append(f"The result fails in training mode: {fault}.")
        if idle:
            self.notes.append(
                f"{len(idle)} parameters, such as '{idle[0]}', were not reached "
                "by the example, and keep their sizes."
            )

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
        self.notes.append("It takes only inputs of the example's shapes.")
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
        """The bytes that were timed, unless the user has changed `model` since."""
        if (
            "_exported" in vars(self)
            and (structure_hash(self.model), weights_hash(self.model)) == self._at_birth
        ):
            return self._exported
        return checked_export(copy_with(self.model, Tensor.cpu).eval(), self.source.call)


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
