"""Copying a module with other tensors in it, so that the caller's is never touched."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from ...compiler.errors import InputError, first_line


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, tied ones under each of their names."""
    for path, part in module.named_modules(remove_duplicate=False):
        for name, held in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(held, Tensor):
                yield f"{path}.{name}".lstrip("."), held


def like(original: Tensor, contents: Tensor) -> Tensor:
    """`contents` as the same kind of tensor."""
    contents = contents.detach().to(original.dtype)
    if isinstance(original, nn.Parameter):
        return nn.Parameter(contents, original.requires_grad)
    return contents


def copy_with(module: nn.Module, contents: Callable[[Tensor], Tensor]) -> nn.Module:
    """A deep copy in which each tensor holds `contents(tensor)`. Ties survive."""
    tensors = {id(tensor): tensor for _, tensor in named_tensors(module)}
    replacements = {key: like(tensor, contents(tensor)) for key, tensor in tensors.items()}
    try:
        return copy.deepcopy(module, replacements)
    except Exception as error:
        raise InputError(f"the module cannot be copied: {first_line(error)}") from error
