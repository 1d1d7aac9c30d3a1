"""From a captured module to the graph."""

from __future__ import annotations

from torch import fx, nn

from ...compiler.graph import Graph
from .calls import Call
from .lower_layers import LAYERS, elementwise
from .lower_movement import MOVEMENT
from .reader import Reader

LOWERINGS = LAYERS | MOVEMENT


def read_graph(module: nn.Module, captured: fx.GraphModule, call: Call) -> tuple[Reader, Graph]:
    reader = Reader(module, captured, call)
    return reader, reader.read(LOWERINGS, elementwise)
