"""What the passes need from a front end and from a target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from .cut import Cut, Weights
from .edits import Convert
from .graph import Array, Feeds, Graph, Node, Value
from .kernels import Kernel
from .plan import Origin
from .sparsity import Pattern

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

    def predictor(self) -> Callable[[Feeds], list[Array]]:
        """Gives the model's outputs, as a user gets them."""

    def ranges(self, items: Sequence[Feeds]) -> dict[str, tuple[float, float]]:
        """Of the activations that int8 would round."""

    def converted(self, conversion: Convert, items: Sequence[Feeds]) -> Emitted:
        """The same, with its ONNX form in another type, which is checked on `items`."""

    def onnx(self) -> onnx.ModelProto:
        """The model as ONNX Runtime takes it."""


class Source(Protocol):
    """A model that a front end has read."""

    graph: Graph
    example: Feeds

    @property
    def pattern(self) -> Pattern | None:
        """That with which an earlier compile marked the model."""

    @property
    def unmovable(self) -> Collection[Value]:
        """The constants whose channels cannot be stored in another order."""

    def origin(self) -> Origin: ...

    def check_item(self, item: Feeds) -> None:
        """Raise an InputError unless the graph takes inputs of these shapes."""

    def other_examples(self) -> Sequence[Feeds]:
        """Inputs of other sizes that the graph takes too."""

    def emit(self, cut: Cut, refitted: Weights) -> Emitted: ...


class Target(Protocol):
    """A runtime on a device, with its settings.

    One with sparse kernels also has `sparse_paths`: pairs of a pattern and an op, such as
    ("2:4", "linear"). It is then asked to time such steps with a `sparsity` attribute.
    """

    name: str
    threads: int

    def fingerprint(self) -> dict[str, str]:
        """Everything that measured times depend on."""

    def time_kernels(self, kernels: Sequence[Kernel]) -> Sequence[Sequence[float]]:
        """For each kernel, the milliseconds of several warm runs, equally many for all."""

    def runner(self, model: Emitted) -> Callable[[Feeds], object]:
        """Runs the model from arrays on the host to outputs on the host, and waits for them."""
