"""The command line. A command loads, calls the library and saves; heavy imports wait until then."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import click

from ..compiler.errors import InputError, SecateurError
from . import options as shared
from .models import load_function, load_named
from .options import PATH
from .saving import Answer, check_output, saved
from .text import bench_text, printable, profile_text

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="secateur")
def main() -> None:
    """Prune a trained model to a measured speed.

    MODEL is an .onnx file, timm:NAME, hf:NAME_OR_FOLDER or package.module:factory.

    Exit status: 0 done, 1 goal or gate not met, 2 bad input.
    """


def _fail(message: str, status: int, as_json: bool) -> NoReturn:
    click.echo(f"Error: {printable(message)}", err=True)
    if as_json:
        click.echo(json.dumps({"error": message}))
    sys.exit(status)


def command(name: str) -> Callable[[Callable[..., Answer]], click.Command]:
    """Adds --json, and turns our errors into a message and an exit status."""

    def register(function: Callable[..., Answer]) -> click.Command:
        @wraps(function)
        def run(as_json: bool, **options: Any) -> None:
            try:
                with redirect_stdout(sys.stderr):  # a model's own code may print
                    data, text = function(**options)
            except SecateurError as error:
                _fail(str(error), error.exit_status, as_json)
            except MemoryError:
                _fail("out of memory; try a smaller --input-shape", InputError.exit_status, as_json)
            except KeyboardInterrupt:
                _fail("interrupted", INTERRUPTED, as_json)
            if data is not None:
                click.echo(json.dumps(data, indent=1) if as_json else text)

        made = main.command(name)(run)
        made.params.append(
            click.Option(["--json", "as_json"], is_flag=True, help="Print JSON alone.")
        )
        return made

    return register


@command("compile")
@shared.together(shared.model, shared.output, shared.goals, shared.gates, shared.levers)
@click.option(
    "--recover", type=click.IntRange(0), metavar="STEPS", help="Distil from the original."
)
@shared.together(shared.data, shared.shape, shared.target, shared.dtype)
@click.option("--lut", type=PATH, help="Another device's table; speed is then predicted.")
@shared.widths
@click.option("--keep-gates", is_flag=True, help="Never remove a squeeze-excite gate.")
@click.option(
    "--keep-class", is_flag=True, help="Make only edits that a torch model's own class can take."
)
@click.option(
    "--criterion",
    help="What orders the units: obs, obd, taylor, activation or magnitude.  [default: obs]",
)
@shared.together(shared.work, shared.html, shared.force)
def compile_command(**options: Any) -> Answer:
    """Prune MODEL to a goal, and write it with its plan."""
    from .compiling import run_compile

    return run_compile(**options)


@command("recover")
@click.argument("student")
@click.argument("teachers", nargs=-1, required=True, metavar="TEACHER...")
@shared.together(shared.output, shared.data, shared.shape)
@click.option("--steps", type=int, help="[default: 500]")
@click.option(
    "--batch-size", type=int, help="Samples in a step, over all processes.  [default: 16]"
)
@click.option(
    "--learning-rate",
    type=float,
    help="At its peak, relative to each tensor's size.  [default: 0.002]",
)
@click.option("--temperature", type=float, help="[default: chosen for each sample]")
@click.option("--alpha", type=float, help="The share of the loss that labels get.  [default: 0.1]")
@click.option("--features", type=float, help="The weight of feature matching.  [default: 1]")
@click.option("--attention", type=float, help="The weight of attention-map matching.  [default: 0]")
@click.option(
    "--confidence-cap", type=float, help="The most probability that a teacher's class gets."
)
@click.option("--augment/--no-augment", default=True, help="Crop, flip and blend images.")
@shared.together(shared.work, shared.force)
def recover_command(**options: Any) -> Answer:
    """Distil STUDENT from one or more teachers.

    STUDENT is any model with the teachers' outputs, or the .plan.json of compiling the first.
    """
    from .compiling import run_recover

    return run_recover(**options)


@command("compact")
@shared.together(
    shared.model, shared.output, shared.shape, shared.target, shared.widths, shared.force
)
def compact_command(model: str, output: Path, force: bool, **options: Any) -> Answer:
    """Turn MODEL's masks into shapes, keeping its outputs."""
    from ..api import compact

    loaded = load_named(model)
    check_output(output, force, loaded.model)
    example = loaded.example_for(None, options["input_shapes"])
    return saved(compact(loaded.model, example, **options), output, force)


@command("inspect")
@shared.together(shared.model, shared.shape)
@click.option(
    "--filter",
    "filters",
    multiple=True,
    metavar="GLOB",
    help="Show only the groups of these layers.",
)
@click.option(
    "--why",
    multiple=True,
    metavar="NAME",
    help="Show the ops that pin a group or tie it together. Give two to see what ties two layers.",
)
@click.option(
    "--barriers", is_flag=True, help="Show the fusion barriers, with their measured time."
)
@click.option("--time", "timed", is_flag=True, help="Measure each group's time.")
@click.option("--lut", type=PATH, help="Take the times from this table.")
@click.option("--dot", is_flag=True, help="Print the groups as a Graphviz graph.")
@shared.together(shared.target, shared.html, shared.force)
def inspect_command(**options: Any) -> Answer:
    """List MODEL's groups, and what pins them."""
    from .inspecting import run_inspect

    return run_inspect(**options)


@command("apply")
@click.argument("plan", type=PATH)
@shared.together(shared.model, shared.output, shared.shape)
@click.option("--structure-only", is_flag=True, help="Only slice; use no refitted weights.")
@shared.force
def apply_command(plan: Path, model: str, output: Path, force: bool, **options: Any) -> Answer:
    """Replay PLAN on MODEL."""
    from ..api import apply
    from ..compiler.plan import Plan, tensors_path

    replayed, loaded = Plan.load(plan, structure_only=options["structure_only"]), load_named(model)
    check_output(output, force, loaded.model, plan, tensors_path(plan))
    origin = replayed.origin
    if origin and origin.frontend == "torch" and not isinstance(loaded.model, Path):
        options["input_shapes"] = options["input_shapes"] or origin.input_shapes
    example = loaded.example_for(None, options["input_shapes"])
    return saved(apply(replayed, loaded.model, example, **options), output, force)


@command("profile")
@shared.model
@click.option("-o", "--output", type=PATH, help="Write the table, for `compile --lut` elsewhere.")
@shared.together(shared.shape, shared.target, shared.dtype, shared.levers, shared.force)
def profile_command(
    model: str,
    output: Path | None,
    target: str,
    threads: int,
    dtype: str,
    force: bool,
    **options: Any,
) -> Answer:
    """Measure MODEL's kernels, and show time beside MACs for each layer."""
    from ..compiler.files import check_writable
    from ..latency import Lut

    loaded, lut = load_named(model), Lut(target, threads, dtype)
    if output:
        check_writable([output], True, [loaded.model] if isinstance(loaded.model, Path) else [])
        lut.times_in(output, force)
    example = loaded.example_for(None, options["input_shapes"])
    layers = lut.profile(loaded.model, example, progress=True, **options)
    if output:
        lut.save(output, force=force)
    data = {"version": 1, "fingerprint": lut.fingerprint, "layers": list(map(asdict, layers))}
    return data, profile_text(layers)


@command("bench")
@shared.model
@click.argument("other", required=False)
@shared.together(shared.shape, shared.target, shared.dtype)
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
