"""Accuracy lost at a measured speedup, by Secateur and its peers, side by side.

python -m secateur.tools.benchmarks.accuracy DATA FOLDER [-- COMPILE_OPTIONS]

FOLDER keeps the exports and every result, so a run goes on where the last one stopped. It ends
by writing a table and a plot there. A speedup of 1 leaves the goal to COMPILE_OPTIONS.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import click
import numpy as np
import onnx
import torch

from ...compiler.errors import first_line
from ...compiler.graph import Array
from ...latency import Lut, bench
from ...result import plan_path
from .charts import Row, accuracy_plot, accuracy_tables
from .peers import PEERS
from .tasks import TASKS, Classification, Perplexity, Task

CASES = (
    "images=timm:resnet50.tv_in1k@1.5,2",
    "images=timm:deit_small_patch16_224.fb_in1k@1.5",
    "sst2=hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english@3",
    "images=timm:mobilenetv3_large_100.ra_in1k@1.25",
    "images=timm:efficientnet_b0.ra_in1k@1.25",
    "images=timm:convnext_tiny.fb_in1k@1.25",
    "stsb=hf:sentence-transformers/all-MiniLM-L6-v2@1.5",
    "wikitext=hf:HuggingFaceTB/SmolLM2-135M@1.2",
)
TOOLS = ("secateur", *PEERS, "recovered")
FINAL_SECONDS = 5.0


def run_command(arguments: list[str], report: Path) -> tuple[float, float]:
    """Seconds and peak gigabytes. A child inherits its parent's peak, so a small one starts it."""
    starter = "import os, sys; os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]) and sys.exit(1)"
    peak = "import resource as r; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    command = [sys.executable, "-c", f"{starter}; {peak}", sys.executable, "-m", "secateur"]
    start = time.perf_counter()
    with report.open("w") as file:
        done = subprocess.run([*command, *arguments, "--json"], stdout=file, stderr=subprocess.PIPE)
    if done.returncode:
        raise click.ClickException(done.stderr.decode()[-2000:])
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 2**20


class Bench:
    """One model's files and its dense results."""

    def __init__(self, task: Task, folder: Path) -> None:
        self.task, self.name = task, task.name.partition(":")[2].rpartition("/")[2]
        self.folder = folder / self.name
        self.folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def dense(self) -> onnx.ModelProto:
        if not (path := self.folder / "dense.onnx").exists():
            np.savez(self.folder / "calib.npz", allow_pickle=False, **self.task.calibration)
            onnx.save(self.task.dense(), path)
        return onnx.load(path)

    @cached_property
    def outcomes(self) -> Array:
        if not (path := self.folder / f"dense-{getattr(self.task, 'stride', 1)}.npy").exists():
            np.save(path, self.task.outcomes(self.dense))
        return np.asarray(np.load(path))

    def compile(self, source: str, options: list[str], steps: int = 0) -> tuple[Path, float, float]:
        """The command's result, its seconds and its peak gigabytes, with a warm LUT.

        With `steps`, those of recovering that result.
        """
        small = self.folder / f"{'_'.join([source, *options]).replace(':', '-')}.onnx"
        model = self.task.name if source == "torch" else str(self.folder / "dense.onnx")
        arguments = ["compile", model, *options]
        if steps:
            plan = plan_path(self.compile(source, options)[0])
            arguments = ["recover", str(plan), model, f"--steps={steps}"]
            small = small.with_stem(f"{small.stem}_{steps}")
        if not (cost := small.with_suffix(".cost")).exists():
            Lut().profile(self.dense, self.task.example)
            arguments += ["--data", str(self.folder / "calib.npz")]
            spent = run_command(
                [*arguments, "-o", str(small), "--force"], small.with_suffix(".json")
            )
            cost.write_text(json.dumps(spent))
        seconds, gigabytes = json.loads(cost.read_text())
        return small, seconds, gigabytes

    def scored(self, row: Row, small: onnx.ModelProto) -> Row:
        task, outcomes = self.task, self.task.outcomes(small)
        row.dense = task.quality(self.outcomes, np.arange(len(outcomes)))
        row.lost, row.error = task.lost(self.outcomes, outcomes)
        if isinstance(task, Classification):
            row.agrees = float(np.mean(outcomes == self.outcomes))
        return row

    def run(
        self, tool: str, label: str, goal: float, source: str, options: list[str], steps: int
    ) -> Row:
        row, example = Row(self.name, label, goal, self.task.unit), self.task.example
        if tool not in PEERS:
            path, row.seconds, row.gigabytes = self.compile(
                source,
                [f"--speedup={goal}"] * (goal > 1) + list(options),
                steps * (tool == "recovered"),
            )
            small = onnx.load(path)
            forward = bench(self.dense, None, example, threads=torch.get_num_threads(), seconds=2)
            row.forward_ms = forward.before.median_ms
        else:
            try:
                small = PEERS[tool](self.task, self.dense, goal)
            except Exception as error:
                row.failure = first_line(error)
                return row
        # Timed afresh, so that the figure is not the one by which a search stopped.
        baseline = self.task.export(self.task.module) if tool == "torch-pruning" else self.dense
        row.speedup = bench(baseline, small, example, seconds=FINAL_SECONDS).speedup
        return self.scored(row, small)


def stored_rows(path: Path) -> list[Row]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [Row(**json.loads(line)) for line in lines]


def store_row(path: Path, row: Row) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(row)) + "\n")
    click.echo(row, err=True)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--case", "cases", multiple=True, default=CASES, metavar="TASK=MODEL@SPEEDUPS")
@click.option("--tool", "tools", multiple=True, default=TOOLS[:3], type=click.Choice(TOOLS))
@click.option("--source", default="onnx", type=click.Choice(["onnx", "torch"]))
@click.option("--stride", default=1, help="Score every so many WikiText windows.")
@click.option("--steps", default=500, help="Of recovery, for the tool `recovered`.")
@click.option("--table", default="accuracy", help="The name of the results' files.")
@click.option("--unscored", is_flag=True, help="Only compile; each report has held-back figures.")
def main(
    data: Path,
    folder: Path,
    options: tuple[str, ...],
    cases: tuple[str, ...],
    tools: tuple[str, ...],
    source: str,
    stride: int,
    steps: int,
    table: str,
    unscored: bool,
) -> None:
    Perplexity.stride, results = stride, folder / f"{table}.jsonl"
    variant = " ".join([*["from torch"] * (source == "torch"), *options])
    for case in cases:
        kind, _, rest = case.partition("=")
        name, _, goals = rest.rpartition("@")
        model = Bench(TASKS[kind](name, data), folder)
        for tool in TOOLS[:1] if unscored else tools:
            label = f"{tool} {variant}".strip() if tool not in PEERS else tool
            for goal in map(float, goals.split(",")):
                done = {(row.model, row.tool, row.goal) for row in stored_rows(results)}
                if unscored:
                    model.compile(source, [f"--speedup={goal}"] * (goal > 1) + list(options))
                elif (model.name, label, goal) not in done:
                    store_row(results, model.run(tool, label, goal, source, list(options), steps))
    tables = accuracy_tables(stored_rows(results))
    (folder / f"{table}.md").write_text(tables, encoding="utf-8")
    accuracy_plot(stored_rows(results), folder / f"{table}.svg")
    click.echo(tables)


if __name__ == "__main__":
    main()
