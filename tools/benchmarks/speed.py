"""The compiler's own speed and memory. Weights are random, unless a model is given.

python -m secateur.tools.benchmarks.speed analysis|commands|compile|samples|decoder
"""

from __future__ import annotations

import copy
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import onnx
import torch

from ...api import compile
from ...compiler.analysis import Analysis
from ...compiler.cut import Cut
from ...compiler.protocols import Source
from ...frontends.opening import open_model
from ...frontends.torch.calls import Call
from ...frontends.torch.capture import export_onnx
from ...latency import Lut, bench
from ...passes.parity import compare
from ..text import table
from .accuracy import run_command

MODELS = ("resnet50", "densenet121", "vit_base_patch16_224")
IMAGE = (1, 3, 224, 224)
DECODER_TOKENS = 64


def _least(run: Callable[[], object], repeat: int = 3) -> float:
    return min(timeit.repeat(run, number=1, repeat=repeat))


def _timm(name: str) -> tuple[Any, onnx.ModelProto]:
    from timm import create_model

    module = create_model(name).eval()
    return module, export_onnx(module, Call.of(module, torch.randn(IMAGE)))


def _halved(source: Source) -> tuple[Any, Cut]:
    analysis = Analysis(source.graph)
    cut = Cut(analysis, [group.first_units(group.steps // 2) for group in analysis.prunable])
    return source.emit(cut, {}), cut


def _torch_pruning_seconds(module: Any) -> float:
    import torch_pruning

    heads = {m.qkv: m.num_heads for m in module.modules() if hasattr(m, "qkv")}
    importance, own = (
        torch_pruning.importance.GroupMagnitudeImportance(),
        copy.deepcopy((module, heads)),
    )
    options = {
        "pruning_ratio": 0.5,
        "ignored_layers": [own[0].get_classifier()],
        "num_heads": own[1],
    }
    start = time.perf_counter()
    torch_pruning.pruner.BasePruner(
        own[0], torch.randn(IMAGE), importance, out_channel_groups={}, **options
    ).step()
    return time.perf_counter() - start


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def analysis() -> None:
    """Analysing and slicing, beside Torch-Pruning's graph and step."""
    rows = []
    for name in MODELS:
        module, exported = _timm(name)
        peer = min(_torch_pruning_seconds(module) for _ in range(2))
        for kind, model in (("ONNX", exported), ("torch", module)):
            start = time.perf_counter()
            source = open_model(model, torch.randn(IMAGE), None).source
            capture = time.perf_counter() - start
            seconds, (emitted, cut) = _least(partial(_halved, source)), _halved(source)
            with torch.no_grad():
                parity = _least(partial(compare, emitted, cut, {}, [source.example]), 1)
            rows.append(
                [
                    name,
                    kind,
                    *(f"{s:.2f}" for s in (seconds, peer, seconds / peer, capture, parity)),
                ]
            )
    click.echo(table(rows, ["model", "from", "s", "peer s", "ratio", "capture", "parity"], left=2))


@contextmanager
def _exported(name: str) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        onnx.save(_timm(name)[1], path := Path(folder, "model.onnx"))
        yield path


@main.command()
def commands() -> None:
    """Seconds for a whole process."""
    with _exported("resnet50") as path:
        for arguments in (["--help"], ["inspect", str(path)]):
            command = [sys.executable, "-m", "secateur", *arguments]
            seconds = _least(partial(subprocess.run, command, check=True, capture_output=True))
            click.echo(f"{arguments[0]}: {seconds:.2f} s")


@main.command("compile")
@click.argument("model", type=click.Path(exists=True, dir_okay=False))
@click.argument("calibration", type=click.Path(exists=True, dir_okay=False))
@click.argument("speedup", type=float)
def whole(model: str, calibration: str, speedup: float) -> None:
    """A compile with a warm table, beside a thousand forward passes on the default target."""
    data = dict(np.load(calibration))
    example = {name: array[:1] for name, array in data.items()}
    Lut().profile(model, example)
    forward = bench(model, None, example).before.median_ms
    with TemporaryDirectory() as folder:
        arguments = ["compile", model, f"--speedup={speedup}", f"--data={calibration}"]
        command, _ = run_command([*arguments, f"-o{folder}/small.onnx"], Path(folder, "report"))
    library = _least(partial(compile, model, speedup=speedup, data=data), 1)
    for name, seconds in (("command", command), ("library", library)):
        click.echo(f"{name}: {seconds:.0f} s, {seconds / forward:.1f} times {forward:.1f} s")


@main.command()
def samples() -> None:
    """Peak memory with a thousand samples, and with ten times as many."""
    with _exported("mobilenetv3_small_050") as path:
        for count in (1_000, 10_000):
            data = np.lib.format.open_memmap(
                path.with_name("x.npy"), "w+", "f4", (count, *IMAGE[1:])
            )
            data[:] = np.random.default_rng(0).standard_normal(IMAGE, "f4")
            data.flush()
            arguments = ["compile", str(path), "--ratio=0.3", f"--data={data.filename}", "--force"]
            arguments.append(f"--output={path.with_name('small.onnx')}")
            seconds, gigabytes = run_command(arguments, path.with_name("report.json"))
            click.echo(f"{count} samples: {seconds:.0f} s, {gigabytes:.2f} GB")


def billion() -> tuple[Any, Any]:
    """A decoder of a billion parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 36}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=24, num_key_value_heads=8))
    return model.eval(), {"input_ids": torch.ones(1, DECODER_TOKENS).long()}


@main.command()
@click.option("--samples", "count", default=16)
def decoder(count: int) -> None:
    """Peak memory of compiling a decoder of a billion parameters."""
    with TemporaryDirectory() as folder:
        data = Path(folder, "tokens.npz")
        np.savez(
            data, input_ids=np.random.default_rng(0).integers(32000, size=(count, DECODER_TOKENS))
        )
        arguments = ["compile", f"{__spec__.name}:billion", "--ratio=0.25", f"--data={data}"]
        arguments += ["--target=torch-cpu", f"--output={folder}/small"]
        seconds, gigabytes = run_command(arguments, Path(folder, "report.json"))
    click.echo(f"{seconds:.0f} s, {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
