"""The family in plain PyTorch: dense blocks with their concatenations, and the predictor's layer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

Convolution = Callable[[Tensor], Tensor]


def dense_block(x: Tensor, convolutions: Sequence[Convolution], slope: float, scale: float) -> Tensor:
    """`fastvp.ops.dense_block`, over functions such as `nn.Conv2d` modules."""
    features, stacked = [x], x
    for convolution in convolutions[:-1]:
        features.append(F.leaky_relu(convolution(stacked), slope, inplace=True))
        stacked = torch.cat(features, 1)
    return x + scale * convolutions[-1](stacked)


def rrdb(x: Tensor, blocks: Sequence[Sequence[Convolution]], slope: float, scale: float) -> Tensor:
    """`fastvp.ops.rrdb`, over the convolutions of each block."""
    y = x
    for convolutions in blocks:
        y = dense_block(y, convolutions, slope, scale)
    return x + scale * y


def batch_norm(moments: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float) -> Tensor:
    """A BatchNorm as a norm (3, C) of mean, scale and shift, from the batch's mean and biased variance (2, C)."""
    mean, variance = moments.unbind()
    scale = torch.rsqrt(variance + eps)
    shift = torch.zeros_like(mean) if beta is None else beta.to(mean.dtype)
    return torch.stack([mean, scale if gamma is None else scale * gamma, shift])


def activate(x: Tensor, norm: Tensor | None, slope: float) -> Tensor:
    """`leaky_relu((x - mean) * scale + shift)` for x of shape (..., C, H, W)."""
    if norm is not None:
        mean, scale, shift = norm[..., None, None].unbind()
        x = torch.addcmul(shift, x - mean, scale).to(x.dtype)
    return x if slope == 1 else F.leaky_relu(x, slope)


def norm_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Tensor | None,
    residual: Tensor | None,
    slope: float,
    stride: int,
    time_padding: int,
    size: tuple[int, int] | None,
    moments: bool,
) -> tuple[Tensor, Tensor | None]:
    """`fastvp.ops.norm_conv`."""
    clips, frames, rows = x.shape[:3]
    images = activate(x, norm, slope).flatten(0, 2)
    if size is not None:
        images = F.interpolate(images, size)
    if weight.dim() == 4:
        y = F.conv2d(images, weight, bias, stride, 1).unflatten(0, (clips, frames, rows))
    else:
        volumes = images.unflatten(0, (clips, frames, rows)).permute(0, 2, 3, 1, 4, 5).flatten(0, 1)
        y = F.conv3d(volumes, weight, bias, (1, stride, stride), (time_padding, 1, 1))
        y = y.unflatten(0, (clips, rows)).permute(0, 3, 1, 2, 4, 5)
    if residual is not None:
        y = y + residual
    if not moments:
        return y, None
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, (0, 1, 2, 4, 5), correction=0)
    return y, torch.stack([mean, variance])
