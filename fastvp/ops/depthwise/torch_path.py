"""The stencil on PyTorch's convolutions. The CUDA kernels are checked against it, and fall back to it."""

import torch
from torch import Tensor

from fastvp.csrc.depthwise.groups import Group


def _channels(x: Tensor, group: Group) -> Tensor:
    """A group's channels as PyTorch's convolution takes them: (B, g, T, H, W) or (B, g, H, W)."""
    return x.narrow(1, group.first, group.channels)


def _filters(parameters: Tensor, group: Group, x: Tensor) -> Tensor:
    size = (group.frames, group.height, group.width)[5 - x.dim() :]
    return parameters.narrow(0, group.weight, group.channels * group.taps).view(-1, 1, *size)


def _settings(weight: Tensor, dilation: int) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    """What follows the tensors in ATen's `convolution` and `convolution_backward`."""
    dims = weight.dim() - 2
    padding = [dilation * (size // 2) for size in weight.shape[2:]]
    return [1] * dims, padding, [dilation] * dims, False, [0] * dims, len(weight)


def forward(x: Tensor, y: Tensor, parameters: Tensor, groups: tuple[Group, ...], dilation: int) -> None:
    parameters = parameters.to(x.dtype)
    for group in groups:
        part = _channels(x, group)
        if group.taps:
            weight = _filters(parameters, group, x)
            bias = parameters.narrow(0, group.bias, group.channels) if group.bias >= 0 else None
            part = torch.convolution(part, weight, bias, *_settings(weight, dilation))
        _channels(y, group).copy_(part)


def backward(
    grad: Tensor,
    x: Tensor,
    grad_x: Tensor | None,
    parameters: Tensor,
    grad_parameters: Tensor | None,
    groups: tuple[Group, ...],
    dilation: int,
) -> None:
    parameters = parameters.to(x.dtype)
    for group in groups:
        part = _channels(grad, group)
        if group.taps:
            weight, trains = _filters(parameters, group, x), grad_parameters is not None
            wanted = [grad_x is not None, trains, trains and group.bias >= 0]
            part, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
                part, _channels(x, group), weight, [group.channels], *_settings(weight, dilation), wanted
            )
            if grad_parameters is not None:
                _filters(grad_parameters, group, x).copy_(grad_weight)
                if group.bias >= 0:
                    grad_parameters.narrow(0, group.bias, group.channels).copy_(grad_bias)
        if grad_x is not None:
            _channels(grad_x, group).copy_(part)
