"""The command line. A command loads, calls the library and saves; heavy imports wait until then."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..compiler.errors import SecateurError
from .models import load_function, load_named
from .text import bench_text, frontier_text, printable, profile_text, summary

if TYPE_CHECKING:
    from ..result import Result

# What a command has to say: as JSON, and as text.
Answer = tuple[Any, str]
PATH = click.Path(path_type=Path)


def _parse_shapes(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> dict[str, list[int]]:
    shapes = {}
    for text in given:
        name, _, sizes = text.rpartition("=")
        try:
            shapes[name] = [
                int(size) for size in sizes.strip("[]() ").replace("x", ",").split(",") if size
            ]
        except ValueError:
            raise click.BadParameter(f"expected [NAME=]1,3,224,224, not '{text}'") from None
    return shapes


def _parse_speedups(
    context: click.Context, option: click.Parameter, given: str | None
) -> list[float]:
    parts = [] if given is None else given.split(",")
    return sorted({click.FLOAT.convert(p.strip().rstrip("xX"), option, context) for p in parts})


model_argument = click.argument("model")
shape_option = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[NAME=]N,N,..",
    callback=_parse_shapes,
    help="The serving shape of an input. Repeat for several.",
)
output_option = click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="The .onnx file to write, or a folder for a torch model.",
)
force_option = click.option("--force", is_flag=True, help="Replace existing output files.")
target_option = click.option(
    "--target",
    default="ort-cpu",
    show_default=True,
    help="ort-cpu, another ort- provider, torch-cpu or torch-cuda.",
)
threads_option = click.option(
    "--threads", default=1, show_default=True, help="The target's thread count."
)
dtype_option = click.option(
    "--dtype", default="fp32", show_default=True, help="For torch- targets: fp32, fp16 or bf16."
)
align_option = click.option(
    "--align", type=int, help="Keep widths at multiples of this.  [default: the target's tile]"
)
keep_option = click.option(
    "--keep", multiple=True, metavar="GLOB", help="Leave these layers' outputs whole."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="secateur")
def main() -> None:
    """Prune a trained model to a measured speed.

    MODEL is an .onnx file, timm:NAME, hf:NAME_OR_FOLDER or package.module:factory.

    Exit status: 0 done, 1 goal not met, 2 bad input.
    """


def command(name: str) -> Callable[[Callable[..., Answer]], click.Command]:
    """Adds --json, and turns our errors into a message and an exit status."""

    def register(function: Callable[..., Answer]) -> click.Command:
        @wraps(function)
        def run(as_json: bool, **options: Any) -> None:
            try:
                with redirect_stdout(sys.stderr):  # a model's own code may print
                    data, text = function(**options)
            except SecateurError as error:
                click.echo(f"Error: {printable(str(error))}", err=True)
                if as_json:
                    click.echo(json.dumps({"error": str(error)}))
                sys.exit(error.exit_status)
            click.echo(json.dumps(data, indent=1) if as_json else text)

        made = main.command(name)(run)
        made.params.append(
            click.Option(["--json", "as_json"], is_flag=True, help="Print JSON alone.")
        )
        return made

    return register


def _check_output(output: Path, force: bool, model: Any, *inputs: Path | None) -> None:
    """Before any long work."""
    from ..compiler.files import check_writable
    from ..result import output_files

    check_writable(
        output_files(output, isinstance(model, Path)),
        force,
        [p for p in (model, *inputs) if isinstance(p, Path)],
    )


def _saved(result: Result, output: Path, force: bool) -> Answer:
    written = [str(path) for path in result.save(output, force=force)]
    text = f"{summary(result.report)}\n\nWrote {printable(', '.join(written))}"
    return result.report.to_dict() | {"files": written}, text


@command("compile")
@model_argument
@output_option
@click.option(
    "--speedup",
    "speedups",
    metavar="X[,X..]",
    callback=_parse_speedups,
    help="Make the model this many times faster. Several give a model each.",
)
@click.option("--latency-ms", type=float, help="Make the median latency at most this.")
@click.option("--ratio", type=float, help="Remove this share of every prunable group.")
@click.option("--data", type=PATH, help="An .npz with an array of samples for each input.")
@shape_option
@target_option
@threads_option
@dtype_option
@click.option("--lut", type=PATH, help="Another device's table; speed is then predicted.")
@align_option
@keep_option
@click.option(
    "--criterion",
    help="What orders the units: obs, obd, taylor, activation or magnitude.  [default: obs]",
)
@click.option(
    "--device", default="cpu", show_default=True, help="Where to calibrate and refit, such as cuda."
)
@click.option("--keep-gates", is_flag=True, help="Never remove a squeeze-excite gate.")
@click.option(
    "--keep-class", is_flag=True, help="Make only edits that a torch model's own class can take."
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Decides which samples are held back.",
)
@force_option
def compile_command(
    model: str,
    output: Path,
    speedups: list[float],
    latency_ms: float | None,
    ratio: float | None,
    data: Path | None,
    force: bool,
    **options: Any,
) -> Answer:
    """Prune MODEL to a goal, and write it with its plan."""
    from ..api import compile, frontier
    from ..compiler.goal import Goal
    from .data import read_data

    for speedup in speedups or [None]:
        Goal(speedup, latency_ms, ratio).require_data(data)
    loaded, outputs = load_named(model), _frontier_paths(output, speedups)
    for path in outputs:
        _check_output(path, force, loaded.model, data, options["lut"])
    batches = None if data is None else read_data(data, options["seed"])
    example = loaded.example_for(batches, options["input_shapes"])
    options |= {"data": batches, "progress": True}
    if len(speedups) < 2:
        goal = {"speedup": max(speedups, default=None), "latency_ms": latency_ms, "ratio": ratio}
        return _saved(compile(loaded.model, example, **goal, **options), output, force)
    results = frontier(loaded.model, example, speedups=speedups, **options)
    reports = [_saved(r, path, force)[0] for r, path in zip(results, outputs, strict=True)]
    text = frontier_text([result.report for result in results], outputs)
    return {"version": 1, "frontier": reports}, text


def _frontier_paths(output: Path, speedups: list[float]) -> list[Path]:
    if len(speedups) < 2:
        return [output]
    suffix = output.suffix if output.suffix.lower() == ".onnx" else ""
    return [output.parent / f"{output.name.removesuffix(suffix)}-{x:g}x{suffix}" for x in speedups]


@command("compact")
@model_argument
@output_option
@shape_option
@target_option
@threads_option
@align_option
@keep_option
@force_option
def compact_command(model: str, output: Path, force: bool, **options: Any) -> Answer:
    """Turn MODEL's masks into shapes, keeping its outputs."""
    from ..api import compact

    loaded = load_named(model)
    _check_output(output, force, loaded.model)
    example = loaded.example_for(None, options["input_shapes"])
    return _saved(compact(loaded.model, example, **options), output, force)


