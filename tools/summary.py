"""A compile's report as text for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..compiler.report import (
    Acceptance,
    Change,
    Figure,
    Masks,
    Recovered,
    Report,
    Rewrite,
    Sparsity,
)
from .text import count, printable, table, timed_on

NEXT_BEST = 5
MOST_RECALLS = 10


def figure_text(figure: Figure | None) -> str:
    if figure is None:
        return ""
    interval = " ({:.3g} to {:.3g})".format(*figure.interval) if figure.interval else ""
    return f"{figure.value:.4g}{interval}"


def shown_figures(acceptance: Acceptance) -> list[str]:
    """Of many classes' recalls, only those that a gate names."""
    few = sum(name.startswith("recall[") for name in acceptance.selection) <= MOST_RECALLS
    return [
        n
        for n in acceptance.selection
        if few or not n.startswith("recall[") or n in acceptance.limits
    ]


def _gates(acceptance: Acceptance) -> str:
    splits = acceptance.selection, acceptance.test
    rows = [
        [name, *(figure_text(own.get(name)) for own in splits)]
        for name in shown_figures(acceptance)
    ]
    headers = [f"selection, {acceptance.selection_samples}", f"test, {acceptance.test_samples}"]
    return f"Passes {printable(acceptance.limits)}\n" + table(rows, ["(95% intervals)", *headers])


def _sparsity_lines(sparsity: Sparsity) -> list[str]:
    layers = sparsity.layers
    marked, already = sum(m.marked for m in layers), sum(m.was_sparse for m in layers)
    lines = [f"{sparsity.pattern}: {marked} of {len(layers)} layers are marked"]
    lines[0] += f"; compressed, they take {sparsity.stored_share:.0%} of their bytes" * bool(marked)
    lines += [f"  {already} had the pattern already"] * bool(already)
    reasons = Counter(mark.reason for mark in layers if mark.reason)
    first = {mark.reason: mark.layer for mark in layers[::-1]}
    return lines + [
        f"  not {first[reason]}{f' and {n - 1} more' * (n > 1)}: {reason}"
        for reason, n in reasons.items()
    ]


def _recovery_lines(recovery: Recovered) -> list[str]:
    if not recovery.best_step:
        return [
            f"Recovery: none of {recovery.steps} steps did better, so the weights are unchanged"
        ]
    before, after = recovery.divergence_before, recovery.divergence_after
    lines = [
        f"Recovery: divergence {before:.3g} -> {after:.3g}, "
        f"best at step {recovery.best_step} of {recovery.steps}"
    ]
    if errors := recovery.teacher_errors:
        lines.append(
            f"  where the teacher is wrong ({errors.samples}): right {errors.right_before} "
            f"-> {errors.right_after}, copies it {errors.copied}"
        )
    return lines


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
    lines = [timed_on(latency)] if (latency := reports[0].latency) else []
    lines += dict.fromkeys(note for report in reports for note in report.notes)
    headers = ["wrote", "speedup", "parameters", "divergence", "agrees", "cosine"]
    return table(rows, headers) + "\n\n" + printable("\n".join(lines))


def summary(report: Report) -> str:
    narrowed = sum(width.after != width.before for width in report.widths)
    pinned = sum(width.pinned_by is not None for width in report.widths)
    parity = report.parity
    lines = [
        "Inputs: " + ", ".join(f"{name}={shape}" for name, shape in report.input_shapes.items()),
        *([timed_on(report.latency)] if report.latency else []),
        f"Parity: error {parity.error:.1e} (allowed {parity.tolerance:g})",
    ]
    if quality := report.quality:
        top = "" if quality.agreement is None else f"top class {quality.agreement:.1%}, "
        lines.append(
            f"Agreement on {quality.samples} held-back samples: {top}cosine {quality.cosine:.4f}"
        )
    if report.masks:
        lines += _mask_lines(report.masks)
    if report.sparsity:
        lines += _sparsity_lines(report.sparsity)
    if report.recovery:
        lines += _recovery_lines(report.recovery)
    if report.dtype:
        lines.append(
            f"The ONNX model is in {report.dtype}; parity and agreement are from before that"
        )
    if report.levers:
        lines.append(
            "Levers: " + " times ".join(f"{x:.2f}x from {n}" for n, x in report.levers.items())
        )
    if report.unknown_ops:
        lines.append(f"Ops without a rule, whose channels stay: {', '.join(report.unknown_ops)}")
    groups = f"{narrowed} of {len(report.widths)} groups narrowed, {pinned} pinned"
    gates = [_gates(report.acceptance)] if report.acceptance else []
    notes = printable("\n".join(lines + report.notes))
    return "\n\n".join([*_changes(report), groups, _totals(report), *gates, notes])
