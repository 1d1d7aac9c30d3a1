"""Looks after the layers that only training runs, such as an auxiliary head."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...compiler.analysis import Analysis
from ...compiler.cut import Cut
from ...compiler.errors import SecateurError, first_line
from ...compiler.execute.executor import to_tensor
from ...compiler.plan import Plan
from .attributes import Attributes
from .calls import Call
from .capture import capture
from .copies import Identity, copy_with, identity
from .layers import layer_sizes
from .lower import read_graph


def _for_training(module: nn.Module) -> nn.Module:
    """A copy that takes the training branches, while its statistics and dropouts rest."""
    copy = copy_with(module, lambda tensor: tensor).train()
    for part in copy.modules():
        if isinstance(part, nn.modules.batchnorm._NormBase | nn.modules.dropout._DropoutNd):
            part.eval()
    return copy


def training_fault(module: nn.Module, call: Call) -> str | None:
    """Why a forward pass in training mode fails, if it does."""
    try:
        call.run(_for_training(copy_with(module, torch.clone)))
    except Exception as error:
        return first_line(error)
    return None


def follow_in_training(
    module: nn.Module, call: Call, cut: Cut, contents: Callable[[Tensor], Tensor]
) -> tuple[dict[Identity, Tensor], Attributes]:
    """The training graph's tensors and sizes under the same cut, if it fits that."""
    training = _for_training(module)
    try:
        reader, graph = read_graph(training, capture(training, call, {}), call)
        wider, _ = Plan.of(cut, {}, None).resolve(Analysis(graph))
    except SecateurError:
        return {}, {}
    tensors = {
        identity(reader.tensors[v]): to_tensor(wider.take(v, v.array())) for v in graph.constants
    }
    resized = copy_with(module, lambda tensor: tensors.get(identity(tensor), contents(tensor)))
    sizes = {
        p: layer_sizes(part, reader.scopes.get(p, []), wider) for p, part in resized.named_modules()
    }
    return tensors, {path: values for path, values in sizes.items() if values}
