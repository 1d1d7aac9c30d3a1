"""The models and data of the benchmarks, and how each is scored."""

from __future__ import annotations

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...compiler.graph import Array, Feeds
from ...frontends.onnx.runtime import open_session, session_options
from ..models import load_named

TOKENS, CROP = 128, 224


@dataclass
class Task:
    module: Any
    calibration: Feeds
    read_test: Callable[[], tuple[Feeds, Array]]  # inputs and labels

    @property
    def example(self) -> Feeds:
        return {name: array[:1] for name, array in self.calibration.items()}


def _images(folder: Path, config: dict[str, Any]) -> tuple[Feeds, Array]:
    """The central crop of files named `<class>_<n>.jpg`."""
    from PIL import Image

    files = sorted(folder.glob("*.jpg"))
    mean, deviation = (np.array(config[key], np.float32) for key in ("mean", "std"))
    pixels = np.empty((len(files), 3, CROP, CROP), np.float32)
    for index, file in enumerate(files):
        image = np.asarray(Image.open(file).convert("RGB"), np.float32) / 255
        top, left = ((side - CROP) // 2 for side in image.shape[:2])
        pixels[index] = (
            (image[top : top + CROP, left : left + CROP] - mean) / deviation
        ).transpose(2, 0, 1)
    return {"x": pixels}, np.array([int(file.name.split("_")[0]) for file in files])


def _sentences(path: Path, tokenizer: Any) -> tuple[Feeds, Array]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    tokens = tokenizer(
        [row["sentence"] for row in rows],
        padding="max_length",
        truncation=True,
        max_length=TOKENS,
        return_tensors="np",
    )
    feeds = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    return feeds, np.array([int(row["label"]) for row in rows])


def load_task(name: str, data: Path) -> Task:
    """`timm:NAME` classifies the images, `hf:NAME` the SST-2 sentences."""
    module = load_named(name).model
    if name.startswith("timm:"):
        read = partial(_images, config=module.pretrained_cfg)
        calibration, test = data / "images/calib", data / "images/test"
    else:
        from transformers import AutoTokenizer

        read = partial(
            _sentences, tokenizer=AutoTokenizer.from_pretrained(name.removeprefix("hf:"))
        )
        calibration, test = data / "text/sst2_calib.tsv", data / "text/sst2_test.tsv"
    return Task(module, read(calibration)[0], partial(read, test))


def predictions(model: onnx.ModelProto, feeds: Feeds) -> Array:
    session = open_session(model, session_options(optimize=True))
    count = len(next(iter(feeds.values())))
    samples = ({name: array[i : i + 1] for name, array in feeds.items()} for i in range(count))
    return np.array([session.run(None, sample)[0].argmax() for sample in samples])
