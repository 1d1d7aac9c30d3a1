"""The accuracy benchmark's results as tables and a plot."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from pathlib import Path

from tabulate import tabulate

COLUMNS = 4


@dataclass
class Row:
    model: str
    tool: str
    goal: float
    unit: str
    speedup: float = 0.0
    dense: float = 0.0
    lost: float = 0.0
    error: float = 0.0
    agrees: float | None = None
    failure: str | None = None
    seconds: float | None = None
    gigabytes: float | None = None
    forward_ms: float | None = None

    def __str__(self) -> str:
        return f"{self.model}, {self.tool}, {self.goal:g}x: {self.result}"

    @property
    def result(self) -> str:
        digits = 3 if self.unit == "nats" else 1
        loss = f"{self.lost:.{digits}f} ± {self.error:.{digits}f}"
        return self.failure or loss + f" at {self.speedup:.2f}x" * bool(self.speedup)


def accuracy_tables(rows: list[Row]) -> str:
    """Loss by tool, and what Secateur's compiles took."""
    tools = sorted({row.tool for row in rows}, key=lambda t: (not t.startswith("secateur"), t))
    cells = {(row.model, row.goal, row.tool): row for row in rows}
    dense = {row.model: abs(row.dense) for row in rows if not row.failure}
    losses = [
        [model, f"{goal:g}x", f"{dense.get(model, 0):.3g}"]
        + [cells[model, goal, t].result if (model, goal, t) in cells else "" for t in tools]
        for model, goal in dict.fromkeys((row.model, row.goal) for row in rows)
    ]
    costs = [
        [
            f"{row.model} {row.tool.removeprefix('secateur')}".strip(),
            f"{row.goal:g}x",
            "" if row.agrees is None else f"{row.agrees:.1%}",
            f"{row.seconds:.0f}",
            f"{row.seconds / row.forward_ms:.1f}",
            f"{row.gigabytes:.1f}",
        ]
        for row in rows
        if row.seconds and row.forward_ms
    ]
    tables = (
        (losses, ["Model", "Goal", "Dense", *tools]),
        (costs, ["Model", "Goal", "Agrees", "Seconds", "Over 1,000 forwards", "GB"]),
    )
    return "\n\n".join(tabulate(*table, "github", disable_numparse=True) for table in tables) + "\n"


def accuracy_plot(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    units = {row.model: row.unit for row in rows}
    tools = sorted({row.tool for row in rows if " " not in row.tool}, key="secateur".__ne__)
    lines = ceil(len(units) / COLUMNS)
    figure = Figure((3 * COLUMNS, 2.6 * lines), layout="constrained")
    for place, (model, unit) in enumerate(units.items(), start=1):
        axes = figure.add_subplot(lines, COLUMNS, place)
        for index, tool in enumerate(tools):
            own = (r for r in rows if (r.model, r.tool) == (model, tool) and not r.failure)
            points = sorted([(1.0, 0.0, 0.0), *((r.speedup, r.lost, r.error) for r in own)])
            speedups, lost, errors = zip(*points, strict=True)
            axes.errorbar(speedups, lost, errors, fmt=":" + "os^"[index], label=tool, markersize=4)
        axes.set(xlabel="measured speedup", ylabel=f"{unit} lost")
        axes.set_title(model[:28], fontsize=10)
    figure.axes[0].legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "secateur"}):
        figure.savefig(path, metadata={"Date": None})
