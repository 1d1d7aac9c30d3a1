"""How a module is called: its arguments as named tensors, and back."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...compiler.errors import InputError
from ...compiler.execute.executor import to_tensor
from ...compiler.graph import Feeds, Shape
from ...compiler.samples import as_array, resized

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


@contextmanager
def repeatably() -> Iterator[None]:
    """A model that draws random numbers draws the same ones each time, and not the caller's."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@dataclass(frozen=True)
class Call:
    """The flattened arguments. `names` has an entry for each leaf, None where it is no tensor."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    names: list[str | None]

    @classmethod
    def of(cls, module: nn.Module, example: Any) -> Call:
        if isinstance(example, Mapping):
            args, kwargs = (), dict(example)
        else:
            args, kwargs = tuple(example) if isinstance(example, list | tuple) else (example,), {}
        signature = inspect.signature(module.forward)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(
                f"the example inputs do not fit forward{signature}: {error}"
            ) from error
        # A key/value cache that is only returned would pin every head, and cannot be captured.
        takes_cache = "use_cache" in signature.parameters or (
            getattr(getattr(module, "config", None), "use_cache", False)
            and any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        )
        if takes_cache and "use_cache" not in {*bound.arguments, *kwargs}:
            kwargs["use_cache"] = False
        positional = [name for name, p in signature.parameters.items() if p.kind in _POSITIONAL]
        labels = [
            *positional[: len(args)],
            *(f"args_{i}" for i in range(len(args) - len(positional))),
        ]
        leaves, structure = pytree.tree_flatten((args, kwargs))
        leaves = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]
        leaves = [x.detach().cpu() if isinstance(x, Tensor) else x for x in leaves]
        names = [
            name if pytree.tree_is_leaf(argument) else f"{name}_{index}"
            for name, argument in [*zip(labels, args, strict=True), *kwargs.items()]
            for index in range(len(pytree.tree_leaves(argument)))
        ]
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            raise InputError("the example inputs hold no tensor")
        pairs = zip(names, leaves, strict=True)
        return cls(
            leaves, structure, [name if isinstance(x, Tensor) else None for name, x in pairs]
        )

    @classmethod
    def from_batch(cls, module: nn.Module, batch: Any) -> Call:
        """The first sample of a batch, less what looks like its label."""
        parameters = inspect.signature(module.forward).parameters
        while isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping):
            batch = batch[0]
        if isinstance(batch, Mapping):
            named = {k: v for k, v in batch.items() if k in parameters and k != "labels"}
            if not named:
                raise InputError(f"the data has {list(batch)}; forward takes {list(parameters)}")
            return cls.of(module, {name: _first_sample(v) for name, v in named.items()})
        needed = sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters.values())
        leaves = pytree.tree_leaves(batch)[: max(needed, 1)]
        return cls.of(module, tuple(map(_first_sample, leaves)))

    @classmethod
    def from_shapes(cls, module: nn.Module, shapes: Mapping[str, Sequence[int]]) -> Call:
        """Random floats. The name "" stands for the first argument."""
        first = next(iter(inspect.signature(module.forward).parameters), "")
        dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
        generator = torch.Generator().manual_seed(0)
        named = {
            n or first: torch.randn(*s, generator=generator, dtype=dtype) for n, s in shapes.items()
        }
        return cls.of(module, named[first] if list(named) == [first] else named)

    @property
    def feeds(self) -> Feeds:
        return {n: as_array(leaf) for n, leaf in zip(self.names, self.leaves, strict=True) if n}

    def fed(self, feeds: Feeds) -> Call:
        """The same call on other tensors. They are copies, as a module may write to its inputs."""
        pairs = zip(self.names, self.leaves, strict=True)
        leaves = [
            torch.tensor(feeds[n]).to(leaf.dtype) if n in feeds else leaf for n, leaf in pairs
        ]
        return replace(self, leaves=leaves)

    def reshaped(self, shapes: Mapping[str, Shape]) -> Call:
        for name, shape in shapes.items():
            if len(shape) != self.feeds[name].ndim:
                raise InputError(
                    f"the input '{name}' has {self.feeds[name].ndim} axes, not {len(shape)}"
                )
        return self.fed({n: resized(a, shapes.get(n, a.shape)) for n, a in self.feeds.items()})

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = pytree.tree_unflatten(self.fed(self.feeds).leaves, self.structure)
        return args, kwargs

    def moved(self, feeds: Feeds, device: torch.device, dtype: torch.dtype) -> Any:
        """The arguments for timing: sent to a device, and otherwise not copied."""
        tensors = {name: to_tensor(array).to(device) for name, array in feeds.items()}
        cast = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
        pairs = zip(self.names, self.leaves, strict=True)
        return pytree.tree_unflatten([cast[n] if n else leaf for n, leaf in pairs], self.structure)

    def run(self, module: nn.Module) -> list[Tensor]:
        args, kwargs = self.arguments
        with repeatably():
            return tensors_in(module(*args, **kwargs))


def _first_sample(batch: Any) -> Any:
    if not hasattr(batch, "shape") or not batch.shape:
        return batch
    # numpy's default precision is seldom the model's.
    is_double = isinstance(batch, np.ndarray) and batch.dtype == np.float64
    return batch[:1].astype(np.float32) if is_double else batch[:1]
