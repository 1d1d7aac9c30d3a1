"""The changes, other than new tensors, that make a user's module compute a compact graph."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .calls import tensors_in

# For each module path, the attributes to set. None swaps a submodule for an identity, and ZERO
# with a number for a `Zero` of that length.
Attributes = dict[str, dict[str, Any]]
ZERO = "zero "
# Not an attribute: the axis and index of the one token to which a hook narrows a layer's input.
ONE_TOKEN = "one token"


class ClassMismatch(Exception):
    """The module at `path` cannot be made to compute its part of the compact graph."""

    def __init__(self, path: str, module: nn.Module, cause: str) -> None:
        super().__init__(
            f"{type(module).__name__} '{path or 'model'}' cannot take the new sizes: {cause}"
        )
        self.path = path


class Zero(nn.Module):
    """Stands in for part of a removed branch. With a `length` it returns a tuple, as that did."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        zeros = torch.zeros_like(tensors_in((args, kwargs))[0])
        return (zeros, *[None] * (self.length - 1)) if self.length else zeros


def _one_token(dim: int, index: int, _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return args[0].narrow(dim, index, 1)


def set_attributes(model: nn.Module, attributes: Attributes) -> nn.Module:
    for path, values in attributes.items():
        module = model.get_submodule(path)
        for name, value in values.items():
            if name == ONE_TOKEN:
                module.register_forward_pre_hook(partial(_one_token, *value))
                continue
            old = getattr(module, name)
            if value is None or isinstance(value, str):
                swap = Zero(int(value.removeprefix(ZERO))) if value else nn.Identity()
                setattr(module, name, swap.train(old.training))
            else:
                setattr(module, name, type(old)(value) if isinstance(old, list | tuple) else value)
    return model
