"""Motion matrices in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvp.runtime.torch_private import is_exporting

EPS = 1e-6


def unit_vectors(features: Tensor) -> Tensor:
    """(B, T, C, h, w) -> (B, T, C, N), with every patch divided by its length."""
    patches = features.flatten(3)
    wide = (
        patches.float() if patches.dtype == torch.float16 else patches
    )  # which holds no long patch's length
    return (wide / (torch.linalg.vector_norm(wide, dim=2, keepdim=True) + EPS)).to(patches.dtype)


def motion_matrices(features: Tensor) -> Tensor:
    """Cosine similarity of every patch with every patch of the next frame."""
    unit = unit_vectors(features)
    return unit[:, :-1].mT @ unit[:, 1:]


def shifts(padded: Tensor, radius: int) -> list[Tensor]:
    """Views of a grid that was padded by `radius`, one for each offset of a window, row by row."""
    height, width, side = padded.shape[-2] - 2 * radius, padded.shape[-1] - 2 * radius, 2 * radius + 1
    rows = [padded.narrow(-2, y, height) for y in range(side)]
    return [row.narrow(-1, x, width) for row in rows for x in range(side)]


def window_matrices(features: Tensor, radius: int) -> Tensor:
    """Cosine similarity of every patch with those within `radius` in the next frame, and 0 outside the grid."""
    unit = unit_vectors(features).unflatten(3, features.shape[3:])
    earlier, later = unit[:, :-1], F.pad(unit[:, 1:], (radius,) * 4)
    if is_exporting():  # a row of the window at a time, since an exporter's time goes by the operators
        height, width, side = *features.shape[3:], 2 * radius + 1
        columns = torch.stack([later.narrow(4, x, width) for x in range(side)], 5)
        rows = [(earlier[..., None] * columns.narrow(3, y, height)).sum(2) for y in range(side)]
        cosines = torch.cat(rows, 4)
    else:
        cosines = torch.stack([(earlier * each).sum(2) for each in shifts(later, radius)], 4)
    return cosines.flatten(2, 3).to(features.dtype)


def resize_matrices(logits: Tensor, grid: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """Bilinear over each matrix's columns, then bicubic over its rows."""
    batch, frames, patches, _ = logits.shape
    count, resized = batch * frames, size[0] * size[1]
    rows = F.interpolate(logits.reshape(count, patches, *grid), size, mode="bilinear")
    columns = rows.flatten(2).mT.reshape(count, resized, *grid)
    out = F.interpolate(columns, size, mode="bicubic").flatten(2).mT
    return out.reshape(batch, frames, resized, resized).to(logits.dtype)
