"""A patched module: the FX graph, and the user's own class where that can be had."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from onnx import ModelProto
from torch import Tensor, fx, nn

from ...compiler.analysis import Analysis
from ...compiler.cut import Cut, Weights
from ...compiler.edits import Convert
from ...compiler.errors import InputError, first_line
from ...compiler.execute.executor import to_tensor
from ...compiler.graph import Array, Feeds, Node, Value
from ...compiler.plan import Plan
from ...compiler.samples import as_array
from ...compiler.sparsity import SparseLayer
from ...compiler.tolerance import relative_error, tolerance
from ..onnx.annotation import annotate
from ..onnx.conversion import Ranges, calibrate_ranges, converted
from ..onnx.runtime import predictor, run_model
from .attributes import ONE_TOKEN, Attributes, ClassMismatch, set_attributes
from .calls import Call
from .capture import export_onnx
from .copies import copy_with, identity, structure_hash, weights_hash
from .patch import Recorder, patch_graph
from .restore import Restorer, Sightings
from .sparse import mark
from .swaps import swaps
from .training import follow_in_training, training_fault

if TYPE_CHECKING:
    from .source import TorchSource


def same_outputs(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    return len(expected) == len(actual) and all(
        relative_error(as_array(a), as_array(b)) <= tolerance(str(a.dtype).removeprefix("torch."))
        for a, b in zip(expected, actual, strict=True)
    )


class EmittedModule:
    def __init__(self, source: TorchSource, cut: Cut, refitted: Weights) -> None:
        self.source, self._cut, self._refitted = source, cut, refitted
        tensors = source.reader.tensors
        self._new = {identity(tensors[v]): to_tensor(a) for v, a in cut.weights(refitted).items()}
        self.notes: list[str] = []
        self._marks = {
            r.anchor.name: r.pattern.name
            for r in cut.rewrites
            if isinstance(r, SparseLayer) and r.anchor
        }
        self._conversion: Convert | None = None
        self._items: Sequence[Feeds] = ()
        self.graph_module = patch_graph(source.reader, cut, self._contents)

    def _contents(self, tensor: Tensor) -> Tensor:
        return self._new.get(identity(tensor), tensor)

    def _copied(self, tensor: Tensor) -> Tensor:
        return self._contents(tensor).clone()

    @cached_property
    def attributes(self) -> Attributes | ClassMismatch:
        """What makes the user's class compute the compact graph, or why nothing does."""
        if not self._cut.changes_sizes and self._cut.order is None:
            return {}
        if self._cut.trims:
            return self._with_hooks()
        source, seen = self.source, Sightings()
        call = source.telling_call
        Recorder(self.graph_module, lambda _, tensor: seen.add(tensor)).record(
            call.fed(call.feeds).leaves
        )
        expected = call.run(self.graph_module)
        build = partial(copy_with, source.module, self._contents)
        try:
            swapped = swaps(source.reader, source.module, self._cut)
            restorer = Restorer(source.reader, self._cut, build, seen, swapped)
            return restorer.attributes(call, lambda actual: same_outputs(expected, actual))
        except ClassMismatch as mismatch:
            return mismatch

    def _with_hooks(self) -> Attributes | ClassMismatch:
        """The attributes of the same cut without its trims, and a hook on each trimmed layer."""
        source, cut = self.source, self._cut
        attributes = source.emit(cut.without(cut.trims), self._refitted).attributes
        if isinstance(attributes, ClassMismatch):
            return attributes
        for layer, trim in cut.trimmed_layers.items():
            path = source.reader.owner_of(layer)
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
        return mark(model.to(devices.pop()) if len(devices) == 1 else model, self._marks)

    def _keep_trainable(self, attributes: Attributes) -> None:
        """Parameters that the capture never reached may still read channels that went."""
        source, idle = self.source, self.source.idle_parameters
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
        return mark(self._build(self._contents), self._marks)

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

    def predictor(self) -> Callable[[Feeds], list[Array]]:
        if self._conversion:
            return predictor(self.onnx())
        module, call = self._build(self._contents), self.source.call
        return lambda feeds: [as_array(tensor) for tensor in call.fed(feeds).run(module)]

    def ranges(self, items: Sequence[Feeds]) -> Ranges:
        return calibrate_ranges(self._exported, items)

    def converted(self, conversion: Convert, items: Sequence[Feeds]) -> EmittedModule:
        other = copy(self)
        other._conversion, other._items = conversion, items
        vars(other).pop("_finished", None)
        return other

    @cached_property
    def _exported(self) -> ModelProto:
        return checked_export(self._build(self._contents), self.source.call)

    def _finish(self, model: ModelProto) -> ModelProto:
        if self._conversion:
            model = converted(model, self._conversion, self._items)
        return annotate(model, self._cut.pattern)

    @cached_property
    def _finished(self) -> ModelProto:
        return self._finish(self._exported)

    def onnx(self) -> ModelProto:
        return self._finished

    def current_onnx(self) -> ModelProto:
        """The bytes that were timed, unless the user has changed `model` since."""
        now = structure_hash(self.model), weights_hash(self.model)
        if "_exported" in vars(self) and now == self._at_birth:
            return self._finished
        module = copy_with(self.model, Tensor.cpu).eval()
        return self._finish(checked_export(module, self.source.call))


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
