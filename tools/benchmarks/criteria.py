"""The criteria, and smaller calibration sets, by KL on calibration samples that no compile saw.

python -m secateur.tools.benchmarks.criteria MODEL.onnx CALIBRATION.npz
"""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

from ...api import analyze, compile
from ...compiler.criteria import CRITERIA, MAGNITUDE, SURGEON
from ...frontends.onnx.runtime import predictor
from ...frontends.onnx.storage import load_model
from ...passes.scoring import Scorer
from ..summary import figure_text
from .tasks import items_of

JUDGING_SAMPLES, FEW_SAMPLES = 300, 32


@click.command(help=__doc__)
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--speedup", default=1.25)
@click.option("--samples", default=192, help="At most; the last 300 only judge.")
def main(path: Path, data: Path, speedup: float, samples: int) -> None:
    model, feeds = load_model(path)[0], dict(np.load(data))
    scorer = Scorer(analyze(model).graph, predictor(model), items_of(feeds)[-JUDGING_SAMPLES:])
    runs = [(name, samples) for name in (MAGNITUDE, *CRITERIA, SURGEON)]
    for criterion, count in [*runs, (SURGEON, FEW_SAMPLES)]:
        some = {name: array[:-JUDGING_SAMPLES][:count] for name, array in feeds.items()}
        result = compile(model, data=some, speedup=speedup, criterion=criterion)
        kl = figure_text(scorer.figures(predictor(result.model))["kl"])
        click.echo(f"{criterion}, {count} samples: {result.report.speedup:.2f}x, KL {kl}")


if __name__ == "__main__":
    main()
