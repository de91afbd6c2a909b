"""The narrow convolution of `fastvp/interfaces/conv3x3.py` on PyTorch's own convolutions.

It makes the temporaries that the kernels avoid, but keeps as little for backward, on any device.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastvp.interfaces.conv3x3 import Epilogue, Geometry, Operand, Sampling, empty_channels_last
from fastvp.ops.conv3x3.reference import activate

empty = empty_channels_last


def conform(x: Tensor) -> Tensor:
    return x


def onednn_errs(x: Tensor, frames: int, width: int) -> bool:
    """Whether PyTorch's CPU weight gradient can't be trusted.

    In bfloat16 (torch 2.14) it is wrong for two frames under a padded 3x3x3 filter, and for a stride of 2 over
    images one pixel wide.
    """
    return x.device.type == "cpu" and x.dtype == torch.bfloat16 and (frames == 2 or width == 1)


def value(x: Operand) -> Tensor:
    if x.anchor is None:
        return activate(x.data, x.norm, x.slope)
    return activate(x.anchor.float(), x.norm, 1.0).add_(x.data).to(x.data.dtype)


def _as_clips(images: Tensor, frames: int, geometry: Geometry) -> Tensor:
    """Images as PyTorch's convolution takes them."""
    if geometry.taps == 1:
        return images.contiguous(memory_format=torch.channels_last)
    clips = images.unflatten(0, (-1, frames, geometry.rows)).permute(0, 2, 1, 4, 5, 3)
    return clips.flatten(0, 1).contiguous().movedim(-1, 1)


def _as_images(clips: Tensor, geometry: Geometry) -> Tensor:
    if geometry.taps == 1:
        return clips
    images = clips.unflatten(0, (-1, geometry.rows)).permute(0, 3, 1, 4, 5, 2)
    return images.flatten(0, 2).movedim(-1, 1)


def _source(x: Operand, geometry: Geometry) -> Tensor:
    images = value(x)
    if geometry.source == Sampling.NEAREST:
        images = F.interpolate(images, (geometry.height, geometry.width))
    return _as_clips(images, geometry.frames, geometry)


def _settings(geometry: Geometry) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    """What follows the tensors in ATen's `convolution` and `convolution_backward`."""
    step = 2 if geometry.target == Sampling.STRIDED else 1
    dims = 2 if geometry.taps == 1 else 3
    return [1, step, step][-dims:], [geometry.time_padding, 1, 1][-dims:], [1] * dims, False, [0] * dims, 1


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, mask: list[bool]) -> list[Tensor]:
    grad = _as_clips(grad, geometry.target_frames, geometry)
    return torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *_settings(geometry), mask)


def _input_grad(grad: Tensor, weight: Tensor, images: int, geometry: Geometry) -> Tensor:
    shape = [weight.shape[1], geometry.height, geometry.width]
    shape = (
        [images, *shape]
        if geometry.taps == 1
        else [images // geometry.frames, shape[0], geometry.frames, *shape[1:]]
    )
    x = grad.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)  # only its shape is read
    result = _as_images(_backward(grad, x, weight, geometry, [True, False, False])[0], geometry)
    if geometry.source == Sampling.NEAREST:
        result = F.avg_pool2d(result, 2, ceil_mode=True, divisor_override=1)
    return result


def conv(
    x: Operand, weight: Tensor, out: Tensor, geometry: Geometry, transposed: bool, epilogue: Epilogue
) -> Tensor | None:
    weight = weight.to(out.dtype)
    if geometry.taps == 1:
        weight = weight.squeeze(2)
    if transposed:
        y = _input_grad(value(x), weight, len(out), geometry.transposed())
    else:
        bias = None if epilogue.bias is None else epilogue.bias.to(out.dtype)
        y = _as_images(torch.convolution(_source(x, geometry), weight, bias, *_settings(geometry)), geometry)
    if epilogue.slope != 1:
        F.leaky_relu_(y, epilogue.slope)
    if epilogue.residual is not None:
        y = y.float().mul_(epilogue.alpha).add_(epilogue.residual, alpha=epilogue.beta)
    if epilogue.shortcut is not None:
        y += epilogue.shortcut
    sums = None
    if (gate := epilogue.gate) is not None:
        y = torch.ops.aten.leaky_relu_backward(y, activate(gate.data, gate.norm, 1.0), gate.slope, False)
        if gate.norm is not None:
            mean, scale, _ = gate.norm[..., None, None]
            y = y.float()
            sums = torch.stack([y.sum((0, 2, 3)), (gate.data - mean).mul_(y).sum((0, 2, 3))])
            y *= scale
    out.copy_(y)
    if epilogue.moments:
        mean = out.mean((0, 2, 3), dtype=torch.float32)
        sums = torch.stack([mean, (out - mean[:, None, None]).square_().mean((0, 2, 3))])
    return sums


def weight_grad(
    x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
) -> tuple[Tensor, Tensor | None]:
    shape = (grad.data.shape[1], x.data.shape[1], geometry.taps, 3, 3)
    source, total = _source(x, geometry), value(grad)
    if onednn_errs(source, geometry.frames, geometry.width):
        source, total = source.float(), total.float()
    weight = _backward(total, source, source.new_empty(shape).squeeze(2), geometry, [False, True, False])[1]
    return weight.float().reshape(shape), total.sum((0, 2, 3), dtype=torch.float32) if with_bias else None
