"""The options that several commands share, and how their text is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)

Decorator = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    return lambda function: reduce(lambda made, option: option(made), options[::-1], function)


def _shapes(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> dict[str, list[int]]:
    shapes = {}
    for text in given:
        name, _, sizes = text.rpartition("=")
        try:
            shapes[name] = [int(n) for n in sizes.strip("[]() ").replace("x", ",").split(",") if n]
        except ValueError:
            raise click.BadParameter(f"expected [NAME=]1,3,224,224, not '{text}'") from None
    return shapes


def _numbers(context: click.Context, option: click.Parameter, given: str | None) -> list[float]:
    try:
        return [float(part.strip("[]()xX ")) for part in given.split(",")] if given else []
    except ValueError:
        raise click.BadParameter(
            f"expected numbers with commas between them, not '{given}'"
        ) from None


def _recalls(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> dict[str, float]:
    pairs = (text.rpartition("=") for text in given)
    try:
        return {name: float(recall if name else "") for name, _, recall in pairs}
    except ValueError:
        raise click.BadParameter("expected CLASS=R, such as 3=0.9") from None


model = click.argument("model")
shape = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[NAME=]N,N,..",
    callback=_shapes,
    help="The serving shape of an input. Repeat for several.",
)
output = click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="The .onnx file to write, or a folder for a torch model.",
)
force = click.option("--force", is_flag=True, help="Replace existing output files.")
html = click.option(
    "--html", type=PATH, help="Also write a report, as one page that works offline."
)
target = together(
    click.option(
        "--target",
        default="ort-cpu",
        show_default=True,
        help="ort-cpu, another ort- provider, torch-cpu or torch-cuda.",
    ),
    click.option("--threads", default=1, show_default=True, help="The target's thread count."),
)
dtype = click.option(
    "--dtype", default="fp32", show_default=True, help="fp32, fp16, or for a torch- target bf16."
)
widths = together(
    click.option(
        "--align", type=int, help="Keep widths at multiples of this.  [default: the target's tile]"
    ),
    click.option(
        "--keep", multiple=True, metavar="GLOB", help="Leave these layers' outputs whole."
    ),
)
levers = together(
    click.option(
        "--sparsity",
        metavar="PATTERN",
        help="2:4 where it measures faster, 2:4:all, N:M, block:16x16:0.5 or unstructured:0.5.",
    ),
    click.option("--quantize", type=click.Choice(["int8"]), help="Quantise, last of all."),
)
goals = together(
    click.option(
        "--speedup",
        "speedups",
        metavar="X[,X..]",
        callback=_numbers,
        help="Make the model this many times faster. Several give a model each.",
    ),
    click.option("--latency-ms", type=float, help="Make the median latency at most this."),
    click.option("--ratio", type=float, help="Remove this share of every prunable group."),
)
gates = together(
    click.option(
        "--max-drop",
        type=float,
        help="Lose at most this many points. Alone, it finds the fastest such model.",
    ),
    click.option(
        "--min-recall",
        multiple=True,
        metavar="CLASS=R",
        callback=_recalls,
        help="Keep this class's recall at R or more. Repeat for several.",
    ),
    click.option(
        "--test-data", type=PATH, help="For the final figures.  [default: part of --data]"
    ),
)
work = together(
    click.option(
        "--device",
        default="cpu",
        show_default=True,
        help="Where to calibrate, refit and train, such as cuda.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0),
        default=0,
        show_default=True,
        help="Decides which samples are used and held back.",
    ),
)
data = together(
    click.option(
        "--data",
        type=PATH,
        help="Samples: .npz, .npy, a folder of images, or text as .txt, .csv, .tsv or .jsonl.",
    ),
    click.option(
        "--processor", metavar="timm:NAME|hf:NAME", help="Preprocess images as this model does."
    ),
    click.option(
        "--mean", metavar="R,G,B", callback=_numbers, help="Or subtract this from pixels in 0..1,"
    ),
    click.option("--std", metavar="R,G,B", callback=_numbers, help="and divide by this."),
    click.option(
        "--crop",
        type=click.FloatRange(0, 1, min_open=True),
        help="The central share of each image's sides to keep.",
    ),
    click.option("--tokenizer", metavar="NAME_OR_PATH", help="For text.  [default: the model's]"),
    click.option(
        "--text-column",
        "text_columns",
        multiple=True,
        metavar="NAME",
        help="The column of texts. Give two for pairs.",
    ),
    click.option("--label-column", metavar="NAME", help="The column of labels."),
)
DATA_NAMES = ("processor", "mean", "std", "crop", "tokenizer", "text_columns", "label_column")
