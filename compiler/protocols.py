"""What the passes need from a front end and from a target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from .cut import Cut, Weights
from .graph import Array, Feeds, Graph, Node, Value
from .kernels import Kernel
from .plan import Origin

if TYPE_CHECKING:
    import onnx


class Emitted(Protocol):
    """A patched source."""

    @property
    def model(self) -> Any: ...

    @property
    def form(self) -> str:
        """Is "onnx", "class" or "fx"."""

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about `model`, once that has been made."""

    def obstacles(self) -> Sequence[Node]:
        """The ops of the submodule that keeps a module from being of the user's class."""

    def run(self, feeds: Sequence[Feeds], taps: Sequence[Value]) -> list[dict[Value, Array]]:
        """For each of `feeds`, those `taps` that exist in the real runtime, without fusions."""

    def outputs(self, feeds: Feeds) -> list[Array]:
        """The model's outputs, as a user gets them."""

    def onnx(self) -> onnx.ModelProto:
        """The model as ONNX Runtime takes it."""


class Source(Protocol):
    """A model that a front end has read."""

    graph: Graph
    example: Feeds

    def origin(self) -> Origin: ...

    def check_item(self, item: Feeds) -> None:
        """Raise an InputError unless the graph takes inputs of these shapes."""

    def other_examples(self) -> Sequence[Feeds]:
        """Inputs of other sizes that the graph takes too."""

    def emit(self, cut: Cut, refitted: Weights) -> Emitted: ...


class Target(Protocol):
    """A runtime on a device, with its settings."""

    name: str
    threads: int

    def fingerprint(self) -> dict[str, str]:
        """Everything that measured times depend on."""

    def time_kernels(self, kernels: Sequence[Kernel]) -> Sequence[Sequence[float]]:
        """For each kernel, the milliseconds of several warm runs, equally many for all."""

    def runner(self, model: Emitted) -> Callable[[Feeds], object]:
        """Runs the model from arrays on the host to outputs on the host, and waits for them."""
