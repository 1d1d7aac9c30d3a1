"""Random views of images. Teacher and student see the same view, so any view is a fair one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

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
