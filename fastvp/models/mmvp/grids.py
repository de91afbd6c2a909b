"""Stacking sources of several resolutions on one grid of patches."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_grid(sources: Sequence[Tensor], grid: tuple[int, int]) -> Tensor:
    """Stack sources (B, T, C, s * h, s * w) on one grid, each patch's pixels becoming channels."""
    patches = []
    for source in sources:
        cells = source.unflatten(4, (grid[1], -1)).unflatten(3, (grid[0], -1))
        patches.append(cells.permute(0, 1, 3, 5, 4, 6, 2).flatten(4))
    return torch.cat(patches, -1).movedim(-1, 2)


def from_grid(stacked: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Undo `to_grid`, given each source's (C, H, W). The results are channels-last."""
    height, width = stacked.shape[3:]
    parts = stacked.movedim(2, -1).split([c * (h // height) * (w // width) for c, h, w in shapes], -1)
    sources = []
    for part, (c, h, w) in zip(parts, shapes, strict=True):
        cells = part.unflatten(-1, (h // height, w // width, c)).transpose(3, 4)
        sources.append(cells.reshape(*stacked.shape[:2], h, w, c).movedim(-1, 2))
    return sources
