"""Packs items into chunks that the executor runs at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..graph import Feeds, Graph

# What the activations of one chunk may take, were all kept for a backward pass.
CHUNK_BYTES = 2**30
TENSOR_BYTES = 3 * 2**23  # the allocator maps a much larger one afresh each time
MOST_ITEMS = 32
_VIEWS = {"reshape", "slice", "split", "transpose"}


def chunk_size(graph: Graph) -> int:
    made = (v for node in graph.nodes if node.op not in _VIEWS for v in node.outputs if v.varies)
    sizes = [1, *(4 * value.size for value in made)]
    return max(1, min(CHUNK_BYTES // sum(sizes), TENSOR_BYTES // max(sizes), MOST_ITEMS))


def chunked(graph: Graph, items: Sequence[Feeds]) -> list[list[Feeds]]:
    """Each chunk holds items of one shape. Chunks follow the order of their first items."""
    # Several chunks, where there are enough items, let some check a fit made on the others.
    size = max(1, min(chunk_size(graph), len(items) // 4))
    chunks: list[list[Feeds]] = []
    filling: dict[object, list[Feeds]] = defaultdict(list)
    for item in items:
        key = tuple(array.shape for array in item.values())
        if not filling[key]:
            chunks.append(filling[key])
        filling[key].append(item)
        if len(filling[key]) == size:
            del filling[key]
    return chunks
