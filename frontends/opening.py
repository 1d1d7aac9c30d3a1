"""Picks the front end for a model, and settles its example inputs and calibration samples."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from ..compiler.errors import InputError
from ..compiler.graph import Feeds, Shape, check_size
from ..compiler.protocols import Source
from ..compiler.samples import Data, Samples, name_inputs
from .onnx.inputs import declared_inputs, first_sample
from .onnx.limits import check_limits
from .onnx.masks import fold_masks
from .onnx.source import OnnxSource
from .onnx.storage import load_model

# One shape for the first input, or shapes by name, in which "" also stands for the first input.
InputShapes = Sequence[int] | Mapping[str, Sequence[int]]


@dataclass
class Opened:
    source: Source
    samples: Samples | None = None
    files: Sequence[Path] = ()


def open_model(
    model: Any,
    example: Any,
    shapes: InputShapes | None,
    data: Data | None = None,
    *,
    bake: bool = False,
) -> Opened:
    for shape in shapes.values() if isinstance(shapes, Mapping) else [shapes or ()]:
        if any(size < 0 for size in shape):
            raise InputError(f"an input shape must be concrete, not {list(shape)}")
        check_size("input", shape)
    files: list[Path] = []
    if isinstance(model, str | os.PathLike):
        model, files = load_model(Path(model))
    is_onnx = isinstance(model, onnx.ModelProto)
    if is_onnx:
        check_limits(model)
    if bake:
        model = _baked(model)
    opened = (_open_onnx if is_onnx else _open_torch)(model, example, shapes, data)
    if opened.samples is not None:
        by_shape = {_shapes(item): item for item in opened.samples.items}
        by_shape.pop(_shapes(opened.source.example), None)
        for item in by_shape.values():
            opened.source.check_item(item)
    opened.files = files
    return opened


def _baked(model: Any) -> Any:
    if isinstance(model, onnx.ModelProto):
        return fold_masks(model)

    from .torch.masks import bake_masks

    return bake_masks(model) if hasattr(model, "modules") else model


def _shapes(feeds: Feeds) -> tuple[Shape, ...]:
    return tuple(array.shape for array in feeds.values())


def _by_name(shapes: InputShapes | None, names: Sequence[str]) -> dict[str, Shape]:
    given = shapes if isinstance(shapes, Mapping) else {"": shapes} if shapes else {}
    named = {name or names[0]: tuple(shape) for name, shape in given.items()}
    for name in named:
        if name not in names:
            raise InputError(
                f"the model has no input '{name}'; it has {', '.join(map(repr, names))}"
            )
    return named


def _open_onnx(
    model: onnx.ModelProto,
    example: Any,
    shapes: InputShapes | None,
    data: Data | None,
) -> Opened:
    inputs = declared_inputs(model)
    names = [spec.name for spec in inputs]
    if not names:
        raise InputError("the model has no inputs")
    given: Feeds = {}
    if example is not None:
        given = name_inputs(example, names)
    elif data:
        given = first_sample(inputs, name_inputs(data.first, names))
    source = OnnxSource(model, given, _by_name(shapes, names))
    return Opened(source, data.collect(source.example) if data else None)


def _open_torch(
    model: Any,
    example: Any,
    shapes: InputShapes | None,
    data: Data | None,
) -> Opened:
    import torch

    from .torch.calls import Call
    from .torch.source import TorchSource

    if not isinstance(model, torch.nn.Module):
        hint = "; load the state dict into its model first" if isinstance(model, Mapping) else ""
        raise InputError(
            f"expected a torch module, an ONNX model or a path, not {type(model).__name__}{hint}"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("a TorchScript module cannot be captured; export it to ONNX and pass that")
    if example is not None:
        call = Call.of(model, example)
    elif data:
        call = Call.from_batch(model, data.first)
    elif shapes:
        call = Call.from_shapes(model, shapes if isinstance(shapes, Mapping) else {"": shapes})
    else:
        raise InputError("a torch module needs example inputs, --input-shape or --data")
    call = call.reshaped(_by_name(shapes, list(call.feeds)))
    feeds = call.feeds
    samples = data.collect(feeds) if data else None
    items = samples.items if samples else []
    dynamic = {
        name: {
            d for item in items for d, size in enumerate(item[name].shape) if size != array.shape[d]
        }
        for name, array in feeds.items()
    }
    return Opened(TorchSource(model, call, dynamic), samples)
