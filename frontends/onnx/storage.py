"""Reading and writing ONNX files, including those too large for one protobuf message."""

from __future__ import annotations

import shutil
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from ...compiler.errors import InputError

# Protobuf stops at 2 GiB; the rest is room for the graph.
INLINE_BYTES = 2**31 - 2**27


def _external_info(tensor: onnx.TensorProto) -> ExternalDataInfo:
    try:
        return ExternalDataInfo(tensor)
    except ValueError as error:
        raise InputError(f"the place of the weights '{tensor.name}' is damaged: {error}") from error


def data_files(model: onnx.ModelProto, folder: Path) -> set[Path]:
    tensors = filter(uses_external_data, _get_all_tensors(model))
    return {folder / _external_info(tensor).location for tensor in tensors}


def load_model(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """The model with its weights in memory, and the files that it came from."""
    try:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise InputError(f"{path} is a Git LFS pointer; fetch it with `git lfs pull`")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX model, or is cut short") from error
    if not model.graph.node:
        raise InputError(f"{path} is not an ONNX model: it holds no graph")
    files = [path, *data_files(model, path.parent)]
    for tensor in filter(uses_external_data, _get_all_tensors(model)):
        _load_external(tensor, path.parent)
    return model, files


def _load_external(tensor: onnx.TensorProto, folder: Path) -> None:
    """onnx's own loader refuses symbolic links, which is how hub caches hold files."""
    info = _external_info(tensor)
    location = Path(info.location)
    if location.is_absolute() or ".." in location.parts:
        raise InputError(
            f"the weights of '{tensor.name}' lie outside the model's folder: {location}"
        )
    try:
        with (folder / location).open("rb") as file:
            file.seek(info.offset or 0)
            raw = file.read(min(info.length or 2**62, (folder / location).stat().st_size))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot read the model's weights {folder / location}: {cause}") from error
    if info.length and len(raw) != info.length:
        raise InputError(f"the model's weights {folder / location} are cut short")
    tensor.raw_data = raw
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def is_large(model: onnx.ModelProto) -> bool:
    def size(tensor: onnx.TensorProto) -> int:
        count = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for length in tensor.dims:
            count *= length
        return count

    return sum(map(size, _get_all_tensors(model))) > INLINE_BYTES


def write_model(model: onnx.ModelProto, path: Path) -> None:
    """Write to a new path. A large model's weights go to `NAME.data` beside it."""
    if not is_large(model):
        path.write_bytes(model.SerializeToString())
        return
    copy = onnx.ModelProto()  # saving moves the weights out of the message
    copy.CopyFrom(model)
    location = f"{path.name}.data"
    onnx.save(
        copy,
        path,
        "protobuf",
        save_as_external_data=True,
        location=location,
        convert_attribute=True,
    )
    shutil.copymode(path, path.with_name(location))  # onnx makes it private
