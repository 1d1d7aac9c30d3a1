"""Random batches for recovery. Teacher and student see the same view, so any is a fair one."""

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

SMALLEST_SIDE, MIXED_SHARE, SMALLEST_IMAGE = 0.5, 0.5, 16


def _channel_axis(x: Tensor) -> int | None:
    if x.ndim == 4 and x.is_floating_point():
        for dim in (1, 3):
            if x.shape[dim] in (1, 3) and min(x.movedim(dim, 1).shape[2:]) >= SMALLEST_IMAGE:
                return dim
    return None


def augmented(inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor | None]:
    """Crops, flips and blends a model's one image input; other inputs stay as they are.

    Also returns each sample's share in its blend with the sample before it.
    """
    (name, x), *others = inputs.items()
    if others or (dim := _channel_axis(x)) is None:
        return inputs, None
    images, count = x.movedim(dim, 1), len(x)
    sides = torch.empty(count, 1).uniform_(SMALLEST_SIDE, 1) * torch.empty(count, 2).uniform_(
        0.85, 1
    )
    shifts = (2 * torch.rand(count, 2) - 1) * (1 - sides)
    sides[:, 0] *= torch.randint(2, (count,)) * 2 - 1
    affine = torch.cat([sides.diag_embed(), shifts[..., None]], 2).to(images)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    shares = 1 - torch.rand(count) / 2 * (torch.rand(count) < MIXED_SHARE)
    images = images.roll(1, 0).lerp(images, shares.to(images).view(-1, 1, 1, 1))
    return {name: images.movedim(1, dim)}, shares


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
        """In pieces that fit in memory: the inputs, and labels as `Distillation` takes them."""
        pool, count = self._pools[random.choice(len(self._pools), p=self._odds)], self._count
        items = [pool[i] for i in random.choice(len(pool), count, replace=count > len(pool))]
        names = (value.name for value in self._graph.inputs)
        views, shares = self._viewed({n: to_tensor(np.stack([i[n] for i in items])) for n in names})
        labels = None
        if (classes := all_labels(items)) is not None:
            own = to_tensor(classes).float()
            shares = torch.ones_like(own) if shares is None else shares.to(own)
            labels = torch.stack([own, own.roll(1), shares]).view(3, count, -1)
        for rows in torch.arange(count).tensor_split(-(-count // chunk_size(self._graph))):
            piece = [view[rows] for view in views]
            yield piece, None if labels is None else labels[:, rows].flatten(1)

    def _viewed(self, stacks: dict[str, Tensor]) -> tuple[list[Tensor], Tensor | None]:
        batch, shares = (
            {name: t.flatten(0, 1) if t.ndim > 1 else t for name, t in stacks.items()},
            None,
        )
        if callable(self._augment):
            batch = self._augment(batch)
        elif self._augment:
            with torch.device("cpu"):  # where the seeded generator is
                batch, shares = augmented(batch)
        return [batch[name].reshape(t.shape) for name, t in stacks.items()], shares
