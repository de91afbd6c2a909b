"""Normalisation, activation and residual, one after another."""

import torch.nn.functional as F
from torch import Tensor


def activate(x: Tensor, slope: float, residual: Tensor | None) -> Tensor:
    if slope != 1:
        x = F.leaky_relu(x, slope) if slope else F.relu(x)
    return x if residual is None else residual + x


def batch_norm_act(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    slope: float,
    residual: Tensor | None,
) -> Tensor:
    if running_mean is not None:  # PyTorch wants the parameters and the statistics in one dtype
        weight, bias = (None if p is None else p.to(running_mean.dtype) for p in (weight, bias))
    normalised = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    return activate(normalised, slope, residual)


def group_norm_silu(
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    shift: Tensor | None,
    upscale: int,
    residual: Tensor | None,
) -> Tensor:
    y = x if shift is None else x + shift.to(x.dtype)[:, None, None]
    if upscale > 1:
        y = y.unflatten(1, (upscale, upscale, -1)).permute(0, 3, 4, 1, 5, 2).flatten(4).flatten(2, 3)
    y = F.silu(F.group_norm(y, groups, weight, bias, eps)).to(x.dtype)
    return y if residual is None else residual + y
