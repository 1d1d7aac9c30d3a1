"""Walks a captured FX graph and lowers each node."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from ...compiler.builder import Builder, Unsupported
from ...compiler.cut import Cut, SizeArgument
from ...compiler.graph import Constant, Graph, Node, Value
from ...compiler.samples import as_array
from .calls import Call
from .capture import functional_form, hint, is_in_place, is_tensor

Lowering = Callable[["Site"], object]

# The executor's tensors need not have the strides that the module's had.
_STRIDE_FREE = {
    torch.ops.aten.view.default: torch.reshape,
    torch.ops.aten._unsafe_view.default: torch.reshape,
    torch.ops.aten.view_as.default: Tensor.reshape_as,
}


def _describe(name: str, example: Any) -> Value:
    if not isinstance(example, Tensor):
        return Value(name, (), "scalar")
    shape = tuple(1 if hint(size) is None else hint(size) for size in example.shape)
    return Value(name, shape, str(example.dtype).removeprefix("torch."))


def _is_ragged(example: Any) -> bool:
    sizes = example.shape if isinstance(example, Tensor) else [example]
    return example is not None and any(hint(size) is None for size in sizes)


def argument(node: fx.Node, place: int | str, default: Any = None) -> Any:
    """By its index or name in the op's schema; `default` if the schema has no such argument."""
    for index, spec in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if place in (index, spec.name):
            if index < len(node.args):
                return node.args[index]
            return node.kwargs.get(spec.name, spec.default_value)
    return default


class Reader(Builder):
    def __init__(self, module: nn.Module, captured: fx.GraphModule, call: Call) -> None:
        super().__init__()
        first = {part: path for path, part in module.named_modules()}
        self._paths = {
            path: first[part] for path, part in module.named_modules(remove_duplicate=False)
        }
        self.captured, self.call = captured, call
        self.values: dict[fx.Node, Value] = {}
        self.results: dict[fx.Node, list[Value]] = {}
        self.tensors: dict[Value, Tensor] = {}
        self.sizes: list[SizeArgument] = []
        self.scopes: dict[str, list[Node]] = defaultdict(list)  # by the module whose code ran them
        self.ragged: set[fx.Node] = set()

    def read(self, lowerings: Mapping[str, Lowering], elementwise: Lowering) -> Graph:
        graph = self.captured.graph
        for node, name in zip(graph.find_nodes(op="placeholder"), self.call.names, strict=True):
            if name:
                self.values[node] = _describe(name, node.meta["val"])
                self.values[node].varies = True
        inputs = list(self.values.values())
        stored: dict[int, Value] = {}
        for node in graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(self.captured)
                if isinstance(held, Tensor):
                    self.values[node] = stored.setdefault(
                        id(held), self._constant(node.target, held)
                    )
                    self.tensors[self.values[node]] = held
            elif node.op == "call_function":
                self._lower(node, lowerings, elementwise)
        outputs = [self.values[n] for n in graph.output_node().all_input_nodes if n in self.values]
        return Graph(inputs, self.nodes, outputs, has_one_head_width=True)

    def owner_of(self, node: Node) -> str:
        return next(path for path, nodes in self.scopes.items() if node in nodes)

    def nodes_under(self, path: str) -> list[Node]:
        """Those that a module ran, its submodules' included."""
        inside = (p for p in self.scopes if not path or f"{p}.".startswith(f"{path}."))
        return [node for scope in inside for node in self.scopes[scope]]

    def scope_of(self, node: fx.Node) -> str:
        """The path of the module whose own code ran a node; its first, if it has several."""
        stack = list(node.meta.get("nn_module_stack", {}).values())
        return self._paths.get(stack[-1][0], "") if stack else ""

    @staticmethod
    def _constant(name: str, tensor: Tensor) -> Value:
        value = _describe(name, tensor)
        value.constant, value.static = Constant(partial(as_array, tensor), name), True
        return value

    def _lower(
        self, node: fx.Node, lowerings: Mapping[str, Lowering], elementwise: Lowering
    ) -> None:
        examples = pytree.tree_leaves(node.meta.get("val"))
        if self.ragged.intersection(node.all_input_nodes) or any(map(_is_ragged, examples)):
            self.ragged.add(node)
        if node.target is operator.getitem and node.args[0] in self.results:
            source, index = node.args
            assert isinstance(source, fx.Node) and isinstance(index, int)
            self.values[node] = self.results[source][index]
            return
        if all(example is None for example in examples):  # an assertion
            return
        site = Site(self, node)
        scope = self.scope_of(node)
        self.name, self.source_op = scope or node.name, site.op
        lowering = lowerings.get(site.op)
        if lowering is None and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            lowering = elementwise
        first, marked = len(self.nodes), len(self.sizes)
        with suppress(Unsupported):
            if lowering is not None and node not in self.ragged:
                lowering(site)
                self.scopes[scope] += self.nodes[first:]
                return
        del self.nodes[first:], self.sizes[marked:]
        site.native(
            "opaque",
            [n for n in node.all_input_nodes if is_tensor(n)],
            ragged=node in self.ragged,
            random=torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()),
        )


