"""A module's marked weights: keeping their zeros through training, and running them sparsely."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ...compiler.errors import InputError
from ...compiler.samples import as_array
from ...compiler.sparsity import HARDWARE_COLUMNS, Pattern
from .copies import copy_with

# The attribute that gives the pattern of each marked parameter, by its name.
MARKS = "secateur_sparsity"
TWO_OF_FOUR = Pattern.parse("2:4")


def mark(model: nn.Module, patterns: Mapping[str, str]) -> nn.Module:
    """Replaces any earlier marks."""
    vars(model).pop(MARKS, None)
    if patterns:
        vars(model)[MARKS] = dict(patterns)
        if _hold_masks not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_hold_masks)
        _hook_weights(model)
    return model


class _Mask:
    def __init__(self, weight: Tensor) -> None:
        self._keep = weight.detach() != 0

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self._keep.to(gradient.device)


def _hook_weights(model: nn.Module) -> None:
    """Gives the zeros of marked weights no gradient."""
    for name, weight in model.named_parameters():
        is_held = any(isinstance(hook, _Mask) for hook in (weight._backward_hooks or {}).values())
        if name in vars(model).get(MARKS, ()) and weight.requires_grad and not is_held:
            weight.register_hook(unserializable_hook(_Mask(weight)))


def _hold_masks(model: nn.Module, _: object) -> None:
    """A tensor's hooks are lost in a copy or a pickle, and a frozen one takes none."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        _hook_weights(model)


def compressible(model: nn.Module) -> list[nn.Linear]:
    marks = vars(model).get(MARKS, {})
    return [
        layer
        for path, layer in model.named_modules()
        if marks.get(f"{path}.weight".lstrip(".")) == TWO_OF_FOUR.name
        if isinstance(layer, nn.Linear)
        and not any(n % HARDWARE_COLUMNS for n in layer.weight.shape)
    ]


def compress(layers: list[nn.Linear]) -> None:
    for layer in layers:
        packed = torch.sparse.to_sparse_semi_structured(layer.weight.detach().contiguous())
        layer.weight = nn.Parameter(packed, requires_grad=False)


def to_semi_structured(model: nn.Module) -> nn.Module:
    """A copy for inference whose 2:4 linear layers hold `torch.sparse` semi-structured tensors."""
    copy = copy_with(model, lambda tensor: tensor)
    if not (layers := compressible(copy)):
        raise InputError("the module has no linear layer that is marked 2:4")
    for layer in layers:
        if not TWO_OF_FOUR.holds(as_array(layer.weight), 1):  # torch would not notice
            raise InputError(f"{layer} has lost its 2:4 pattern")
        if not layer.weight.is_cuda or layer.weight.dtype not in (torch.float16, torch.bfloat16):
            raise InputError(
                "sparse kernels need half precision on a GPU: call .cuda().half() first"
            )
    compress(layers)
    return copy
