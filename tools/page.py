"""The HTML report: one page, with nothing to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from ..compiler.limits import DROP
from ..result import Result
from .description import describe
from .summary import figure_text, shown_figures
from .text import count, printable

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 440, 200, 52, 24, 12, 36


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    style: str = ""


def _chart(points: Sequence[Point], x_title: str, y_title: str) -> dict[str, Any]:
    """The points in the drawing's coordinates, with a tick at both ends of each axis."""
    xs, ys = [point.x for point in points], [point.y for point in points]

    def placed(value: float, values: list[float], start: int, end: int) -> float:
        return round(
            start + (end - start) * (value - min(values)) / (max(values) - min(values) or 1), 1
        )

    across, up = (LEFT, WIDTH - RIGHT), (HEIGHT - BOTTOM, TOP)
    return {
        "points": [
            p._replace(x=placed(p.x, xs, *across), y=placed(p.y, ys, *up)) for p in sorted(points)
        ],
        "across": list(zip(across, (f"{min(xs):.4g}", f"{max(xs):.4g}"), strict=True)),
        "up": list(zip(up, (f"{min(ys):.3g}", f"{max(ys):.3g}"), strict=True)),
        "titles": (x_title, y_title),
        "size": (WIDTH, HEIGHT),
    }


def _staircase(group: dict[str, Any], chosen: int | None) -> dict[str, Any] | None:
    points = [
        Point(width, ms, f"{width}: {ms:.3g} ms", "chosen" * (width == chosen))
        for width, ms in group["staircase"]
    ]
    return _chart(points, "width", "whole model, ms") if len(points) > 1 else None


def _frontier(results: Sequence[Result]) -> dict[str, Any] | None:
    """Under gates, every candidate; otherwise each result."""
    points, title = [], "divergence from the original"
    for result in results:
        for candidate in result.candidates:
            manifest, title = candidate.manifest, "points lost"
            if manifest.speedup and (drop := manifest.figures.get(DROP)):
                style = "chosen" if candidate is result.chosen else "failed" * bool(manifest.broken)
                points.append(
                    Point(
                        manifest.speedup,
                        drop.value,
                        f"{manifest.speedup:.2f}x, {drop.value:.2f} points",
                        style,
                    )
                )
        if (
            not result.candidates
            and (speedup := result.report.speedup)
            and (quality := result.report.quality)
        ):
            points.append(
                Point(
                    speedup,
                    quality.divergence,
                    f"{speedup:.2f}x, {quality.divergence:.3g}",
                    "chosen",
                )
            )
    return _chart([Point(1, 0, "the original"), *points], "speedup", title) if points else None


def _render(title: str, model: dict[str, Any], results: Sequence[Result] = ()) -> str:
    report = results[-1].report if results else None
    after = {width.group: width.after for width in report.widths} if report else {}
    groups = [
        group
        | {"after": after.get(group["name"]), "chart": _staircase(group, after.get(group["name"]))}
        for group in model["groups"]
    ]
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"count": count, "figure": figure_text, "shown": shown_figures}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    couplings = [[group["producers"], group["consumers"]] for group in groups]
    names = [layer["name"] for layer in model["layers"]]
    return template.render(
        title=title,
        model=model,
        groups=groups,
        report=report,
        frontier=_frontier(results),
        data={"groups": couplings, "layers": names},
    )


def inspect_page(title: str, model: dict[str, Any]) -> str:
    return _render(title, model)


def compile_page(title: str, results: Sequence[Result]) -> str:
    """Of the last result; the others add to its frontier."""
    last = results[-1]
    return _render(title, describe(last.analysis, last.lut, True, True), results)
