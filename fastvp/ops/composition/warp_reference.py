"""Warping in plain PyTorch. A pixel is interpolated from `taps` by `taps` others: 2 if bilinear, 4 if bicubic."""

import torch
import torch.nn.functional as F
from torch import Tensor


def locate(flow: Tensor, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """The taps' flat indices in the image, (B, 1, taps^2, H, W), and the flow's fractions along x and y.

    The fractions come from the flow alone, so they are as exact at the end of a 4K row as at its start.
    """
    height, width = flow.shape[2:]
    flow = flow.to(torch.promote_types(flow.dtype, torch.float32)).clamp(-(2.0**30), 2.0**30)
    whole = flow.detach().floor()
    fraction, shift = flow - whole, torch.where(whole.isnan(), 0.0, whole).long()
    steps = torch.arange(1 - taps // 2, 1 + taps // 2, device=flow.device).view(-1, 1, 1)
    columns = (shift[:, :1] + (torch.arange(width, device=flow.device) + steps)).clamp(0, width - 1)
    rows = (shift[:, 1:] + (torch.arange(height, device=flow.device)[:, None] + steps)).clamp(0, height - 1)
    indices = (width * rows)[:, :, None] + columns[:, None]
    return indices.flatten(1, 2)[:, None], fraction[:, :1], fraction[:, 1:]


def weights(t: Tensor, taps: int) -> Tensor:
    """The linear or Catmull-Rom weights (B, taps, H, W) along one axis, at the fraction `t`."""
    s = 1 - t
    if taps == 2:
        return torch.cat([s, t], 1)
    near = [1 + u * u * (1.5 * u - 2.5) for u in (t, s)]
    return torch.cat([-0.5 * t * s * s, *near, -0.5 * s * t * t], 1)


def outer(down: Tensor, across: Tensor) -> Tensor:
    """The weights (B, 1, taps^2, H, W) of all taps, from those along each axis."""
    return (down[:, :, None] * across[:, None]).flatten(1, 2)[:, None]


def read(images: Tensor, indices: Tensor) -> Tensor:
    """The taps' values, (B, C, taps^2, H, W)."""
    indices = indices.expand(-1, images.shape[1], -1, -1, -1)
    return images.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)


def grid_sampled(images: Tensor, flow: Tensor) -> Tensor:
    """Bilinear `warp` up to the rounding of positions, as one operator that runtimes such as ONNX's have."""
    height, width = flow.shape[2:]
    x, y = flow.unbind(1)
    x = (x + torch.arange(width, device=flow.device) + 0.5) / width
    y = (y + torch.arange(height, device=flow.device)[:, None] + 0.5) / height
    return F.grid_sample(images, 2 * torch.stack([x, y], 3) - 1, padding_mode="border", align_corners=False)


def warp(images: Tensor, flow: Tensor, taps: int) -> Tensor:
    """Each pixel read at its own position plus its flow."""
    indices, x, y = locate(flow, taps)
    values = read(images.to(x.dtype), indices)
    return (values * outer(weights(y, taps), weights(x, taps))).sum(2).to(images.dtype)
