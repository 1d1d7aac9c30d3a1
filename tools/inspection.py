"""What `secateur inspect` shows."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..compiler.analysis import Analysis
from ..compiler.counts import count_macs, count_parameters, prunable_share
from ..compiler.cut import Cut
from ..latency import Lut, barrier_costs
from .text import count, printable, table


def describe(analysis: Analysis, lut: Lut | None) -> dict[str, Any]:
    whole = Cut(analysis)
    groups = [
        {
            "name": group.name,
            "kind": group.kind,
            "width": group.width,
            "producers": [node.name for node in group.producers],
            "consumers": [node.name for node in group.consumers],
            "pinned_by": group.pinned_by,
        }
        for group in analysis.groups
    ]
    return {
        "version": 1,
        "input_shapes": {value.name: value.shape for value in analysis.graph.inputs},
        "parameters": count_parameters(whole),
        "macs": count_macs(whole),
        "prunable_share": prunable_share(analysis),
        "groups": groups,
        "barriers": list(map(asdict, barrier_costs(analysis, lut))),
        "unknown_ops": analysis.unknown_ops,
    }


def groups_text(described: dict[str, Any]) -> str:
    groups = described["groups"]
    rows = [
        [
            g["name"],
            "pinned" if g["pinned_by"] else g["kind"],
            g["width"],
            len(g["producers"]),
            len(g["consumers"]),
        ]
        for g in groups
    ]
    causes = [f"  {g['name']}: {g['pinned_by']}" for g in groups if g["pinned_by"]]
    total = (
        f"{len(groups) - len(causes)} of {len(groups)} groups can be pruned; they touch "
        f"{described['prunable_share']:.0%} of {count(described['parameters'])} parameters "
        f"({count(described['macs'])} MACs)."
    )
    parts = [table(rows, ["group", "kind", "width", "producers", "consumers"], left=2)]
    parts += [printable("\n".join(["Pinned:", *causes]))] if causes else []
    return "\n\n".join([*parts, total])


def barriers_text(described: dict[str, Any]) -> str:
    if not (barriers := described["barriers"]):
        return "The model has no fusion barriers."
    rows = [
        [
            b["name"],
            b["kind"] + (f" ({b['variant']})" if b["variant"] not in (None, "se") else ""),
            " | ".join(b["splits"]),
            b["passes"],
            count(b["bytes"]),
            f"{b['macs_share']:.2%}",
            f"{b['time_share']:.1%}",
        ]
        for b in barriers
    ]
    macs, time = (sum(b[share] for b in barriers) for share in ("macs_share", "time_share"))
    headers = ["barrier", "kind", "splits", "passes", "bytes", "MACs", "time"]
    total = f"Together: {macs:.1%} of the MACs, {time:.1%} of the time."
    return f"{table(rows, headers, left=3)}\n\n{total}"


def explain(analysis: Analysis, pattern: str) -> list[dict[str, Any]]:
    return [
        {
            "name": g.name,
            "pinned_by": g.pinned_by,
            "chain": [repr(node) for node in analysis.why(g)],
        }
        for g in analysis.matching(pattern)
    ]


def explanation_text(explained: list[dict[str, Any]]) -> str:
    lines = []
    for group in explained:
        verdict = (
            f"is pinned: {group['pinned_by']}"
            if group["pinned_by"]
            else "reaches its last reader by"
        )
        lines += [f"{group['name']} {verdict}", *(f"  {step}" for step in group["chain"])]
    return printable("\n".join(lines))
