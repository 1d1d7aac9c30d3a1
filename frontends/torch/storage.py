"""Saves a compact module as tensors and JSON, with no pickle, and rebuilds it on a fresh model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import NonNegativeInt, StringConstraints
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...compiler.analysis import Analysis
from ...compiler.candidates import PLAN
from ...compiler.errors import InputError, first_line
from ...compiler.files import write_tensors
from ...compiler.plan import Plan
from ...compiler.records import Record, read_record
from .attributes import set_attributes
from .calls import Call
from .copies import copy_with, named_tensors, structure_hash
from .emitted import EmittedModule
from .masks import bake_masks
from .source import TorchSource
from .sparse import mark

MODULE, TENSORS = "module.json", "model.safetensors"


_Zero = Annotated[str, StringConstraints(pattern=r"^zero \d{1,2}$")]


class _Tensor(Record):
    shape: tuple[NonNegativeInt, ...]
    dtype: str


class _Arguments(Record):
    """The example call without its data: enough to capture the fresh model again."""

    structure: str
    names: list[str | None]
    leaves: list[_Tensor | bool | int | float | str | None]


class _ModuleFile(Record):
    format: Literal["secateur-module"]
    version: Literal[1, 2]
    attributes: dict[str, dict[str, int | list[int] | _Zero | None]]
    arguments: _Arguments | None  # only for an FX GraphModule


def write_module(emitted: EmittedModule, model: nn.Module, folder: Path) -> None:
    call, arguments, attributes = emitted.source.call, None, emitted.attributes
    if not isinstance(attributes, dict):
        leaves = [
            _Tensor(shape=x.shape, dtype=str(x.dtype).removeprefix("torch."))
            if isinstance(x, Tensor)
            else x
            for x in call.leaves
        ]
        structure, attributes = pytree.treespec_dumps(call.structure), {}
        arguments = _Arguments(structure=structure, names=call.names, leaves=leaves)
    record = _ModuleFile(
        format="secateur-module", version=2, attributes=attributes, arguments=arguments
    )
    (folder / MODULE).write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")
    first_names = {
        id(tensor): (name, tensor) for name, tensor in reversed(list(named_tensors(model)))
    }
    tensors, storages = {}, set()
    for name, tensor in first_names.values():
        own = tensor.detach().cpu().contiguous()
        storage = own.untyped_storage().data_ptr()
        tensors[name] = own.clone() if storage in storages else own  # safetensors refuses views
        storages.add(storage)
    write_tensors(safetensors.torch.save_file, tensors, folder / TENSORS)


def read_module(folder: Path, fresh: nn.Module) -> nn.Module:
    record = read_record(_ModuleFile, folder / MODULE, "saved module")
    plan = Plan.load(folder / PLAN, structure_only=True)
    if plan.bakes:
        fresh = bake_masks(fresh)
    if plan.origin is None or plan.origin.structure != structure_hash(fresh):
        raise InputError(
            f"{folder} was saved from another architecture than this {type(fresh).__name__}"
        )
    try:
        saved = safetensors.torch.load_file(folder / TENSORS)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {folder / TENSORS}: {first_line(error)}") from error
    if record.arguments is not None:
        source = TorchSource(fresh, _example_call(record.arguments), {})
        fresh = source.emit(*plan.resolve(Analysis(source.graph))).as_graph_module()
    model = set_attributes(copy_with(fresh, lambda tensor: tensor).train(), record.attributes)
    contents = {id(tensor): saved[name] for name, tensor in named_tensors(model) if name in saved}
    if lacking := [name for name, p in model.named_parameters() if id(p) not in contents]:
        raise InputError(f"{folder / TENSORS} lacks '{lacking[0]}'")
    model = copy_with(model, lambda t: contents.get(id(t), t).to(t.device, copy=True))
    return mark(model.eval(), plan.marks)


def _example_call(arguments: _Arguments) -> Call:
    leaves = [
        torch.ones(leaf.shape, dtype=getattr(torch, leaf.dtype))
        if isinstance(leaf, _Tensor)
        else leaf
        for leaf in arguments.leaves
    ]
    return Call(leaves, pytree.treespec_loads(arguments.structure), arguments.names)
