"""Accuracy lost at a measured speedup, with the compile's time and memory.

python -m secateur.tools.benchmarks.accuracy DATA [-- COMPILE_OPTIONS]
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import onnx

from ...compiler.graph import Array
from ...frontends.torch.calls import Call
from ...frontends.torch.capture import export_onnx
from ...latency import bench
from ..text import table
from .tasks import load_task, predictions

CASES = (
    "timm:resnet50.tv_in1k@1.5",
    "timm:deit_small_patch16_224.fb_in1k@1.5",
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english@2",
)
HEADERS = ["model", "from", "goal", "speedup", "dense", "lost", "agrees", "minutes", "GB"]


def _compile(model: str, options: list[str], folder: Path) -> tuple[float, float]:
    """Minutes and peak gigabytes of the command, with a cold LUT."""
    command = [sys.executable, "-m", "secateur", "compile", model, *options, "--force"]
    command += ["--data", str(folder / "calib.npz"), "-o", str(folder / "small.onnx")]
    with TemporaryDirectory() as cold:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=sys.stderr, env=os.environ | {"SECATEUR_CACHE": cold}
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"compiling {model} failed")
    return (time.perf_counter() - start) / 60, usage.ru_maxrss / 2**20


def _rows(
    case: str, frontends: tuple[str, ...], options: tuple[str, ...], data: Path, folder: Path
) -> list[list[str]]:
    name, _, speedup = case.rpartition("@")
    task = load_task(name, data)
    dense = export_onnx(task.module, Call.of(task.module, task.example))
    onnx.save(dense, folder / "dense.onnx")
    np.savez(folder / "calib.npz", allow_pickle=False, **task.calibration)
    inputs, labels = task.read_test()

    @cache
    def original() -> Array:
        return predictions(dense, inputs)

    rows = []
    for frontend in frontends:
        minutes, gigabytes = _compile(
            name if frontend == "torch" else str(folder / "dense.onnx"),
            ["--speedup", speedup, *options],
            folder,
        )
        small = onnx.load(folder / "small.onnx")
        # Timed afresh, so that the figure is not the one by which the search stopped.
        latency = bench(dense, small, task.example, seconds=10)
        predicted = predictions(small, inputs)
        lost = 100 * ((original() == labels).astype(float) - (predicted == labels))
        rows.append(
            [
                name.split(":")[1].split("/")[-1][:24],
                frontend,
                f"{speedup}x",
                f"{latency.speedup:.2f}x",
                f"{100 * np.mean(original() == labels):.1f}",
                f"{lost.mean():.1f} ± {lost.std(ddof=1) / len(lost) ** 0.5:.1f}",
                f"{np.mean(predicted == original()):.1%}",
                f"{minutes:.1f}",
                f"{gigabytes:.1f}",
            ]
        )
        click.echo(" ".join(rows[-1]), err=True)
    return rows


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--case", "cases", multiple=True, default=CASES, metavar="MODEL@SPEEDUP")
@click.option(
    "--frontend",
    "frontends",
    multiple=True,
    default=["onnx", "torch"],
    type=click.Choice(["onnx", "torch"]),
)
def main(
    data: Path, options: tuple[str, ...], cases: tuple[str, ...], frontends: tuple[str, ...]
) -> None:
    with TemporaryDirectory() as folder:
        rows = [
            row for case in cases for row in _rows(case, frontends, options, data, Path(folder))
        ]
    click.echo(table(rows, HEADERS, left=2))


if __name__ == "__main__":
    main()
