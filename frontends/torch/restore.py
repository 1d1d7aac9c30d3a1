"""Finds the attribute values with which the user's own class computes the compact graph.

A class keeps sizes, such as head counts, in attributes that the graph shows only as numbers. So
the class is run with its compact tensors, and a module whose output the compact graph does not
contain is tried again with those of its integers changed that equal a size which shrank.
"""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...compiler.cut import Cut
from ...compiler.errors import first_line
from .attributes import Attributes, ClassMismatch, Zero, set_attributes
from .calls import Call, tensors_in
from .layers import layer_sizes
from .reader import Reader

MOST_TRIALS = 256  # for one module
SAMPLED_ELEMENTS = 64
# Attributes that only describe a size are recognised by name, since running does not test them.
_HEAD_COUNT = re.compile(r"(^|_)(n_?|num_)?(\w+_)?heads?$")
_WIDTH = re.compile(
    r"^((in|out|mid|num|hidden|embed|inner|attn)_?)?(channels|chs|chans|features|planes|dim)$"
    r"|^(hidden|all_head)_size$"
)


class Sightings:
    """A few elements of every tensor that the compact graph computes."""

    def __init__(self) -> None:
        self._seen: dict[torch.Size, list[Tensor]] = defaultdict(list)

    @staticmethod
    def _sample(tensor: Tensor) -> Tensor:
        places = torch.arange(SAMPLED_ELEMENTS) * 2654435761 % tensor.numel()
        return tensor.detach().take(places).double().nan_to_num(0.0, 1e30, -1e30)

    def add(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel():
            self._seen[tensor.shape].append(self._sample(tensor))

    def include(self, nest: Any) -> bool:
        for tensor in tensors_in(nest):
            if tensor.is_floating_point() and tensor.numel():
                sample, seen = self._sample(tensor), self._seen[tensor.shape]
                slack = max(1e-3, 8 * torch.finfo(tensor.dtype).eps) * sample.abs().max()
                if not seen or (torch.stack(seen) - sample).abs().amax(1).min() > slack:
                    return False
        return True


def _sizes_in(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, held in vars(module).items():
        entries = held if type(held) in (list, tuple, torch.Size) else [held]
        if entries and all(type(entry) is int for entry in entries):
            yield name, held


class Restorer:
    """`build` makes a fresh copy of the user's model that holds the compact tensors."""

    def __init__(
        self,
        reader: Reader,
        cut: Cut,
        build: Callable[[], nn.Module],
        seen: Sightings,
        swaps: Attributes,
    ) -> None:
        self._reader, self._cut, self._build, self._seen = reader, cut, build, seen
        self._found: Attributes = defaultdict(dict, swaps)
        self._searched: set[str] = set()
        self._faults: list[ClassMismatch] = []
        self._arguments: dict[str, list[tuple[list[int], list[int]]]] = defaultdict(list)
        for size in reader.sizes:
            self._arguments[reader.scope_of(size.node)].append((size.old, size.resize(cut)))

    def attributes(self, call: Call, matches: Callable[[list[Tensor]], bool]) -> Attributes:
        """What to set so that `matches` accepts the model's outputs."""
        model = set_attributes(self._build().eval(), self._found)
        for path, module in model.named_modules():
            sizes = layer_sizes(module, self._reader.scopes.get(path, []), self._cut)
            self._found[path] |= {k: v for k, v in sizes.items() if v != getattr(module, k)}
            set_attributes(model, {path: sizes})
            if isinstance(module, nn.MultiheadAttention) or not (sizes or isinstance(module, Zero)):
                vars(module)["forward"] = partial(self._watched, path, module, module.forward)
        with suppress(Exception):  # `_faults` has the cause, and the run below has the last word
            call.run(model)
        needed = {path: values for path, values in self._found.items() if values}
        described = {
            path: self._described(path, part) | needed.get(path, {})
            for path, part in model.named_modules()
            if not isinstance(part, Zero)
        }
        cause = "its outputs differ"
        for attributes in ({path: values for path, values in described.items() if values}, needed):
            try:
                if matches(call.run(set_attributes(self._build().eval(), attributes))):
                    return attributes
            except Exception as error:
                cause = first_line(error)
        raise self._faults[0] if self._faults else ClassMismatch("", model, cause)

    def _watched(
        self,
        path: str,
        module: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (
            path in self._searched
            or self._faults_are_certain
            or (path and not self._seen.include((args, kwargs)))
        ):
            return forward(*args, **kwargs)
        self._searched.add(path)
        original, cause = dict(_sizes_in(module)), ""
        for trial in islice(self._trials(path, module), MOST_TRIALS):
            vars(module).update(original | trial)
            # The module may write to its inputs before it fails.
            own_args, own_kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
            try:
                result = forward(*own_args, **own_kwargs)
            except Exception as error:
                cause = cause or first_line(error)
                continue
            if self._seen.include(result):
                self._found[path] |= trial
                return result
        vars(module).update(original)
        self._faults.append(ClassMismatch(path, module, cause or "its output differs"))
        return forward(*args, **kwargs)

    @property
    def _faults_are_certain(self) -> bool:
        """One mismatch may be a result that the graph dropped as unused; many are not."""
        return len(self._faults) > 64

    def _changes(self, paths: list[str]) -> Mapping[int, list[int]]:
        """What became of each size in these modules' own code."""
        changes: dict[int, dict[int, None]] = defaultdict(dict)
        for path in paths:
            for old, new in self._arguments.get(path, []):
                for before, after in zip(old, new, strict=True):
                    changes[abs(before)][abs(after)] = None
            for node in self._reader.scopes.get(path, []):
                for value in node.inputs + node.outputs:
                    for before, after in zip(value.shape, self._cut.shape(value), strict=True):
                        changes[before][after] = None
        return {before: list(afters) for before, afters in changes.items()}

    def _trials(self, path: str, module: nn.Module) -> Iterator[dict[str, Any]]:
        """Sets of attribute values, those that change least first."""
        yield {}
        changes, options = self._changes([path]), {}
        for name, held in _sizes_in(module):
            candidates: list[Any] = (
                changes.get(held, [])
                if isinstance(held, int)
                else [
                    *(type(held)(new) for old, new in self._arguments[path] if old == list(held)),
                    *map(type(held), islice(product(*(changes.get(n, [n]) for n in held)), 8)),
                ]
            )
            if candidates := [candidate for candidate in candidates if candidate != held]:
                options[name] = candidates
        for count in range(1, len(options) + 1):
            for names in combinations(options, count):
                for values in product(*(options[name] for name in names)):
                    yield dict(zip(names, values, strict=True))

    def _described(self, path: str, module: nn.Module) -> dict[str, int]:
        """New values for attributes that are named like a size, where there is just one reading."""
        # A width that forward reads, and did not need changed, measures something else.
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        read = code.co_names if code else ()
        named = {
            name: held
            for name, held in _sizes_in(module)
            if isinstance(held, int)
            and (_HEAD_COUNT.search(name) or (_WIDTH.search(name) and name not in read))
        }
        if not named or layer_sizes(module, self._reader.scopes.get(path, []), self._cut):
            return {}
        analysis, described = self._cut.analysis, {}
        rules = [analysis.rules[node] for node in self._reader.nodes_under(path)]
        for name, held in named.items():
            if _HEAD_COUNT.search(name):
                axes = [axis for rule in rules for axis in rule.heads if analysis.shares(axis)]
            else:
                axes = [axis for rule in rules for axis in rule.produced + rule.contracted]
            sizes = {self._cut.size(axis) for axis in axes if axis.size == held}
            # A small number called `dim` is more likely to name an axis.
            if len(sizes) == 1 and held not in sizes and (held > 4 or "dim" not in name):
                described[name] = sizes.pop()
        return described
