"""Folds `torch.nn.utils.prune` masks and parametrizations into plain parameters."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from .copies import copy_with


def bake_masks(source: nn.Module) -> nn.Module:
    """A copy that computes the same with ordinary weights. Untouched tensors are shared."""
    model = copy_with(source, lambda tensor: tensor)
    for module in list(model.modules()):
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
        if parametrize.is_parametrized(module):
            _bake_parametrizations(module)
    return model


def _bake_parametrizations(module: nn.Module) -> None:
    """torch's own removal edits a class that the copy shares with the caller's module."""
    chains = module.parametrizations
    assert isinstance(chains, nn.ModuleDict)
    with torch.no_grad():
        weights = {name: chain.eval()() for name, chain in chains.items()}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, weight in weights.items():
        trained = any(parameter.requires_grad for parameter in chains[name].parameters())
        setattr(module, name, nn.Parameter(weight, trained))
