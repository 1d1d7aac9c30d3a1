"""Brings the size attributes of torch's own layers into line with a cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...compiler.cut import Cut
from ...compiler.graph import Node


def layer_sizes(module: nn.Module, nodes: Sequence[Node], cut: Cut) -> dict[str, Any]:
    """`module` already holds its compact tensors, and `nodes` are the ops that its code ran.

    The ops know more than the tensors do: a norm may have none, and a weight may be computed.
    """

    def shapes(*ops: str) -> list[tuple[int, ...]]:
        node = next((node for node in nodes if node.op in ops and node.output.varies), None)
        return [cut.shape(value) for value in (*node.inputs, node.output)] if node else []

    if isinstance(module, nn.Linear):
        outputs, inputs = (shapes("linear") or [(), module.weight.shape])[1]
        return {"in_features": inputs, "out_features": outputs}
    if isinstance(module, nn.modules.conv._ConvNd) and (found := shapes("conv")):
        x, weight, *_, y = found
        groups = (y if module.transposed else x)[1] // weight[1]
        return {"in_channels": x[1], "out_channels": y[1], "groups": groups}
    if isinstance(module, nn.modules.batchnorm._NormBase) and (
        found := shapes("batch_norm", "normalize")
    ):
        return {"num_features": found[0][1]}
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) and (found := shapes("normalize")):
        return {"normalized_shape": found[0][-len(module.normalized_shape) :]}
    if isinstance(module, nn.GroupNorm) and (found := shapes("normalize")):
        groups = module.num_groups * found[0][1] // module.num_channels
        return {"num_channels": found[0][1], "num_groups": groups if module.num_groups > 1 else 1}
    if isinstance(module, nn.Embedding):
        return {"embedding_dim": module.weight.shape[1]}
    if isinstance(module, nn.PReLU):
        return {"num_parameters": len(module.weight)}
    if isinstance(module, nn.RNNBase) and (found := shapes("recurrent")):
        return {"input_size": found[0][-1], "hidden_size": found[1][-1]}
    if isinstance(module, nn.MultiheadAttention):
        width = module.out_proj.weight.shape[1]
        separate = [module.k_proj_weight, module.v_proj_weight]
        kdim, vdim = (width if weight is None else weight.shape[1] for weight in separate)
        return {
            "embed_dim": width,
            "num_heads": width // module.head_dim,
            "kdim": kdim,
            "vdim": vdim,
        }
    return {}
