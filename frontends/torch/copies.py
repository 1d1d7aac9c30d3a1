"""A module's tensors: hashing them, and copying it with others, never touching the caller's."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ...compiler.errors import InputError, first_line

Identity = tuple[int, torch.Size, tuple[int, ...], torch.dtype]


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, tied ones under each of their names."""
    for path, part in module.named_modules(remove_duplicate=False):
        for name, held in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(held, Tensor):
                yield f"{path}.{name}".lstrip("."), held


def identity(tensor: Tensor) -> Identity:
    """Equal for a tensor and the views of it that copying and capturing make."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


@torch.inference_mode(False)
def like(original: Tensor, contents: Tensor) -> Tensor:
    """`contents` as the same kind of tensor."""
    contents = contents.detach().to(original.dtype)
    contents = contents.clone() if contents.is_inference() else contents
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


def structure_hash(module: nn.Module) -> str:
    parts = [(name, type(part).__name__) for name, part in module.named_modules()]
    tensors = sorted((name, list(tensor.shape)) for name, tensor in _state(module))
    return hashlib.sha256(repr((parts, tensors)).encode()).hexdigest()


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in _state(module):
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _state(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, held) for name, held in module.state_dict().items() if isinstance(held, Tensor)]
