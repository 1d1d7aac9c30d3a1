"""Tables, counts and timings as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from ..compiler.report import Latency

if TYPE_CHECKING:
    from ..latency import LayerTime

COLUMNS = 80


def printable(text: str) -> str:
    """Names come from the model, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def count(number: float) -> str:
    for limit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= limit:
            return f"{number / limit:.3g}{suffix}"
    return f"{number:.0f}"


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str], left: int = 1) -> str:
    """The first `left` columns hold text, the others numbers.

    Names stay whole, to be copied. One that does not fit has a line of its own, above its row.
    """
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    align = ["left"] * left + ["right"] * (len(headers) - left)

    def laid_out(names: list[str]) -> list[str]:
        body = [[name, *row[1:]] for name, row in zip(names, cells, strict=True)]
        text = tabulate([headers, *body], tablefmt="plain", disable_numparse=True, colalign=align)
        return text.split("\n")

    room = COLUMNS - max(map(len, laid_out([""] * len(cells)))) + len(headers[0])
    header, *lines = laid_out([row[0] if len(row[0]) <= room else "" for row in cells])
    pairs = zip(cells, lines, strict=True)
    body = [line if len(row[0]) <= room else f"{row[0]}\n{line}" for row, line in pairs]
    return "\n".join([header, "-" * max(map(len, [header, *lines])), *body])


def profile_text(layers: Sequence[LayerTime]) -> str:
    macs, time = sum(layer.macs for layer in layers), sum(layer.milliseconds for layer in layers)
    rows = [
        [
            name,
            ops,
            count(own_macs),
            f"{own_macs / (macs or 1):.1%}",
            f"{ms:.3f}",
            f"{ms / (time or 1):.1%}",
        ]
        for name, ops, own_macs, ms in [
            *(
                (
                    x.name,
                    "+".join(x.ops)[:22] + " (estimated)" * x.estimated,
                    x.macs,
                    x.milliseconds,
                )
                for x in layers
            ),
            ("total", "", macs, time),
        ]
    ]
    return table(rows, ["layer", "ops", "MACs", "", "ms", ""], left=2)


def _interval(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else ""


def bench_text(latency: Latency, model: str, other: str | None) -> str:
    rows = [
        [
            name,
            *(f"{ms:.4g}" for ms in (t.median_ms, t.p90_ms, t.p99_ms)),
            _interval(t.median_interval),
        ]
        for name, t in ((model, latency.before), (other, latency.after))
        if name
    ]
    lines = [table(rows, ["", "median ms", "p90", "p99", "median, 95% interval"]), ""]
    if other:
        lines.append(
            f"Speedup: {latency.speedup:.3f}x (95% interval {_interval(latency.speedup_interval)})"
        )
    return "\n".join([*lines, timed_on(latency)])


def timed_on(latency: Latency) -> str:
    where = f"{latency.target}, {latency.threads} thread(s)"
    if latency.predicted:
        return f"Predicted for {where}, from its table; not measured"
    return f"Measured on {where}, {latency.runs} paired runs"