class Site:
    """One FX node, as a lowering sees it. Arguments go by their place in the op's schema."""

    def __init__(self, reader: Reader, node: fx.Node) -> None:
        self.build, self.node = reader, node
        self._function: Any = functional_form(node.target) if is_in_place(node) else None
        self._function = self._function or node.target
        packet = getattr(self._function, "overloadpacket", self._function)
        self.op: str = getattr(packet, "__name__", str(packet))
        if getattr(node.target, "namespace", "") != "aten":
            self.op = f"{getattr(node.target, 'namespace', 'python')}.{self.op}"
        example = node.meta["val"]
        if isinstance(example, list | tuple):
            self.outputs = [_describe(f"{node.name}:{i}", item) for i, item in enumerate(example)]
            reader.results[node] = self.outputs
        else:
            self.outputs = [_describe(node.name, example)]
            reader.values[node] = self.outputs[0]
        self.output = self.outputs[0]

    def raw(self, place: int | str, default: Any = None) -> Any:
        return argument(self.node, place, default)

    def arg(self, place: int | str, default: Any = None) -> Any:
        """An argument that is no tensor, with symbolic sizes as they are on the example."""
        given = fx.node.map_arg(self.raw(place, default), lambda node: hint(node.meta["val"]))
        return list(given) if isinstance(given, list) else given

    def tensor(self, place: int | str) -> Value:
        if not is_tensor(node := self.raw(place)):
            raise Unsupported
        return self.build.values[node]

    def optional(self, place: int | str) -> Value | None:
        return None if self.raw(place) is None else self.tensor(place)

    def tensors(self, *places: int) -> list[Value]:
        nodes = pytree.tree_leaves([self.raw(place) for place in places])
        return [self.build.values[node] for node in nodes if is_tensor(node)]

    def emit(self, op: str, inputs: Sequence[Value], **attrs: Any) -> None:
        self.build.add(op, inputs, self.outputs[:1], attrs)

    def finish(self, *results: Value) -> None:
        """Give the node's first outputs. Nothing may read the others."""
        if len(self.outputs) > len(results):
            for user in self.node.users:
                if user.users and user.args[1] not in range(len(results)):
                    raise Unsupported
        for result, output in zip(results, self.outputs, strict=False):
            self.build.finish(result, output)

    def native(self, op: str, inputs: Sequence[Any], **attrs: Any) -> None:
        """Emit an op that torch itself runs. Its rule sees those of `inputs` that are tensors."""
        seen = [node for node in pytree.tree_leaves(list(inputs)) if is_tensor(node)]
        rest = [n for n in self.node.all_input_nodes if n not in seen and n in self.build.values]
        function: Any = _STRIDE_FREE.get(self._function, self._function)
        args, kwargs, captured = self.node.args, self.node.kwargs, self.build.captured

        def run(*tensors: Tensor) -> Any:
            given = dict(zip(seen + rest, tensors, strict=True))

            def look_up(node: fx.Node) -> Any:
                if node not in given:  # a subgraph, or an input that is no tensor
                    return getattr(captured, str(node.target), node.meta.get("val"))
                return given[node] if is_tensor(node) else given[node].item()

            result = function(*fx.node.map_arg(args, look_up), **fx.node.map_arg(kwargs, look_up))
            return pytree.tree_map(torch.as_tensor, result)

        values = [[self.build.values[node] for node in nodes] for nodes in (seen, rest)]
        self.build.add(op, values[0], self.outputs, attrs, values[1], run_torch=run)

    def follow(
        self, place: int | str, old: Sequence[int], resize: Callable[[Cut], list[int]]
    ) -> None:
        """Have an argument's integers rewritten after a cut."""
        self.build.sizes.append(SizeArgument(self.node, place, list(old), resize))
