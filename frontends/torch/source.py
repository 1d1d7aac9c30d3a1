"""A torch module as a source for the passes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property

from torch import Tensor, nn

from ...compiler.cut import Cut, Weights
from ...compiler.errors import InputError, first_line
from ...compiler.graph import Feeds, Value
from ...compiler.plan import Origin
from ...compiler.samples import with_noise
from ...compiler.sparsity import Pattern
from .calls import Call
from .capture import capture
from .copies import copy_with, identity, named_tensors, structure_hash, weights_hash
from .emitted import EmittedModule
from .lower import read_graph
from .sparse import MARKS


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

    @cached_property
    def idle_parameters(self) -> list[str]:
        reached = {identity(self.reader.tensors[value]) for value in self.graph.constants}
        return [name for name, p in self.module.named_parameters() if identity(p) not in reached]

    @property
    def pattern(self) -> Pattern | None:
        return next(map(Pattern.parse, vars(self.original).get(MARKS, {}).values()), None)

    @property
    def unmovable(self) -> set[Value]:
        """Weights that the example never reaches may read any channel."""
        held = {identity(tensor) for _, tensor in named_tensors(self.module)}
        constants = self.graph.constants
        return {
            v
            for v in constants
            if self.idle_parameters or identity(self.reader.tensors[v]) not in held
        }

    @cached_property
    def telling_call(self) -> Call:
        """The example with noise, if the model takes that."""
        with suppress(Exception):
            noisy = self.call.fed(with_noise(self.example))
            if all(tensor.isfinite().all() for tensor in noisy.run(self.reader.captured)):
                return noisy
        return self.call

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
