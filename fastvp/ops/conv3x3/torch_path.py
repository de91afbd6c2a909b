"""The narrow convolution on PyTorch's own kernels, for any device.

It makes the temporaries that our kernels avoid, but keeps as little for backward. Each step is one of PyTorch's
fused kernels, so that it passes over memory about as often as the reference does.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastvp.interfaces.conv3x3 import (
    Activation,
    BlockLayout,
    ConvPath,
    Epilogue,
    Gate,
    Geometry,
    Moments,
    Operand,
    Residual,
    Sampling,
)

aten = torch.ops.aten


def _joined(x: Tensor) -> Tensor:
    """Planes or images as channels-last images."""
    pixels = x.permute(0, 3, 4, 1, 2).flatten(3) if x.dim() == 5 else x.movedim(1, -1)
    return pixels.contiguous().movedim(-1, 1)


def _normalise(x: Tensor, norm: Tensor) -> Tensor:
    """`(x - mean) * scale + shift` in one pass: a BatchNorm in eval mode whose variance and eps add up to 1."""
    mean, scale, shift = norm
    return torch.native_batch_norm(_joined(x), scale, shift, mean, torch.zeros_like(mean), False, 0.0, 1.0)[0]


def value(x: Operand) -> Tensor:
    """An operand's value."""
    if x.norm is None:
        return x.data if x.slope == 1 else F.leaky_relu(x.data, x.slope)
    if x.layer_output is not None:
        return _normalise(x.layer_output, x.norm).add_(x.data)
    y = _normalise(x.data, x.norm)
    return y if x.slope == 1 else F.leaky_relu_(y, x.slope)


def _as_clips(images: Tensor, frames: int, geometry: Geometry) -> Tensor:
    """Images as PyTorch's convolution takes them."""
    if geometry.taps == 1:
        return _joined(images)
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
    return aten.convolution_backward(grad, x, weight, [len(weight)], *_settings(geometry), mask)


def _input_grad(grad: Tensor, weight: Tensor, images: int, geometry: Geometry) -> Tensor:
    batch = (images,) if geometry.taps == 1 else (images // geometry.frames, geometry.frames)
    x = grad.new_empty(*batch, geometry.height, geometry.width, weight.shape[1])  # only its shape is read
    result = _as_images(
        _backward(grad, x.movedim(-1, 1), weight, geometry, [True, False, False])[0], geometry
    )
    if geometry.source == Sampling.NEAREST:
        result = F.avg_pool2d(result, 2, ceil_mode=True, divisor_override=1)
    return result


def _gate(y: Tensor, out: Tensor, gate: Gate) -> Tensor | None:
    if gate.norm is None:
        aten.leaky_relu_backward.grad_input(y, gate.x, gate.slope, False, grad_input=out)
        return None
    y = _joined(aten.leaky_relu_backward(y, _normalise(gate.x, gate.norm), gate.slope, False))
    mean, scale, _ = gate.norm
    zeros = torch.zeros_like(mean)
    _, grad_scale, grad_shift = aten.native_batch_norm_backward(
        y, _joined(gate.x), scale, mean, zeros, mean, zeros + 1, True, 1.0, [False, True, True]
    )
    torch.mul(y, scale[:, None, None], out=out)
    return torch.stack([grad_shift, grad_scale]).double()[None]


def _sums(y: Tensor) -> Tensor:
    if y.is_cuda:
        running = y.new_zeros((2, y.shape[1]), dtype=torch.float32)
        mean, variance = torch.batch_norm_update_stats(y, running[0], running[1], 1.0)
    else:  # the CPU's BatchNorm adds up channels-last pixels one by one, and loses digits
        variance, mean = torch.var_mean(y.float(), (0, 2, 3), correction=0)
    mean = mean.double()
    return torch.stack([mean, mean * mean + variance]).mul_(y.numel() // y.shape[1])[None]


class TorchPath(ConvPath):
    """The family on PyTorch's convolutions."""

    def conv(
        self,
        x: Operand,
        weight: Tensor,
        out: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
        transposed: bool = False,
    ) -> Tensor | None:
        weight = weight.to(out.dtype).squeeze(2)
        if transposed:
            y = _input_grad(value(x), weight, len(out), geometry.transposed())
        else:
            bias = (
                None if isinstance(epilogue, Gate) or epilogue.bias is None else epilogue.bias.to(out.dtype)
            )
            y = _as_images(
                torch.convolution(_source(x, geometry), weight, bias, *_settings(geometry)), geometry
            )
        y = y.view(out.shape)
        match epilogue:
            case Activation(_, slope):
                aten.leaky_relu.out(y, slope, out=out)
            case Residual(_, residual, alpha, beta, shortcut):
                if beta != 1 or shortcut is not None:
                    residual = (
                        residual * beta if shortcut is None else torch.add(shortcut, residual, alpha=beta)
                    )
                torch.add(residual, y, alpha=alpha, out=out)
            case Moments(_, added):
                return _sums(out.copy_(y) if added is None else torch.add(y, added, out=out))
            case Gate():
                return _gate(y, out, epilogue)
        return None

    def weight_grad(
        self, x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        source, total = _source(x, geometry), _joined(value(grad))
        if source.is_cpu:  # oneDNN's 16-bit weight gradients are wrong on some small or odd shapes
            source, total = source.float(), total.float()
        shape = (total.shape[1], source.shape[1], geometry.taps, 3, 3)
        weight = _backward(total, source, source.new_empty(shape).squeeze(2), geometry, [False, True, False])[
            1
        ]
        return weight.float().reshape(shape), total.sum((0, 2, 3), dtype=torch.float32) if with_bias else None

    def dense_weight_grad(self, features: Tensor, grads: Tensor, layout: BlockLayout, parts: Tensor) -> None:
        # The whole square costs a third more multiplications than the triangle, and spares a copy for each layer.
        weight, bias = self.weight_grad(Operand(features), Operand(grads), Geometry(*grads.shape[3:]), True)
        layout.filters(parts[0]).add_(weight.squeeze(2))
        parts[0, :, 9 * layout.channels].add_(bias)  # type: ignore[arg-type]
