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
    # PyTorch wants the parameters and the statistics in one dtype, and its CPU kernels ignore their strides.
    dtype = None if running_mean is None else running_mean.dtype
    weight, bias = (None if p is None else p.to(dtype).contiguous() for p in (weight, bias))
    statistics = [None if s is None else s.contiguous() for s in (running_mean, running_var)]
    normalised = F.batch_norm(x, statistics[0], statistics[1], weight, bias, training, momentum, eps)
    for given, updated in zip((running_mean, running_var), statistics, strict=True):
        if training and given is not None and updated is not None and not given.is_contiguous():
            given.copy_(updated)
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
    y = F.silu(F.group_norm(y, groups, weight.contiguous(), bias.contiguous(), eps)).to(x.dtype)
    return y if residual is None else residual + y
