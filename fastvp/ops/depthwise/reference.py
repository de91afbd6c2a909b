"""Depthwise convolutions in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def _padding(weight: Tensor, dilation: int = 1) -> list[int]:
    return [dilation * (size // 2) for size in weight.shape[2:]]


def dwconv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dilation: int = 1, stride: Sequence[int] = (1, 1)
) -> Tensor:
    """(B, C, H, W), or each frame of (B, C, T, H, W), under one filter a channel."""
    if x.dim() == 5:
        frames = dwconv2d(x.transpose(1, 2).flatten(0, 1), weight, bias, dilation, stride)
        return frames.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)
    return F.conv2d(x, weight, bias, stride, _padding(weight, dilation), dilation, groups=weight.shape[0])


def dwconv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sequence[int] = (1, 1, 1)
) -> Tensor:
    """(B, C, T, H, W) under one filter a channel."""
    return F.conv3d(x, weight, bias, stride, _padding(weight), groups=weight.shape[0])


def dwconv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], output_padding: Sequence[int]
) -> Tensor:
    """The transpose of `dwconv2d` over images, or of `dwconv3d`."""
    convolve = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    return convolve(x, weight, bias, stride, _padding(weight), output_padding, groups=weight.shape[0])


def inception_dwconv3d(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> Tensor:
    """Split the channels of (B, C, T, H, W), filter all groups but the first, and concatenate."""
    sizes = [weight.shape[0] for weight in weights]
    kept, *groups = x.split([x.shape[1] - sum(sizes), *sizes], dim=1)
    parts = [kept]
    for group, weight, bias in zip(groups, weights, biases or [None] * len(weights), strict=True):
        if weight.shape[0]:
            parts.append(dwconv3d(group, weight, bias))
    return torch.cat([part.to(parts[-1].dtype) for part in parts], dim=1)  # autocast sets the branches' dtype
