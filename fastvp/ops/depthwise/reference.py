"""Depthwise convolutions in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def dwconv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, dilation: int = 1) -> Tensor:
    """(B, C, H, W), or each frame of (B, C, T, H, W), under one filter a channel, with "same" padding."""
    if x.dim() == 5:
        frames = dwconv2d(x.transpose(1, 2).flatten(0, 1), weight, bias, dilation)
        return frames.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)
    padding = [dilation * (size // 2) for size in weight.shape[2:]]
    return F.conv2d(x, weight, bias, padding=padding, dilation=dilation, groups=weight.shape[0])


def inception_dwconv3d(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> Tensor:
    """Split the channels of (B, C, T, H, W), filter all groups but the first, and concatenate."""
    sizes = [weight.shape[0] for weight in weights]
    kept, *groups = x.split([x.shape[1] - sum(sizes), *sizes], dim=1)
    parts = [kept]
    for group, weight, bias in zip(groups, weights, biases or [None] * len(weights), strict=True):
        if weight.shape[0]:
            padding = [size // 2 for size in weight.shape[2:]]
            parts.append(F.conv3d(group, weight, bias, padding=padding, groups=weight.shape[0]))
    return torch.cat([part.to(parts[-1].dtype) for part in parts], dim=1)  # autocast sets the branches' dtype