@command("inspect")
@model_argument
@shape_option
@click.option(
    "--why", metavar="NAME", help="Show the ops that pin a group, or that tie it together."
)
@click.option(
    "--barriers", is_flag=True, help="Show the fusion barriers, with their measured time."
)
@target_option
@threads_option
def inspect_command(
    model: str, input_shapes: dict[str, list[int]], why: str | None, barriers: bool, **target: Any
) -> Answer:
    """List MODEL's groups, and what pins them."""
    from ..api import analyze
    from ..latency import Lut
    from .inspection import barriers_text, describe, explain, explanation_text, groups_text

    loaded = load_named(model)
    analysis = analyze(
        loaded.model, loaded.example_for(None, input_shapes), input_shapes=input_shapes
    )
    described = describe(analysis, Lut(**target) if barriers else None)
    if why is None:
        return described, (barriers_text if barriers else groups_text)(described)
    explained = explain(analysis, why)
    return described | {"why": explained}, explanation_text(explained)


@command("apply")
@click.argument("plan", type=PATH)
@model_argument
@output_option
@shape_option
@click.option("--structure-only", is_flag=True, help="Only slice; use no refitted weights.")
@force_option
def apply_command(plan: Path, model: str, output: Path, force: bool, **options: Any) -> Answer:
    """Replay PLAN on MODEL."""
    from ..api import apply
    from ..compiler.plan import Plan, tensors_path

    replayed, loaded = Plan.load(plan, structure_only=options["structure_only"]), load_named(model)
    _check_output(output, force, loaded.model, plan, tensors_path(plan))
    if (
        replayed.origin
        and replayed.origin.frontend == "torch"
        and not isinstance(loaded.model, Path)
    ):
        options["input_shapes"] = options["input_shapes"] or replayed.origin.input_shapes
    example = loaded.example_for(None, options["input_shapes"])
    return _saved(apply(replayed, loaded.model, example, **options), output, force)


@command("profile")
@model_argument
@click.option("-o", "--output", type=PATH, help="Write the table, for `compile --lut` elsewhere.")
@shape_option
@target_option
@threads_option
@dtype_option
@force_option
def profile_command(
    model: str, output: Path | None, input_shapes: dict[str, list[int]], force: bool, **target: Any
) -> Answer:
    """Measure MODEL's kernels, and show time beside MACs for each layer."""
    from ..compiler.files import check_writable
    from ..latency import Lut

    loaded, lut = load_named(model), Lut(**target)
    if output:
        check_writable([output], True, [loaded.model] if isinstance(loaded.model, Path) else [])
        lut.times_in(output, force)
    example = loaded.example_for(None, input_shapes)
    layers = lut.profile(loaded.model, example, input_shapes=input_shapes, progress=True)
    if output:
        lut.save(output, force=force)
    data = {"version": 1, "fingerprint": lut.fingerprint, "layers": list(map(asdict, layers))}
    return data, profile_text(layers)


@command("bench")
@model_argument
@click.argument("other", required=False)
@shape_option
@target_option
@threads_option
@dtype_option
@click.option("--seconds", type=click.FloatRange(0), default=10.0, show_default=True)
@click.option(
    "--preprocess", metavar="MODULE:FUNCTION", help="Makes the inputs, inside each timed run."
)
def bench_command(model: str, other: str | None, preprocess: str | None, **options: Any) -> Answer:
    """Time MODEL, or MODEL and OTHER in turns."""
    from ..latency import bench

    first, second = load_named(model), None if other is None else load_named(other).model
    example = first.example_for(None, options["input_shapes"])
    prepare = None if preprocess is None else load_function(preprocess)
    latency = bench(first.model, second, example, preprocess=prepare, **options)
    return {"version": 1, **asdict(latency)}, bench_text(latency, model, other)
