"""Example inputs for an ONNX model, from what it declares and what the user gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...compiler.errors import InputError
from ...compiler.graph import Array, Feeds, Shape, check_size
from ...compiler.samples import resized

# Sizes tried for dynamic axes that nobody gave a size, until the model runs.
LIKELY_SIZES = (128, 224, 256, 512, 32, 1)


@dataclass(frozen=True)
class Declared:
    """A model input. A dynamic axis has a name, which is empty if the file gives none."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...] | None

    def check(self, shape: Shape) -> None:
        if self.dims is None:
            return
        pairs = zip(self.dims, shape, strict=False)
        if len(shape) != len(self.dims) or any(isinstance(d, int) and d != n for d, n in pairs):
            expected = ", ".join(str(dim or "any") for dim in self.dims)
            raise InputError(
                f"the input '{self.name}' takes shape ({expected}), not {tuple(shape)}"
            )

    def invent(self, shape: Shape) -> Array:
        check_size(self.name, shape)
        random = np.random.default_rng(0)
        if self.dtype.kind == "f" and "mask" not in self.name.lower():
            return np.asarray(random.standard_normal(shape), self.dtype)
        if self.dtype == np.uint8:
            return random.integers(256, size=shape, dtype=np.uint8)
        return np.ones(shape, self.dtype)  # valid as a mask, a token and a token type


def declared_inputs(model: onnx.ModelProto) -> list[Declared]:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for info in model.graph.input:
        if info.name in weights:
            continue
        tensor = info.type.tensor_type
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes() - {onnx.TensorProto.STRING}:
            raise InputError(f"the input '{info.name}' is not a tensor of numbers")
        dims = tuple(d.dim_value if d.dim_value > 0 else d.dim_param for d in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        inputs.append(Declared(info.name, dtype, dims if tensor.HasField("shape") else None))
    return inputs


def first_sample(inputs: list[Declared], batch: Feeds) -> Feeds:
    """An example from the data: one sample, or as many as a fixed batch size asks for."""
    example = {}
    for spec in inputs:
        if spec.name in batch and spec.dims != ():
            array, dims = batch[spec.name], spec.dims or ("",)
            if not array.size:
                raise InputError("the data holds no samples")
            if spec.dims and abs(array.ndim - len(dims)) == 1:
                array = array[0] if array.ndim > len(dims) else array[None]
            size = dims[0] if isinstance(dims[0], int) else 1
            example[spec.name] = resized(array, (size, *array.shape[1:]))
    return example


def candidate_examples(
    inputs: list[Declared], given: Feeds, shapes: Mapping[str, Shape]
) -> Iterator[Feeds]:
    """One example if every size is known, otherwise several guesses."""
    known = {name: array.shape for name, array in given.items()} | dict(shapes)
    symbols: dict[int | str, int] = {}
    for spec in inputs:
        if spec.name in known:
            spec.check(known[spec.name])
            symbols.update(zip(spec.dims or (), known[spec.name], strict=False))
        elif spec.dims is None:
            raise InputError(f"the input '{spec.name}' declares no shape; pass --input-shape")
    for spec in inputs:
        if spec.dims:
            symbols.setdefault(spec.dims[0], 1)

    def guess(spec: Declared, size: int) -> Shape:
        return known.get(spec.name) or tuple(
            dim if isinstance(dim, int) else symbols.get(dim, size) if dim else size if at else 1
            for at, dim in enumerate(spec.dims or ())
        )

    # After the first input, an unnamed axis is as often a batch as a length.
    guesses = (
        tuple(guess(spec, size if spec is inputs[0] else later) for spec in inputs)
        for size in LIKELY_SIZES
        for later in (size, 1)
    )
    for guessed in dict.fromkeys(guesses):
        yield {
            spec.name: resized(given[spec.name].astype(spec.dtype, copy=False), shape)
            if spec.name in given
            else spec.invent(shape)
            for spec, shape in zip(inputs, guessed, strict=True)
        }


def other_sizes(inputs: list[Declared], example: Feeds) -> Iterator[list[Feeds]]:
    """Alternatives with another batch size, then alternatives with other lengths."""
    batches = {spec.dims[0] for spec in inputs if spec.dims} - {""}

    def scaled(batch: bool, factor: float) -> Feeds:
        feeds = {}
        for spec in inputs:
            shape = list(example[spec.name].shape)
            for at, dim in enumerate(spec.dims or ()):
                if isinstance(dim, str) and (at == 0 or dim in batches) == batch:
                    shape[at] = shape[at] + 1 if batch else max(1, int(shape[at] * factor))
            feeds[spec.name] = resized(example[spec.name], tuple(shape))
        return feeds

    for options in ([scaled(True, 1)], [scaled(False, 0.5), scaled(False, 2)]):
        yield [f for f in options if any(f[name].shape != example[name].shape for name in f)]
