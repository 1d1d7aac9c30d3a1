"""The dependency graph of a model: its rules, labels and groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import networkx as nx
import numpy as np

from .barriers import Barrier, find_barriers
from .blocks import Block, find_blocks
from .couplings import COUPLINGS
from .custom import custom_rule, has_custom_rule, lacks_rule
from .errors import InputError
from .graph import Axis, Graph, Node, Value
from .groups import Group, find_groups
from .heads import HeadWidth, find_head_widths
from .labels import FREE, Labels
from .tokens import Trim, find_trims


class Slice(NamedTuple):
    """`positions[i]` lists where a group's i-th unit lies along one axis of a stored tensor."""

    tensor: str
    axis: int
    positions: list[list[int]]


def is_named(name: str, pattern: str) -> bool:
    """Whether a glob matches a layer's name, or that of a module around it."""
    globs = (pattern, f"{pattern}.*", f"{pattern}/*")
    return name == pattern or any(fnmatchcase(name, glob) for glob in globs)


class Analysis:
    """What can be removed from a graph, and what goes with it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.rules = {
            n: (custom_rule if has_custom_rule(n) else COUPLINGS[n.op])(n) for n in graph.nodes
        }
        self.labels = Labels(graph, self.rules)
        self.groups = find_groups(graph, self.rules, self.labels)
        self.prunable = [group for group in self.groups if not group.pin]
        self.banded = {b.weight: b for rule in self.rules.values() for b in rule.bands}
        self._owner = np.full(self.labels.count, -1)
        for index, group in enumerate(self.prunable):
            self._owner[group.units] = index
        self._shares: dict[int, dict[Group, int]] = {}
        self._head_shares: dict[int, dict[HeadWidth, int]] = {}

    def shares(self, axis: Axis) -> dict[Group, int]:
        """How many positions of an axis each prunable group holds."""
        kind = self.labels.kind(axis)
        if kind not in self._shares:
            owners, counts = np.unique(self._owner[self.labels.of(axis)], return_counts=True)
            pairs = zip(owners.tolist(), counts.tolist(), strict=True)
            self._shares[kind] = {self.prunable[owner]: n for owner, n in pairs if owner >= 0}
        return self._shares[kind]

    @cached_property
    def stored(self) -> dict[str, Value]:
        return {value.name: value for value in self.graph.constants}

    @cached_property
    def barriers(self) -> list[Barrier]:
        return find_barriers(self.graph)

    @cached_property
    def trims(self) -> list[Trim]:
        return find_trims(self.graph)

    @cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.graph)

    @cached_property
    def _inside_heads(self) -> tuple[Labels, list[HeadWidth]]:
        return find_head_widths(self.graph, self.rules, self.labels)

    @property
    def head_labels(self) -> Labels:
        return self._inside_heads[0]

    @property
    def head_widths(self) -> list[HeadWidth]:
        return self._inside_heads[1]

    def head_shares(self, axis: Axis) -> dict[HeadWidth, int]:
        """How many positions of an axis each width inside heads holds."""
        if (kind := self.labels.kind(axis)) not in self._head_shares:
            labels = self.head_labels.of(axis)
            counts = ((w, int(np.isin(labels, w.units).sum())) for w in self.head_widths)
            is_free = self.head_widths and (self.head_labels.pin[labels] == FREE).any()
            self._head_shares[kind] = {w: n for w, n in counts if n} if is_free else {}
        return self._head_shares[kind]

    @property
    def unknown_ops(self) -> list[str]:
        """The ops without a rule that pin some group."""
        nodes = (group.pin.node for group in self.groups if group.pin)
        return sorted({node.source_op for node in nodes if node and lacks_rule(node)})

    def matching(self, pattern: str) -> list[Group]:
        """The groups that a glob names: directly, or by a producer, its weights or its parent."""

        def names(group: Group) -> list[str]:
            weights = [v.name for node in group.producers for v in node.inputs if v.is_stored]
            return [group.name, *(node.name for node in group.producers), *weights]

        found = [group for group in self.groups if any(is_named(n, pattern) for n in names(group))]
        if not found:
            known = ", ".join(f"'{group.name}'" for group in self.groups[:3])
            raise InputError(f"'{pattern}' matches no group or layer; names look like {known}")
        return found

    @cached_property
    def dependency_graph(self) -> nx.Graph:
        """Axes, joined by edges whose `cause` is the node that ties them."""
        ties = nx.Graph()
        for node, rule in self.rules.items():
            ties.add_nodes_from(rule.produced + rule.contracted)
            ties.add_edges_from(rule.same, cause=node)
            ties.add_edges_from(((part, whole) for part, whole, _ in rule.segments), cause=node)
            for whole, factors in rule.products:
                ties.add_edges_from(
                    ((whole, f) for f in factors if not isinstance(f, int)), cause=node
                )
        return ties

    def slices(self, group: Group) -> list[Slice]:
        """Where a group's units lie in the stored tensors."""
        place, found = np.full(self.labels.count, -1), []
        place[group.units] = np.arange(group.width)
        for axis in (axis for value in self.graph.constants for axis in value.axes()):
            if (owners := place[self.labels.of(axis)]).max(initial=-1) >= 0:
                positions = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
                by_unit = np.split(
                    positions, np.cumsum(np.bincount(owners[positions], minlength=group.width))[:-1]
                )
                found.append(Slice(axis.value.name, axis.dim, [own.tolist() for own in by_unit]))
        return found

    def group_graph(self) -> nx.DiGraph:
        """Groups by name. An edge lists the layers that read one group and produce the other."""
        graph, made = nx.DiGraph(), defaultdict(list)
        for group in self.groups:
            graph.add_node(
                group.name, kind=group.kind, width=group.width, pinned_by=group.pinned_by
            )
            for node in group.producers:
                made[node].append(group.name)
        for group in self.groups:
            for node, other in [(n, name) for n in group.consumers for name in made[n]]:
                layers = graph.get_edge_data(group.name, other, {"layers": []})["layers"]
                graph.add_edge(group.name, other, layers=[*layers, node.name])
        return graph

    def between(self, first: str, second: str) -> Sequence[Node]:
        """The ops that tie channels of two layers together, or none if nothing does."""
        ends = []
        for pattern in (first, second):
            rules = ((n, r) for n, r in self.rules.items() if is_named(n.name, pattern))
            ends.append({a: n for n, r in rules for a in r.produced + r.contracted})
            if not ends[-1]:
                raise InputError(f"'{pattern}' matches no layer")
        ties = self.dependency_graph
        paths = nx.multi_source_dijkstra_path(ties, list(ends[0]))
        shared = (
            path
            for axis in ends[1]
            if (path := paths.get(axis))
            and np.isin(self.labels.of(path[0]), self.labels.of(axis)).any()
        )
        if (path := min(shared, key=len, default=None)) is None:
            return []
        causes = [ties.edges[edge]["cause"] for edge in nx.utils.pairwise(path)]
        return list(dict.fromkeys([ends[0][path[0]], *causes, ends[1][path[-1]]]))

    def why(self, group: Group) -> Sequence[Node]:
        """The ops from a group's first layer to what pins it, or else to its last reader."""
        first = (group.producers or group.consumers)[0]
        start = (self.rules[first].produced if group.producers else self.rules[first].contracted)[0]
        last = group.pin.node if group.pin else group.consumers[-1]
        end = group.pin.axis if group.pin else self.rules[group.consumers[-1]].contracted[0]
        ties = self.dependency_graph
        reachable = end in ties and nx.has_path(ties, start, end)
        path = nx.shortest_path(ties, start, end) if reachable else []
        causes = [ties.edges[edge]["cause"] for edge in nx.utils.pairwise(path)]
        return list(dict.fromkeys([first, *causes, *([last] if last else [])]))
