"""Prints docs/ops.md from the front ends' tables: python -m secateur.tools.ops_table"""

from __future__ import annotations

from collections.abc import Iterable

from ..frontends.onnx import lower_fused, lower_layers, lower_movement, lower_quantized
from ..frontends.torch import lower_layers as torch_layers
from ..frontends.torch import lower_movement as torch_movement

INTRODUCTION = """# Supported ops

These ops have a rule. Any other pins the channels that it touches, unless you
[register a rule](extending.md#a-rule-for-your-own-op). In torch, every op that is tagged
pointwise has one too. `make docs` writes this page from the tables in `frontends/`.
"""


def ops_page() -> str:
    def listed(names: Iterable[str]) -> str:
        return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))

    families = {
        "Layers, norms and functions": (lower_layers.LAYERS, torch_layers.LAYERS),
        "Moving data": (lower_movement.MOVEMENT, torch_movement.MOVEMENT),
        "Quantised": (lower_quantized.QUANTIZED, {}),
        "Fused": (lower_fused.FUSED, {}),
    }
    rows = [f"| {name} | {listed(a)} | {listed(b)} |" for name, (a, b) in families.items()]
    return "\n".join([INTRODUCTION, "| Family | ONNX | torch (aten) |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(ops_page())
