"""Reports and groups as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from ..compiler.report import Change, Masks, Report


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


def _mask_lines(masks: Masks) -> list[str]:
    lines = [
        f"Zeros: {masks.zeros_before:.1%} of the weights; {masks.zeros_became_shape:.1%} of them became shape"
    ]
    if masks.zeros_after >= 0.01:
        time = "over 99%" if masks.time_break_even is None else f"{masks.time_break_even:.0%}"
        lines.append(
            f"The remaining weights are {masks.zeros_after:.1%} zeros, which a dense runtime still stores and multiplies.\n"
            f"To break even, compressed rows need {masks.bytes_break_even:.0%} zeros on bytes, and {time} on time."
        )
    return lines


def summary(report: Report) -> str:
    def counted(label: str, change: Change) -> list[str]:
        share = f"{change.after / change.before - 1:+.0%}" if change.before else ""
        return [label, count(change.before), count(change.after), share]

    changed = [[w.group, w.kind, w.before, w.after] for w in report.widths if w.after != w.before]
    pinned = sum(width.pinned_by is not None for width in report.widths)
    totals = [counted("parameters", report.parameters), counted("MACs", report.macs)]
    shapes = ", ".join(f"{name}={shape}" for name, shape in report.input_shapes.items())
    lines = [f"Inputs: {shapes}"]
    if latency := report.latency:
        before, after = latency.before, latency.after
        totals.append(
            [
                "median ms",
                f"{before.median_ms:.4g}",
                f"{after.median_ms:.4g}",
                f"{latency.speedup:.2f}x",
            ]
        )
        totals.append(["p99 ms", f"{before.p99_ms:.4g}", f"{after.p99_ms:.4g}", ""])
        lines.append(
            f"Measured on {latency.target}, {latency.threads} thread(s), {latency.runs} paired runs"
        )
    parity = report.parity
    lines.append(
        f"Parity: error {parity.error:.1e} (allowed {parity.tolerance:g}) over {parity.tensors} tensors"
    )
    if quality := report.quality:
        agreement = "" if quality.agreement is None else f"top class {quality.agreement:.1%}, "
        lines.append(
            f"Agreement on {quality.samples} held-back samples: {agreement}cosine {quality.cosine:.4f}"
        )
    if report.masks:
        lines += _mask_lines(report.masks)
    if report.unknown_ops:
        lines.append(f"Ops without a rule, whose channels stay: {', '.join(report.unknown_ops)}")
    return "\n\n".join(
        [
            *([table(changed, ["group", "kind", "before", "after"], left=2)] if changed else []),
            f"{len(changed)} of {len(report.widths)} groups narrowed, {pinned} pinned",
            table(totals, ["", "before", "after", ""]),
            printable("\n".join(lines + report.notes)),
        ]
    )
