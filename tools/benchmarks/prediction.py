"""How well the LUT predicts speedups, on random pruned variants. Weights are random.

python -m secateur.tools.benchmarks.prediction
"""

from __future__ import annotations

import os
import time
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import torch
from tabulate import tabulate

from ...compiler.analysis import Analysis
from ...compiler.cost import CostModel
from ...compiler.counts import count_macs
from ...compiler.cut import Cut
from ...compiler.graph import Array
from ...compiler.progress import Progress
from ...compiler.protocols import Source
from ...compiler.tiles import aligned_steps
from ...compiler.timing import time_in_turns
from ...frontends.opening import open_model
from ...frontends.torch.calls import Call
from ...frontends.torch.capture import export_onnx
from ...latency import Lut

MODELS = (
    "resnet50",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "convnext_tiny",
    "deit_small_patch16_224",
    "distilbert",
)
HEADERS = [
    "model",
    "threads",
    "LUT median",
    "LUT 95%",
    "MACs median",
    "MACs 95%",
    "cold s",
    "warm s",
    "gates: predicted",
    "measured",
]


def _source(name: str) -> Source:
    if name.endswith(".onnx"):
        return open_model(name, None, None).source
    module: Any
    if name == "distilbert":
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        module, tokens = (
            DistilBertForSequenceClassification(DistilBertConfig()),
            torch.ones(1, 128).long(),
        )
        example: Any = {"input_ids": tokens, "attention_mask": tokens.clone()}
    else:
        from timm import create_model

        module, example = create_model(name), torch.randn(1, 3, 224, 224)
    return open_model(export_onnx(module.eval(), Call.of(module, example)), None, None).source


def _variant(analysis: Analysis, lut: Lut, random: np.random.Generator) -> Cut:
    """Each group keeps a random aligned width, between a floor drawn for the variant and all."""
    floor, removed = random.uniform(0.1, 0.9), []
    for group, legal in aligned_steps(analysis, lut).items():
        kept = random.choice([steps for steps in legal if steps >= floor * group.steps])
        removed.append(group.first_units(group.steps - kept))
    return Cut(analysis, removed)


def _percentiles(errors: Array) -> list[str]:
    return [f"{error:.1%}" for error in np.percentile(errors, [50, 95], axis=1).T.ravel()]


def _row(source: Source, threads: int, variants: int, seconds: float) -> tuple[list[str], Array]:
    """With the errors of the LUT and of the MAC count."""
    analysis, build_seconds = Analysis(source.graph), []
    with TemporaryDirectory() as cold:
        os.environ["SECATEUR_CACHE"] = cold
        for _ in ("cold", "warm"):
            start = time.perf_counter()
            cost = CostModel(analysis, lut := Lut(threads=threads), Progress())
            build_seconds.append(time.perf_counter() - start)
    target, whole, random = lut.target, Cut(analysis), np.random.default_rng(0)
    assert target is not None
    dense = partial(target.runner(source.emit(whole, {})), source.example)

    def speedups(cut: Cut, seconds: float) -> tuple[float, float, float]:
        """Measured, by the LUT, and by MACs."""
        small = partial(target.runner(source.emit(cut, {})), source.example)
        predicted = float(cost.latency({}) / cost.latency(cost.shares(cut)))
        measured = time_in_turns(target.name, threads, dense, small, seconds).speedup
        return measured, predicted, count_macs(whole) / count_macs(cut)

    measured, *estimates = np.array(
        [speedups(_variant(analysis, lut, random), seconds) for _ in range(variants)]
    ).T
    errors = abs(np.array(estimates) / measured - 1)
    row = [str(threads), *_percentiles(errors), *(f"{s:.1f}" for s in build_seconds)]
    if gates := [barrier for barrier in analysis.barriers if barrier.gate]:
        real, predicted, _ = speedups(Cut(analysis, (), dict.fromkeys(gates, 0)), 3)
        return [*row, f"{1 - 1 / predicted:.1%}", f"{1 - 1 / real:.1%}"], errors
    return [*row, "", ""], errors


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--threads", multiple=True, default=[1, 2], type=int)
@click.option("--variants", default=20)
@click.option("--seconds", default=0.5, help="Of paired timing for each variant, at least.")
def main(models: tuple[str, ...], threads: tuple[int, ...], variants: int, seconds: float) -> None:
    rows, errors = [], []
    for name in models or MODELS:
        source = _source(name)
        for count in threads:
            row, own = _row(source, count, variants, seconds)
            rows.append([name, *row])
            errors.append(own)
            click.echo(" ".join(rows[-1]), err=True)
    rows.append(["all", "", *_percentiles(np.hstack(errors)), *[""] * 4])
    click.echo(tabulate(rows, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
