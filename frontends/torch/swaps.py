"""Finds the submodules to swap so that the user's class leaves out a gate or a block."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from ...compiler.barriers import Barrier
from ...compiler.blocks import Block
from ...compiler.cut import Cut
from ...compiler.graph import Node
from .attributes import ZERO, Attributes, ClassMismatch
from .copies import copy_with
from .reader import Reader


def swaps(reader: Reader, module: nn.Module, cut: Cut) -> Attributes:
    found: dict[str, str | None] = {}
    lengths = _output_lengths(reader, module) if cut.blocks else {}
    for gate in cut.gates:
        found[_gate_path(reader, module, gate)] = None
    for block in cut.blocks:
        path = reader.owner_of(block.nodes[-1])
        takes_one = len(inspect.signature(module.get_submodule(path).forward).parameters) == 1
        if path and takes_one and all(_is_idle(n, block) for n in _others(reader, path, block)):
            found[path] = None
        else:
            found |= {
                p: f"{ZERO}{lengths[p]}" for p in _branch_paths(reader, block) if p in lengths
            }
    attributes: Attributes = defaultdict(dict)
    for path, swap in found.items():
        if not any(path.startswith(f"{other}.") for other in found):
            parent, _, child = path.rpartition(".")
            attributes[parent][child] = swap
    return attributes


def _is_idle(node: Node, block: Block) -> bool:
    """A ReLU after the sum does nothing to a skip that comes from one."""
    return node.computes("Relu") and bool(
        block.skip.producer and block.skip.producer.computes("Relu")
    )


def _others(reader: Reader, path: str, part: Barrier | Block) -> list[Node]:
    """What a module computes besides that part."""
    inside = set(part.nodes)
    nodes = (node for node in reader.nodes_under(path) if node not in inside)
    return [node for node in nodes if node.output.varies and not node.computes("Identity")]


def _gate_path(reader: Reader, module: nn.Module, gate: Barrier) -> str:
    path = reader.owner_of(gate.nodes[-1])
    if not path or _others(reader, path, gate):
        cause = "its gate is not a submodule of its own"
        raise ClassMismatch(path, module.get_submodule(path), cause)
    return path


def _branch_paths(reader: Reader, block: Block) -> Iterator[str]:
    """The modules that compute nothing but some of the branch."""
    scopes = (path for path, own in reader.scopes.items() if set(own) & set(block.nodes[:-1]))
    paths = {path.rsplit(".", up)[0] for path in scopes for up in range(path.count(".") + 1)}
    for path in sorted(paths - {""}):
        if not _others(reader, path, block) and block.nodes[-1] not in reader.nodes_under(path):
            yield path


def _output_lengths(reader: Reader, module: nn.Module) -> dict[str, int]:
    """For each submodule that is called, the length of the tuple that it returns, or 0."""
    lengths, watched = {}, copy_with(module, lambda tensor: tensor)

    def note(path: str, _: nn.Module, inputs: Any, output: Any) -> None:
        lengths[path] = len(output) if isinstance(output, tuple) else 0

    for path, part in watched.named_modules():
        part.register_forward_hook(partial(note, path))
    reader.call.run(watched)
    return lengths
