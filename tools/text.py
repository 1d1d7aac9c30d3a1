"""Reports and groups as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from ..compiler.report import Change, Latency, Masks, Report, Rewrite

if TYPE_CHECKING:
    from ..latency import LayerTime

NEXT_BEST = 5


def printable(text: str) -> str:
    """Names come from the model, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def count(number: float) -> str:
    for limit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= limit:
            return f"{number / limit:.3g}{suffix}"
    return f"{number:.0f}"


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str], left: int = 1) -> str:
    """The first `left` columns hold text, the others numbers. Names stay whole, to be copied."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    align = ["left"] * left + ["right"] * (len(headers) - left)
    return tabulate(cells, headers, disable_numparse=True, colalign=align if cells else None)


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
                (x.name, "+".join(x.ops[:3]) + " (estimated)" * x.estimated, x.macs, x.milliseconds)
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
    return "\n".join([*lines, _timed_on(latency)])


def _timed_on(latency: Latency) -> str:
    where = f"{latency.target}, {latency.threads} thread(s)"
    if latency.predicted:
        return f"Predicted for {where}, from its table; not measured"
    return f"Measured on {where}, {latency.runs} paired runs"


def _mask_lines(masks: Masks) -> list[str]:
    zeros, shaped, size = masks.zeros_before, masks.zeros_became_shape, masks.bytes_break_even
    lines = [f"Zeros: {zeros:.1%} of the weights; {shaped:.1%} of them became shape"]
    if masks.zeros_after >= 0.01:
        time = "over 99%" if masks.time_break_even is None else f"{masks.time_break_even:.0%}"
        lines += [
            f"Still zero: {masks.zeros_after:.1%}, which a dense runtime stores and multiplies",
            f"Compressed rows break even at {size:.0%} zeros on bytes, and {time} on time",
        ]
    return lines


def _changes(report: Report) -> list[str]:
    """Under a speed goal the ranked rewrites, and otherwise the widths."""
    if not report.rewrites:
        rows = [[w.group, w.kind, w.before, w.after] for w in report.widths if w.after != w.before]
        return [table(rows, ["group", "kind", "before", "after"], left=2)] if rows else []

    def listed(title: str, rewrites: list[Rewrite]) -> str:
        rows = (
            [
                r.name,
                f"{r.before} -> {r.after}" if r.kind.startswith("narrow") else r.kind,
                f"{r.saved_ms:.3f}",
                f"{r.loss:.1e}",
            ]
            for r in rewrites
        )
        return table(rows, [title, "width", "saves ms", "loss"])

    taken, left = ([r for r in report.rewrites if r.taken == side] for side in (True, False))
    return [listed("taken", taken), listed("next best, not taken", left[:NEXT_BEST])]


def _totals(report: Report) -> str:
    def counted(label: str, change: Change) -> list[str]:
        share = f"{change.after / change.before - 1:+.0%}" if change.before else ""
        return [label, count(change.before), count(change.after), share]

    rows = [counted("parameters", report.parameters), counted("MACs", report.macs)]
    if latency := report.latency:
        sides = latency.before, latency.after
        rows.append(
            ["median ms", *(f"{t.median_ms:.4g}" for t in sides), f"{latency.speedup:.2f}x"]
        )
        if not latency.predicted:
            rows.append(["p99 ms", *(f"{t.p99_ms:.4g}" for t in sides), ""])
    return table(rows, ["", "before", "after", ""])


def frontier_text(reports: Sequence[Report], paths: Sequence[object]) -> str:
    rows = [
        [
            path,
            f"{report.speedup:.2f}x",
            count(report.parameters.after),
            f"{quality.divergence:.2g}",
            "" if quality.agreement is None else f"{quality.agreement:.1%}",
            f"{quality.cosine:.4f}",
        ]
        for report, path in zip(reports, paths, strict=True)
        if (quality := report.quality)
    ]
    lines = [_timed_on(latency)] if (latency := reports[0].latency) else []
    lines += dict.fromkeys(note for report in reports for note in report.notes)
    headers = ["wrote", "speedup", "parameters", "divergence", "agrees", "cosine"]
    return table(rows, headers) + "\n\n" + printable("\n".join(lines))


def summary(report: Report) -> str:
    narrowed = sum(width.after != width.before for width in report.widths)
    pinned = sum(width.pinned_by is not None for width in report.widths)
    parity = report.parity
    lines = [
        "Inputs: " + ", ".join(f"{name}={shape}" for name, shape in report.input_shapes.items()),
        *([_timed_on(report.latency)] if report.latency else []),
        f"Parity: error {parity.error:.1e} (allowed {parity.tolerance:g})",
    ]
    if quality := report.quality:
        top = "" if quality.agreement is None else f"top class {quality.agreement:.1%}, "
        lines.append(
            f"Agreement on {quality.samples} held-back samples: {top}cosine {quality.cosine:.4f}"
        )
    if report.masks:
        lines += _mask_lines(report.masks)
    if report.unknown_ops:
        lines.append(f"Ops without a rule, whose channels stay: {', '.join(report.unknown_ops)}")
    groups = f"{narrowed} of {len(report.widths)} groups narrowed, {pinned} pinned"
    notes = printable("\n".join(lines + report.notes))
    return "\n\n".join([*_changes(report), groups, _totals(report), notes])
