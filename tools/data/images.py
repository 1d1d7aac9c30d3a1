"""Reads a folder of images, flat or with a subfolder for each class."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ...compiler.errors import InputError, first_line
from ...compiler.graph import Array
from ..models import optional
from .request import Request, whole_number

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}

HIDDEN = (".", "@", "__")  # as file servers and archives name their own folders

# Gives one sample, with its channels first.
Preprocess = Callable[[Image.Image], Any]


def read_images(folder: Path, request: Request, most: int) -> Iterator[tuple[Any, ...]]:
    files = sorted(
        path.relative_to(folder)
        for pattern in ("*", "*/**/*")  # the first step also enters linked folders
        for path in folder.glob(pattern)
        if path.suffix.lower() in SUFFIXES and path.is_file()
    )
    files = [f for f in files if not any(part.startswith(HIDDEN) for part in f.parts)]
    if not files:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    classed = [file for file in files if len(file.parts) > 1]
    labels: list[int] = []
    if len({file.parts[0] for file in classed}) > 1 and 2 * len(classed) > len(files):
        if any(whole_number(file.parts[0]) is None for file in classed):
            # An empty subfolder still takes its place among the names.
            folders = (path.name for path in folder.iterdir() if path.is_dir())
            request.numbered([name for name in folders if not name.startswith(HIDDEN)])
        files, labels = classed, request.numbered([file.parts[0] for file in classed])
    dims = request.inputs[0].dims or ()
    is_channels_last = len(dims) == 4 and dims[3] in (1, 3) and dims[1] not in (1, 3)
    preprocess = _preprocess(request, (dims[3], *dims[1:3]) if is_channels_last else dims[1:])

    def sample(index: int) -> tuple[Any, ...]:
        pixels = np.asarray(preprocess(_opened(folder / files[index])))[None]
        return np.moveaxis(pixels, 1, 3) if is_channels_last else pixels, *map(
            np.array, labels[index : index + 1]
        )

    return map(sample, request.some(len(files), most).tolist())


def _opened(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # more than eight bits, which a conversion clips
            levels = np.asarray(image, float)
            white = (
                65535
                if ";16" in image.mode
                else next((n for n in (1, 255) if levels.max() <= n), 65535)
            )
            image = Image.fromarray((levels * 255 / white).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error


def _preprocess(request: Request, dims: tuple[int | str, ...]) -> Preprocess:
    """`dims` are the channels, height and width that the model takes, where it says."""
    is_sized = len(dims) == 3 and all(isinstance(dim, int) for dim in dims)
    shape = tuple(map(int, dims)) if is_sized else None
    beside = request.beside_model("preprocessor_config.json")
    name = request.processor or (f"hf:{beside}" if beside else request.loaded.name)
    is_raw = request.inputs[0].dtype == np.uint8
    if request.mean or request.std or is_raw:
        if shape is None:
            raise InputError("the model leaves the size of its images open; pass --input-shape")
        return _from_options(request, shape, is_raw)
    if not name.startswith(("timm:", "hf:")):
        raise InputError(
            "images need the model's preprocessing: pass --processor timm:NAME or hf:NAME, "
            "or --mean and --std (0 and 1 leave pixels between 0 and 1)"
        )
    try:
        if name.startswith("timm:"):
            return _from_timm(name.removeprefix("timm:"), shape, request.crop)
        processor = optional("transformers").AutoImageProcessor.from_pretrained(
            name.removeprefix("hf:"), trust_remote_code=False
        )
    except Exception as error:
        raise InputError(f"cannot load the preprocessing of {name}: {first_line(error)}") from error
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def _from_timm(name: str, shape: tuple[int, ...] | None, crop: float | None) -> Preprocess:
    timm = optional("timm")
    stored = timm.get_pretrained_cfg(name, allow_unregistered=False).to_dict()
    config = timm.data.resolve_data_config({"input_size": shape, "crop_pct": crop}, stored)
    transform: Preprocess = timm.data.create_transform(**config)
    return transform


def _from_options(request: Request, shape: tuple[int, ...], is_raw: bool) -> Preprocess:
    channels, height, width = shape
    mean, std = np.array(request.mean or [0.0]), np.array(request.std or [1.0])
    if channels not in (1, 3):
        raise InputError(f"images have 1 or 3 channels, and the model takes {list(shape)}")
    if {len(mean), len(std)} - {1, channels} or not std.all():
        raise InputError(f"--mean and --std take 1 or {channels} numbers, and --std no zero")

    def preprocess(image: Image.Image) -> Array:
        margin = (1 - (request.crop or 1)) / 2
        fitted = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR, margin)
        pixels = np.atleast_3d(np.asarray(fitted.convert("L") if channels == 1 else fitted))
        return np.moveaxis(pixels if is_raw else ((pixels / 255 - mean) / std).astype("f4"), 2, 0)

    return preprocess
