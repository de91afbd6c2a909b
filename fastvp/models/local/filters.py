"""Fixed filters on images (B, C, H, W)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.runtime.constants import constant


class Blur(nn.Module):
    """A weighted mean over each pixel's neighbours, with zeros past the edges.

    Args:
        taps: The relative weights along each axis, an odd number of them.
    """

    def __init__(self, *taps: int) -> None:
        super().__init__()
        self.taps = taps

    def forward(self, x: Tensor) -> Tensor:
        return dwconv2d(x, constant(_filters, self.taps, x.shape[1], like=x))

    def inside(self, x: Tensor) -> Tensor:
        """The mean over the neighbours that are inside the image."""
        rows, columns = (constant(_share_inside, self.taps, size, like=x) for size in x.shape[2:])
        return self(x) / (rows[:, None] * columns)


def _filters(taps: tuple[int, ...], channels: int, like: Tensor) -> Tensor:
    line = torch.cat([like.new_full((1,), tap / sum(taps)) for tap in taps])  # no copy from the host
    return (line[:, None] * line).repeat(channels, 1, 1, 1)


def _share_inside(taps: tuple[int, ...], size: int, like: Tensor) -> Tensor:
    """For each pixel along an axis, the share of the taps' weight that falls inside the image."""
    inside = F.pad(like.new_ones(size), (len(taps) // 2,) * 2)
    return torch.stack([tap * inside.narrow(0, k, size) for k, tap in enumerate(taps)]).sum(0) / sum(taps)


def pad_edges(x: Tensor, by: int) -> Tensor:
    """Repeat the edge pixels `by` times on every side."""
    return F.pad(x, (by,) * 4, mode="replicate")


def halve(x: Tensor) -> Tensor:
    """The mean of each 2x2 block."""
    return F.avg_pool2d(x, 2)


def double(x: Tensor) -> Tensor:
    """Bilinear interpolation to twice the height and width."""
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


def gradients(x: Tensor) -> Tensor:
    """The central differences (B, 2, H, W) of a grey image, along x and y."""
    (height, width), x = x.shape[2:], pad_edges(x, 1)
    rows, columns = x.narrow(2, 1, height), x.narrow(3, 1, width)
    across = rows.narrow(3, 2, width) - rows.narrow(3, 0, width)
    return 0.5 * torch.cat([across, columns.narrow(2, 2, height) - columns.narrow(2, 0, height)], 1)


def squared_length(vectors: Tensor) -> Tensor:
    """(..., 2, H, W) -> (..., 1, H, W)."""
    return (vectors * vectors).sum(-3, keepdim=True)
