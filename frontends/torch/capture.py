"""Captures a module as a functional FX graph, and exports one to ONNX."""

from __future__ import annotations

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...compiler.errors import InputError, first_line, quietly
from .calls import Call, repeatably, tensors_in


def _user_line(error: BaseException) -> str:
    """The innermost frame that is neither torch's nor ours."""
    libraries = [Path(torch.__file__).parent, Path(__file__).parent, Path(contextlib.__file__)]
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    return f" at {own[-1].filename}:{own[-1].lineno} (`{own[-1].line}`)" if own else ""


def functional_form(target: Any) -> Any:
    """The op that returns what an in-place op writes, if there is one."""
    name = target.overloadpacket.__name__
    return getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _needs_rewriting(graph: fx.Graph) -> bool:
    """Whether ops are nested, or a write is seen through anything but its own result.

    Rewriting doubles the capture time, and the usual in-place activation needs none.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    last_read: dict[StorageWeakRef, int] = defaultdict(int)
    for node in graph.nodes:
        if str(node.target).startswith("wrap_with"):
            return True
        for tensor in tensors_in(node.meta.get("val")):
            storage = StorageWeakRef(tensor.untyped_storage())
            if is_in_place(node) and (
                not functional_form(node.target) or last_read[storage] > order[node]
            ):
                return True
            reads = [order[user] for user in node.users]
            outlives = [len(order)] if node.op == "placeholder" else []
            last_read[storage] = max([last_read[storage], *reads, *outlives])
    return False


def capture(
    module: nn.Module, call: Call, dynamic: Mapping[str, Collection[int]]
) -> fx.GraphModule:
    """`dynamic` names the axes of each input that the graph should leave open."""
    args, kwargs = call.arguments
    shapes = torch.export.ShapesCollection()
    for name, tensor in zip(filter(None, call.names), tensors_in((args, kwargs)), strict=True):
        shapes[tensor] = dict.fromkeys(dynamic.get(name, ()), torch.export.Dim.AUTO)
    try:
        with quietly(), repeatably():
            open_axes = shapes if any(dynamic.values()) else None
            program = torch.export.export(
                module, args, kwargs, dynamic_shapes=open_axes, strict=False
            )
            if _needs_rewriting(program.graph):
                program = program.run_decompositions({})
            captured: fx.GraphModule = program.module()
            return captured
    except Exception as error:
        raise InputError(
            f"torch.export cannot capture the model{_user_line(error)}: {first_line(error)}"
        ) from error


def _translate(model: Any, args: Any, kwargs: Any, names: list[str]) -> onnx.ModelProto:
    program = torch.onnx.export(model, args, kwargs=kwargs, input_names=names, verbose=False)
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    return proto


def _without_strides(module: nn.Module, args: Any, kwargs: Any) -> torch.export.ExportedProgram:
    """The exporter trips over views of an attention's output, whose strides it changes itself."""
    program, aten = torch.export.export(module, args, kwargs, strict=False), torch.ops.aten
    for node in list(program.graph.nodes):
        if node.target is aten.view.default:
            node.target = aten.reshape.default
        if node.target is aten.scaled_dot_product_attention.default:
            with program.graph.inserting_after(node):
                copy = program.graph.call_function(
                    aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
                )
            node.replace_all_uses_with(copy, lambda user: user is not copy)  # noqa: B023
            copy.meta.update(node.meta)
    program.graph_module.recompile()
    return program


def export_onnx(module: nn.Module, call: Call) -> onnx.ModelProto:
    """At the call's shapes, with inputs named after forward's arguments."""
    args, kwargs = call.arguments
    names = [name for name in call.names if name]
    try:
        with quietly(), repeatably():
            try:
                model = _translate(module, args, kwargs, names)
            except torch.onnx.OnnxExporterError:
                model = _translate(_without_strides(module, args, kwargs), args, kwargs, names)
    except Exception as error:
        cause = error.__cause__ or error
        raise InputError(f"torch cannot export the model to ONNX: {first_line(cause)}") from error
    for node in model.graph.node:  # stack traces hold the paths of the machine that compiled
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    return model


def hint(size: Any) -> Any:
    """A size's value on the example; None if the data decides it."""
    return (
        size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
    )


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)
