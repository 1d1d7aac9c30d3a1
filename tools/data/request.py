"""What a reader is told about the model and the options, and how class names become numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ...compiler.errors import InputError
from ...compiler.graph import Array
from ...compiler.records import Record, read_record
from ...compiler.samples import as_array
from ...frontends.onnx.inputs import Declared, declared_inputs
from ...frontends.onnx.storage import load_model
from ..models import Loaded


class _Config(Record):
    model_config = Record.model_config | {"extra": "ignore"}

    label2id: dict[str, int] | None = None


def whole_number(text: str) -> int | None:
    try:
        return int(number) if (number := float(text)).is_integer() else None
    except ValueError:
        return None


@dataclass
class Request:
    """One serves for the data and the test data, so that both number their classes alike."""

    loaded: Loaded
    shapes: Mapping[str, Sequence[int]]
    seed: int = 0
    processor: str | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    crop: float | None = None
    tokenizer: str | None = None
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    classes: dict[str, int] = field(default_factory=dict)

    @cached_property
    def inputs(self) -> list[Declared]:
        """As far as they are known. The first has the serving shape, if one was given."""
        model, example = self.loaded.model, self.loaded.example
        if isinstance(model, Path):
            inputs = declared_inputs(load_model(model)[0])
        else:
            tensors = example if isinstance(example, Mapping | list | tuple) else [example]
            named = tensors.items() if isinstance(tensors, Mapping) else (("", t) for t in tensors)
            arrays = ((name, as_array(t)) for name, t in named if hasattr(t, "shape"))
            inputs = [Declared(name, array.dtype, array.shape) for name, array in arrays]
        first, *others = inputs or [Declared("", np.dtype(np.float32), None)]
        shape = self.shapes.get(first.name) or self.shapes.get("")
        return [Declared(first.name, first.dtype, tuple(shape)) if shape else first, *others]

    def beside_model(self, name: str) -> Path | None:
        """The folder of an ONNX file, or the one above it as on hubs, if it has this file."""
        model = self.loaded.model
        folders = model.absolute().parents if isinstance(model, Path) else ()
        near = folders[: 2 if folders and folders[0].name == "onnx" else 1]
        return next((folder for folder in near if (folder / name).is_file()), None)

    def some(self, count: int, most: int) -> Array:
        """In random order, since files are often sorted by class."""
        return np.random.default_rng(self.seed).permutation(count)[:most]

    @cached_property
    def _own_classes(self) -> dict[str, int]:
        known = getattr(getattr(self.loaded.model, "config", None), "label2id", None)
        if folder := self.beside_model("config.json"):
            known = read_record(_Config, folder / "config.json", "model configuration").label2id
        return {name.casefold(): int(number) for name, number in (known or {}).items()}

    def numbered(self, names: Sequence[str]) -> list[int]:
        """By the model's own names, or as the numbers that they are, or else in sorted order."""
        spelled = {name.casefold(): name for name in names}
        names, own = [name.casefold() for name in names], self._own_classes
        new = sorted(set(names) - self.classes.keys(), key=spelled.__getitem__)
        if all(name in own for name in new):
            self.classes |= {name: own[name] for name in new}
        elif None not in (numbers := {name: whole_number(name) for name in new}).values():
            self.classes |= {name: number or 0 for name, number in numbers.items()}
        elif 2 * sum(whole_number(name) is not None for name in names) > len(names):
            odd = next(name for name, number in numbers.items() if number is None)
            raise InputError(f"the classes are whole numbers, but for {odd!r}")
        else:
            self.classes |= {name: at for at, name in enumerate(new, start=len(self.classes))}
        return [self.classes[name] for name in names]
