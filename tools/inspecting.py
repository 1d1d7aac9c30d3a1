"""What `secateur inspect` does, and how it reads in a terminal and in Graphviz."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..api import analyze
from ..compiler.analysis import Analysis
from ..compiler.errors import InputError
from ..latency import Lut
from .description import describe
from .models import load_named
from .saving import Answer, check_page, write_page
from .text import COLUMNS, count, printable, table


def run_inspect(
    model: str,
    input_shapes: dict[str, list[int]],
    filters: Sequence[str],
    why: Sequence[str],
    barriers: bool,
    timed: bool,
    lut: Path | None,
    dot: bool,
    html: Path | None,
    force: bool,
    **target: Any,
) -> Answer:
    if len(why) > 2:
        raise InputError("--why takes one name, or two to see what ties them")
    loaded, times = load_named(model), Lut.load(lut) if lut else Lut(**target)
    check_page(html, force, loaded.model, lut)
    analysis = analyze(
        loaded.model, loaded.example_for(None, input_shapes), input_shapes=input_shapes
    )
    shown = {group.name for pattern in filters for group in analysis.matching(pattern)}
    explained = _explain(analysis, why) if why else None
    described = describe(analysis, times, bool(timed or barriers or lut or html), bool(html))
    if html:
        from .page import inspect_page

        write_page(html, inspect_page(model, described), force)
    total = _total(described)
    described["groups"] = [g for g in described["groups"] if not filters or g["name"] in shown]
    if explained is not None:
        return described | {"why": explained}, _explanation_text(explained)
    if dot:
        return described, _dot(analysis, [group["name"] for group in described["groups"]])
    return described, _barriers_text(
        described
    ) if barriers else f"{_groups_text(described)}\n\n{total}"


def _wrapped(text: str, indent: str = "") -> str:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    line = printable(text).replace("\n", "\\n")
    return textwrap.fill(
        line, COLUMNS, initial_indent=indent, subsequent_indent=indent * 2, **options
    )


def _total(described: dict[str, Any]) -> str:
    groups = described["groups"]
    return _wrapped(
        f"{sum(not g['pinned_by'] for g in groups)} of {len(groups)} groups can be pruned; "
        f"they touch {described['prunable_share']:.0%} of {count(described['parameters'])} "
        f"parameters ({count(described['macs'])} MACs)."
    )


def _groups_text(described: dict[str, Any]) -> str:
    groups = described["groups"]
    is_timed = any(group["milliseconds"] is not None for group in groups)
    rows = [
        [
            g["name"],
            "pinned" if g["pinned_by"] else g["kind"],
            g["width"],
            g["alignment"] or "",
            f"{len(g['producers'])}>{len(g['consumers'])}",
            count(g["parameters"]),
            count(g["macs"]),
            *([f"{g['milliseconds']:.2f}"] if is_timed else []),
        ]
        for g in groups
    ]
    headers = ["group", "kind", "width", "align", "layers", "params", "MACs", *["ms"] * is_timed]
    causes = [_wrapped(f"{g['name']}: {g['pinned_by']}", "  ") for g in groups if g["pinned_by"]]
    parts = [table(rows, headers, left=2), "layers: how many produce the group > how many read it"]
    return "\n\n".join(parts + ["\n".join(["Pinned:", *causes])] * bool(causes))


def _barriers_text(described: dict[str, Any]) -> str:
    if not (barriers := described["barriers"]):
        return "The model has no fusion barriers."
    rows = [
        [
            b["name"],
            b["kind"] + (f" ({b['variant']})" if b["variant"] not in (None, "se") else ""),
            b["passes"],
            count(b["bytes"]),
            f"{b['macs_share']:.2%}",
            f"{b['time_share']:.1%}",
        ]
        for b in barriers
    ]
    splits = [_wrapped(f"{b['name']}: {' | '.join(b['splits'])}", "  ") for b in barriers]
    macs, time = (sum(b[share] for b in barriers) for share in ("macs_share", "time_share"))
    parts = [table(rows, ["barrier", "kind", "passes", "bytes", "MACs", "time"], left=2)]
    parts += ["\n".join(["Each splits these layers:", *splits])]
    return "\n\n".join([*parts, f"Together: {macs:.1%} of the MACs, {time:.1%} of the time."])


def _explain(analysis: Analysis, names: Sequence[str]) -> list[dict[str, Any]]:
    if len(names) == 2:
        chain = list(map(repr, analysis.between(*names)))
        return [{"name": names[0], "tied_to": names[1], "pinned_by": None, "chain": chain}]
    return [
        {"name": g.name, "pinned_by": g.pinned_by, "chain": list(map(repr, analysis.why(g)))}
        for g in analysis.matching(names[0])
    ]


def _explanation_text(explained: list[dict[str, Any]]) -> str:
    lines = []
    for entry in explained:
        if other := entry.get("tied_to"):
            verdict = (
                f"is tied to {other} by" if entry["chain"] else f"shares no channels with {other}"
            )
        else:
            verdict = (
                f"is pinned: {entry['pinned_by']}"
                if entry["pinned_by"]
                else "reaches its last reader by"
            )
        lines += [
            _wrapped(f"{entry['name']} {verdict}"),
            *(_wrapped(op, "  ") for op in entry["chain"]),
        ]
    return "\n".join(lines)


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and entities in a label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " "})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


def _dot(analysis: Analysis, names: list[str]) -> str:
    graph, numbers = analysis.group_graph(), {name: index for index, name in enumerate(names)}
    lines = ["digraph groups {", "  node [shape=box];"]
    for name, index in numbers.items():
        group = graph.nodes[name]
        style = ", style=dashed" if group["pinned_by"] else ""
        label = _quoted(name, f"{group['width']} {group['kind']}")
        lines.append(f"  g{index} [label={label}{style}];")
    for source, sink, layers in graph.subgraph(names).edges(data="layers"):
        lines.append(f"  g{numbers[source]} -> g{numbers[sink]} [label={_quoted(*layers)}];")
    return "\n".join([*lines, "}"])
