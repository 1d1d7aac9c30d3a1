"""A model's groups, layers and barriers as plain data: the JSON of `secateur inspect`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from ..compiler.analysis import Analysis
from ..compiler.cost import CostModel
from ..compiler.counts import count_macs, count_parameters, prunable_share
from ..compiler.cut import Cut
from ..compiler.groups import Group
from ..compiler.kernels import find_regions
from ..compiler.lut import Lut
from ..compiler.progress import Progress
from ..compiler.tiles import aligned_steps
from ..latency import barrier_costs


def describe(analysis: Analysis, lut: Lut, timed: bool, with_staircases: bool) -> dict[str, Any]:
    """The table always gives the alignment, and times only if asked."""
    whole, aligned = Cut(analysis), aligned_steps(analysis, lut)
    cost = CostModel(analysis, lut, Progress(shown=True)) if with_staircases else None
    regions = (
        lut.region_times(analysis) if timed else dict.fromkeys(find_regions(analysis.graph), 0.0)
    )
    times = {region.nodes[0]: time for region, time in regions.items()}

    def staircase(group: Group) -> list[tuple[int, float]]:
        """The whole model's time at each legal width."""
        if cost is None or group not in aligned:
            return []
        steps = np.array(aligned[group])
        milliseconds = np.broadcast_to(cost.latency({group: steps / group.steps}), steps.shape)
        return list(
            zip((steps * group.width // group.steps).tolist(), milliseconds.tolist(), strict=True)
        )

    def entry(group: Group) -> dict[str, Any]:
        layers = list(dict.fromkeys(group.producers + group.consumers))
        weights = {value for node in layers for value in node.inputs if value.static}
        return {
            "name": group.name,
            "kind": group.kind,
            "width": group.width,
            "alignment": aligned[group][0] * group.width // group.steps
            if group in aligned
            else None,
            "producers": [node.name for node in group.producers],
            "consumers": [node.name for node in group.consumers],
            "pinned_by": group.pinned_by,
            "parameters": sum(value.size for value in weights),
            "macs": count_macs(whole, layers),
            "milliseconds": sum(times.get(node, 0) for node in layers) if timed else None,
            "staircase": staircase(group),
        }

    return {
        "version": 1,
        "input_shapes": {value.name: value.shape for value in analysis.graph.inputs},
        "parameters": count_parameters(whole),
        "macs": count_macs(whole),
        "prunable_share": prunable_share(analysis),
        "groups": list(map(entry, analysis.groups)),
        "layers": [
            {
                "name": region.nodes[0].name,
                "ops": list(dict.fromkeys(node.source_op for node in region.nodes)),
                "macs": count_macs(whole, region.nodes),
                "milliseconds": time if timed else None,
            }
            for region, time in regions.items()
        ],
        "barriers": list(map(asdict, barrier_costs(analysis, lut if timed else None))),
        "unknown_ops": analysis.unknown_ops,
    }
