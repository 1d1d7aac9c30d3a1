"""The models and data of the benchmarks, and how each is scored."""

from __future__ import annotations

import csv
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import Tensor, nn

from ...compiler.graph import Array, Feeds
from ...frontends.onnx.runtime import predictor
from ...frontends.torch.calls import Call
from ...frontends.torch.capture import export_onnx
from ..models import load_named

TOKENS, PREFILL, CROP = 128, 256, 224
CALIBRATION_TEXTS, CALIBRATION_WINDOWS = 1000, 256
RESAMPLES = 400


def items_of(feeds: Feeds, size: int = 1) -> list[Feeds]:
    starts = range(0, len(next(iter(feeds.values()))), size)
    return [{name: array[at : at + size] for name, array in feeds.items()} for at in starts]


def first_outputs(model: onnx.ModelProto, items: list[Feeds]) -> Iterator[Array]:
    predict = predictor(model)
    return (predict(item)[0] for item in items)


def _table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


class Task(ABC):
    """`outcomes` has an entry for each test item, and `quality` sums up any sample of them."""

    unit = "points"

    def __init__(self, name: str, data: Path) -> None:
        self.name, self.data = name, data

    @cached_property
    def module(self) -> Any:
        return load_named(self.name).model

    @property
    @abstractmethod
    def calibration(self) -> Feeds: ...

    @abstractmethod
    def training_loss(self, batch: dict[str, Tensor], rows: slice) -> Tensor:
        """For a peer that ranks by gradients. `rows` places the batch in the calibration data."""

    @abstractmethod
    def outcomes(self, model: onnx.ModelProto) -> Array: ...

    @abstractmethod
    def quality(self, outcomes: Array, chosen: Array) -> float: ...

    @property
    def example(self) -> Feeds:
        return {name: array[:1] for name, array in self.calibration.items()}

    def export(self, module: nn.Module) -> onnx.ModelProto:
        return export_onnx(module, Call.of(module, self.example))

    def dense(self) -> onnx.ModelProto:
        return self.export(self.module)

    def lost(self, dense: Array, pruned: Array) -> tuple[float, float]:
        """With its standard error, from resampling the same items for both models."""
        count = len(dense)
        draws = [np.arange(count), *np.random.default_rng(0).choice(count, (RESAMPLES, count))]
        lost, *resampled = (self.quality(dense, d) - self.quality(pruned, d) for d in draws)
        return lost, float(np.std(resampled))

    def _tokens(self, texts: list[str]) -> Feeds:
        options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
        return dict(self._tokenizer(texts, return_tensors="np", **options))

    @cached_property
    def _tokenizer(self) -> Any:
        return import_module("transformers").AutoTokenizer.from_pretrained(
            self.name.removeprefix("hf:")
        )


class Classification(Task):
    """Top-1 accuracy."""

    @abstractmethod
    def _read(self, split: str) -> tuple[Feeds, Array]: ...

    @cached_property
    def _labelled(self) -> tuple[Feeds, Array]:
        feeds, labels = self._read("calib")
        order = np.random.default_rng(0).permutation(len(labels))
        return {name: array[order] for name, array in feeds.items()}, labels[order]

    @cached_property
    def _test(self) -> tuple[Feeds, Array]:
        return self._read("test")

    @property
    def calibration(self) -> Feeds:
        return self._labelled[0]

    def training_loss(self, batch: dict[str, Tensor], rows: slice) -> Tensor:
        output = self.module(**batch)
        labels = torch.from_numpy(self._labelled[1][rows])
        return F.cross_entropy(getattr(output, "logits", output), labels)

    def outcomes(self, model: onnx.ModelProto) -> Array:
        return np.array([y.argmax() for y in first_outputs(model, items_of(self._test[0]))])

    def quality(self, outcomes: Array, chosen: Array) -> float:
        return 100 * float(np.mean((outcomes == self._test[1])[chosen]))


