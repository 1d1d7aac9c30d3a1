"""Applies a cut to a copy of the captured FX graph."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...compiler.cut import Cut
from .calls import repeatably, tensors_in
from .capture import is_in_place
from .copies import like, named_tensors
from .reader import Reader, argument


def patch_graph(reader: Reader, cut: Cut, contents: Callable[[Tensor], Tensor]) -> fx.GraphModule:
    """`contents` gives what each stored tensor holds afterwards."""
    graph = copy.deepcopy(reader.captured.graph)
    nodes = {node.name: node for node in graph.nodes}
    for size in reader.sizes:
        if (new := size.resize(cut)) != size.old:
            _set_size(nodes[size.node.name], size.slot, size.old, new)
    for layer, trim in cut.trimmed_layers.items():
        with graph.inserting_before(node := nodes[layer.output.name]):
            token = graph.call_function(torch.narrow, (node.args[0], trim.dim, trim.index, 1))
        node.update_arg(0, token)
    for bypassed, survivor in cut.bypassed.items():
        node = nodes[bypassed.output.name]
        source = next(n for n, value in reader.values.items() if value is survivor)
        # What follows may write to its input.
        form = torch.clone if any(map(is_in_place, node.users)) else torch.ops.aten.alias.default
        node.target, node.args, node.kwargs = form, (nodes[source.name],), {}
    for node in nodes.values():
        is_metadata_check = node.target is torch.ops.aten._assert_tensor_metadata.default
        if is_metadata_check:
            graph.erase_node(node)
        node.meta.pop("val", None)
    if cut.bypassed:
        graph.eliminate_dead_code(lambda node: node.op not in ("call_function", "get_attr"))
    patched = fx.GraphModule(reader.captured, graph)
    replacements: dict[int, Tensor] = {}
    for name, tensor in list(named_tensors(patched)):
        if id(tensor) not in replacements:
            replacements[id(tensor)] = like(tensor, contents(tensor))
        path, _, leaf = name.rpartition(".")
        setattr(patched.get_submodule(path), leaf, replacements[id(tensor)])
    options = {
        name: held for name, held in reader.call.arguments[1].items() if not tensors_in(held)
    }
    patched.register_forward_pre_hook(partial(_with_options, options), with_kwargs=True)
    return patched.eval()


def _with_options(options: dict[str, Any], _: fx.GraphModule, args: Any, kwargs: Any) -> Any:
    """Keyword arguments that are no tensors were fixed by the capture, and need not be repeated."""
    return args, options | kwargs


def _set_size(node: fx.Node, slot: int | str, old: Sequence[int], new: Sequence[int]) -> None:
    if slot == "pieces":
        dim = argument(node, "dim")
        node.target, node.args, node.kwargs = (
            torch.ops.aten.split_with_sizes.default,
            (node.args[0], list(new), dim),
            {},
        )
        return

    def rescaled(entry: Any, before: int, after: int) -> Any:
        if not isinstance(entry, fx.Node):
            return after
        if before == after:
            return entry
        with node.graph.inserting_before(node):  # a symbolic size, such as batch times heads
            larger = node.graph.call_function(operator.mul, (entry, after))
            return node.graph.call_function(operator.floordiv, (larger, before))

    given = argument(node, slot)
    is_list = isinstance(given, list | tuple)
    entries = list(map(rescaled, given if is_list else [given], old, new))
    names = [spec.name for spec in node.target._schema.arguments]  # type: ignore[union-attr]
    index = names.index(slot) if isinstance(slot, str) else slot
    if index < len(node.args):
        node.update_arg(index, entries if is_list else entries[0])
    else:
        node.update_kwarg(names[index], entries if is_list else entries[0])


class Recorder(fx.Interpreter):
    """Runs a graph and shows each tensor to `see`, under its value's name."""

    def __init__(self, module: fx.GraphModule, see: Callable[[str, Tensor], None]) -> None:
        super().__init__(module)
        self._see = see

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, Tensor):
            self._see(n.name, result)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._see(f"{n.name}:{index}", item)
        return result

    def record(self, leaves: Sequence[Any]) -> None:
        with repeatably():
            self.run(*leaves, enable_io_processing=False)
