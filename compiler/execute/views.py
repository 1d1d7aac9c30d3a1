"""Random batches for recovery. Teacher and student see the same view."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import Feeds, Graph
from ..recovery import Recovery
from ..samples import Samples, all_labels
from .batching import chunk_size
from .executor import to_tensor

LARGEST_SHIFT, SMALLEST_IMAGE = 0.08, 16


def _channel_axis(x: Tensor) -> int | None:
    if x.ndim == 4 and x.is_floating_point():
        for dim in (1, 3):
            if x.shape[dim] in (1, 3) and min(x.movedim(dim, 1).shape[2:]) >= SMALLEST_IMAGE:
                return dim
    return None


def augmented(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Shifts and flips a model's one image input, by whole pixels; other inputs stay as they are.

    A student that is too small to follow its teacher everywhere pays on real images for what it
    learns on blurred or blended ones.
    """
    (name, x), *others = inputs.items()
    if others or (dim := _channel_axis(x)) is None:
        return inputs
    images = x.movedim(dim, 1)
    height, width = images.shape[2:]
    margin = round(LARGEST_SHIFT * min(height, width))
    corners = torch.randint(2 * margin + 1, (len(x), 2), device="cpu").tolist()
    flips = torch.randint(2, (len(x),), device="cpu").tolist()
    padded = F.pad(images, [margin] * 4, "reflect")
    views = [
        image[:, top : top + height, left : left + width].flip([-1] * flip)
        for image, (top, left), flip in zip(padded, corners, flips, strict=True)
    ]
    return {name: torch.stack(views).movedim(1, dim)}


class Views:
    """One process's share of each batch."""

    def __init__(self, graph: Graph, samples: Samples, recovery: Recovery, processes: int) -> None:
        self._graph, self._augment = graph, recovery.augment
        self._count = max(recovery.batch_size // samples.batch_size // processes, 1)
        alike: dict[object, list[Feeds]] = defaultdict(list)
        for item in samples.fit:
            alike[tuple(array.shape for array in item.values())].append(item)
        self._pools = list(alike.values())
        self._odds = [len(pool) / len(samples.fit) for pool in self._pools]

    def draw(self, random: np.random.Generator) -> Iterator[tuple[list[Tensor], Tensor | None]]:
        """In pieces that fit in memory: the inputs, and the labels."""
        pool, count = self._pools[random.choice(len(self._pools), p=self._odds)], self._count
        items = [pool[i] for i in random.choice(len(pool), count, replace=count > len(pool))]
        names = (value.name for value in self._graph.inputs)
        views = self._viewed({n: to_tensor(np.stack([i[n] for i in items])) for n in names})
        classes = all_labels(items)
        labels = None if classes is None else to_tensor(classes).long().view(count, -1)
        for rows in torch.arange(count).tensor_split(-(-count // chunk_size(self._graph))):
            piece = [view[rows] for view in views]
            yield piece, None if labels is None else labels[rows].flatten()

    def _viewed(self, stacks: dict[str, Tensor]) -> list[Tensor]:
        batch = {name: t.flatten(0, 1) if t.ndim > 1 else t for name, t in stacks.items()}
        if self._augment:
            batch = self._augment(batch) if callable(self._augment) else augmented(batch)
        return [batch[name].reshape(t.shape) for name, t in stacks.items()]