class Images(Classification):
    def _read(self, split: str) -> tuple[Feeds, Array]:
        """The central crop of files named `<class>_<n>.jpg`."""
        from PIL import Image

        files, config = sorted(self.data.glob(f"images/{split}/*.jpg")), self.module.pretrained_cfg
        mean, deviation = (np.array(config[key], np.float32) for key in ("mean", "std"))
        pixels = np.empty((len(files), 3, CROP, CROP), np.float32)
        for index, file in enumerate(files):
            image = np.asarray(Image.open(file).convert("RGB"), np.float32) / 255
            top, left = ((side - CROP) // 2 for side in image.shape[:2])
            crop = image[top : top + CROP, left : left + CROP]
            pixels[index] = ((crop - mean) / deviation).transpose(2, 0, 1)
        return {"x": pixels}, np.array([int(file.name.split("_")[0]) for file in files])


class Sentiment(Classification):
    def _read(self, split: str) -> tuple[Feeds, Array]:
        rows = _table(self.data / f"text/sst2_{split}.tsv")
        tokens = self._tokens([row["sentence"] for row in rows])
        feeds = {name: tokens[name] for name in ("input_ids", "attention_mask")}
        return feeds, np.array([int(row["label"]) for row in rows])


def _pooled(states: Tensor, mask: Tensor) -> Tensor:
    return F.normalize((states * mask[..., None]).sum(1), dim=-1)


class Similarity(Task):
    """Spearman's correlation on STS-B, of the ONNX file that was published with the model."""

    def dense(self) -> onnx.ModelProto:
        repository = f"Xenova/{self.name.rpartition('/')[2]}"
        hub = import_module("huggingface_hub")
        return onnx.load(hub.hf_hub_download(repository, "onnx/model.onnx"))

    @cached_property
    def calibration(self) -> Feeds:
        lines = (self.data / "text/wikitext2_calib.txt").read_text(encoding="utf-8").splitlines()
        paragraphs = [line for line in lines if line.strip() and not line.startswith(" =")]
        sentences = [row["sentence"] for row in _table(self.data / "text/sst2_calib.tsv")]
        random = np.random.default_rng(0)
        halves = (random.choice(t, CALIBRATION_TEXTS // 2, False) for t in (paragraphs, sentences))
        return self._tokens([str(text) for pair in zip(*halves, strict=True) for text in pair])

    def training_loss(self, batch: dict[str, Tensor], rows: slice) -> Tensor:
        """Each text against the others of its batch, as such models are trained."""
        vectors = _pooled(self.module(**batch)[0], batch["attention_mask"])
        return F.cross_entropy(5 * vectors @ vectors.T, torch.arange(len(vectors)))

    @cached_property
    def _pairs(self) -> list[dict[str, str]]:
        return _table(self.data / "text/stsb_test.tsv")

    def outcomes(self, model: onnx.ModelProto) -> Array:
        def embedded(column: str) -> Tensor:
            feeds = self._tokens([pair[column] for pair in self._pairs])
            states = np.concatenate(list(first_outputs(model, items_of(feeds))))
            return _pooled(torch.from_numpy(states), torch.from_numpy(feeds["attention_mask"]))

        return (embedded("sentence1") * embedded("sentence2")).sum(1).numpy()

    def quality(self, outcomes: Array, chosen: Array) -> float:
        scores = np.array([float(pair["score"]) for pair in self._pairs])
        return 100 * float(spearmanr(outcomes[chosen], scores[chosen]).statistic)


class _Prefill(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Any:
        return self.model(input_ids, use_cache=False).logits


class Perplexity(Task):
    """Log-perplexity on WikiText-2, negated, in windows. `stride` skips test windows."""

    unit, stride = "nats", 1

    @cached_property
    def module(self) -> Any:
        return _Prefill(load_named(self.name).model).eval()

    def _windows(self, split: str) -> Array:
        text = (self.data / f"text/wikitext2_{split}.txt").read_text(encoding="utf-8")
        tokens = np.array(self._tokenizer(text, verbose=False)["input_ids"])
        return tokens[: len(tokens) // PREFILL * PREFILL].reshape(-1, PREFILL)

    @cached_property
    def calibration(self) -> Feeds:
        windows = np.random.default_rng(0).permutation(self._windows("calib"))
        return {"input_ids": windows[:CALIBRATION_WINDOWS]}

    def training_loss(self, batch: dict[str, Tensor], rows: slice) -> Tensor:
        return F.cross_entropy(self.module(**batch)[:, :-1].mT, batch["input_ids"][:, 1:])

    def outcomes(self, model: onnx.ModelProto) -> Array:
        windows = self._windows("test")[:: self.stride]
        pairs = zip(first_outputs(model, items_of({"input_ids": windows})), windows, strict=True)
        losses = (F.cross_entropy(torch.tensor(y[0, :-1]), torch.tensor(w[1:])) for y, w in pairs)
        return np.array(list(map(float, losses)))

    def quality(self, outcomes: Array, chosen: Array) -> float:
        return -float(outcomes[chosen].mean())


TASKS: dict[str, Callable[[str, Path], Task]] = {
    "images": Images,
    "sst2": Sentiment,
    "stsb": Similarity,
    "wikitext": Perplexity,
}
