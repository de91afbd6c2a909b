"""A narrow convolution that normalises its input as it loads and takes its output's moments as it stores."""

from typing import Any

import torch
from torch import Tensor

from fastvp.interfaces.conv3x3 import ConvPath, Epilogue, Geometry, Operand, Sampling
from fastvp.ops.conv3x3 import backends, reference, torch_path
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op
from fastvp.ops.core.registration import operator

WIDEST = 64


NORM_CONV = Op("norm_conv", backends.CONV)


def fuses(x: Tensor, width: int, out_frames: int) -> bool:
    """Whether a predictor of this width, from images x to `out_frames`, should be a chain of `norm_conv`.

    Wide layers are bound by arithmetic, where cuDNN and oneDNN win, and keep those with a fused norm.
    """
    unsafe = any(
        torch_path.onednn_errs(x, frames, (x.shape[5] + 1) // 2) for frames in (x.shape[1], out_frames)
    )
    # The CPU kernel's vectors run along the images' width, and oneDNN's along the channels.
    narrow = 2 * width <= WIDEST and (x.device.type != "cpu" or width < 16 or x.shape[5] >= width)
    return (narrow or (unsafe and torch.is_grad_enabled())) and NORM_CONV.peek(
        x, x.numel(), 2 * width
    ) != "reference"


def norm_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    slope: float = 1.0,
    stride: int = 1,
    time_padding: int = 0,
    size: tuple[int, int] | None = None,
    moments: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`conv(upsample(leaky_relu((x - mean) * scale + shift, slope))) + residual`, and its batch moments.

    x is (B, T, R, C, H, W): B x R sequences of T images. `weight` is (C', C, 3, 3), or (C', C, 3, 3, 3) over
    time too. `norm` is (3, C): mean, scale and shift. `size` asks for nearest upsampling, to twice the size or
    one less. With `moments`, the second result is (2, C'): the output's mean and biased variance. Both results
    are differentiable, so a chain of these is exact batch normalisation that keeps one tensor a layer.
    """
    check_tensor("x", x, ("B", "T", "R", "C", "H", "W"))
    taps = (3, 3, 3) if isinstance(weight, Tensor) and weight.dim() == 5 else (3, 3)
    check_tensor("weight", weight, ("C'", x.shape[3], *taps), x)
    check_dtype("weight", weight, x)
    if weight.numel() == 0:
        raise ValueError(f"weight must have at least one channel each way; got {tuple(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], x)
        check_dtype("bias", bias, x)
    if norm is not None:
        check_tensor("norm", norm, (3, x.shape[3]), x)
        if norm.dtype != torch.float32:
            check_dtype("norm", norm, x)
        norm = norm.to(torch.promote_types(x.dtype, torch.float32))
    if stride not in (1, 2):
        raise ValueError(f"stride must be 1 or 2; got {stride}")
    if time_padding not in ((0, 1) if len(taps) == 3 else (0,)):
        raise ValueError(f"time_padding must be 0, or 1 for a 3x3x3 weight; got {time_padding}")
    if size is not None and ((size[0] + 1) // 2, (size[1] + 1) // 2) != (x.shape[4], x.shape[5]):
        raise ValueError(f"size must be twice {tuple(x.shape[4:])} or one less; got {size}")
    height, width = x.shape[4:] if size is None else size
    settings = (stride, time_padding, height, width, size is not None)
    shape = _output_shape(x, weight, *settings)
    if shape[1] < 1:
        raise ValueError(
            f"x has {x.shape[1]} frames, too few for this weight with time_padding={time_padding}"
        )
    if residual is not None:
        check_tensor("residual", residual, shape, x)
        check_dtype("residual", residual, x)
        residual = residual.to(compute_dtype(x))
    x = x.to(compute_dtype(x))

    pixels = x.shape[0] * x.shape[1] * x.shape[2] * height * width
    implementation = NORM_CONV.choose(x, pixels, max(weight.shape[0], weight.shape[1]))
    if implementation == "reference":
        return reference.norm_conv(
            x, weight, bias, norm, residual, slope, stride, time_padding, size, moments
        )
    y, sums = _forward(x, weight, bias, norm, residual, moments, slope, *settings, implementation)
    return y, sums if moments else None


def _output_shape(
    x: Tensor, weight: Tensor, stride: int, time_padding: int, height: int, width: int, upsample: bool
) -> tuple[int, ...]:
    frames = x.shape[1] + (2 * time_padding - 2 if weight.dim() == 5 else 0)
    size = (height + stride - 1) // stride, (width + stride - 1) // stride
    return x.shape[0], frames, x.shape[2], weight.shape[0], *size


def _geometry(
    x: Tensor, weight: Tensor, stride: int, time_padding: int, height: int, width: int, upsample: bool
) -> Geometry:
    source = Sampling.NEAREST if upsample else Sampling.FULL
    target = Sampling.STRIDED if stride == 2 else Sampling.FULL
    return Geometry(height, width, source, target, 3 if weight.dim() == 5 else 1, time_padding, *x.shape[1:3])


def _images(path: ConvPath, x: Tensor | None) -> Any:
    return None if x is None else path.conform(x.flatten(0, 2))


def _packed(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _filters(weight: Tensor) -> Tensor:
    return weight if weight.dim() == 5 else weight.unsqueeze(2)


def _forward_flops(x: Any, weight: Any, *rest: Any) -> int:
    stride, time_padding, height, width = rest[5:9]
    frames = x[1] + (2 * time_padding - 2 if len(weight) == 5 else 0)
    return 2 * weight.numel() * x[0] * frames * x[2] * -(-height // stride) * -(-width // stride)


def _backward_flops(grad: Any, correction: Any, y: Any, x: Any, weight: Any, *rest: Any) -> int:
    return 2 * weight.numel() * grad.numel() // grad[3] * sum(rest[1][:2])


@operator("norm_conv", backends.CONV, _forward_flops)
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Tensor | None,
    residual: Tensor | None,
    moments: bool,
    slope: float,
    stride: int,
    time_padding: int,
    height: int,
    width: int,
    upsample: bool,
    path: ConvPath,
) -> tuple[Tensor, Tensor]:
    settings = stride, time_padding, height, width, upsample
    y, sums = path.empty(_output_shape(x, weight, *settings), x), None
    if y.numel():
        source = Operand(_images(path, x), _packed(norm), slope)
        epilogue = Epilogue(_packed(bias), residual=_images(path, residual), moments=moments)
        sums = path.conv(
            source, _filters(weight), y.flatten(0, 2), _geometry(x, weight, *settings), False, epilogue
        )
    if sums is None:
        sums = x.new_full((2 * moments, len(weight)), torch.nan, dtype=torch.float32)
    return y, sums


@_forward.register_fake
def _(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    moments, _, *settings, implementation = rest[3:]
    y = backends.empty_traced(_output_shape(x, weight, *settings), x, implementation)
    return y, x.new_empty((2 * moments, weight.shape[0]), dtype=torch.float32)


def _gradient_shapes(x: Tensor, weight: Tensor, needed: list[bool]) -> list[tuple[int, ...]]:
    """Of x, the weight, the bias and the norm. Those that are not needed are empty."""
    shapes = [x.shape, weight.shape, weight.shape[:1], (3, x.shape[3])]
    return [tuple(shape) if need else (0,) * len(shape) for shape, need in zip(shapes, needed, strict=True)]


@operator("norm_conv_backward", backends.CONV, _backward_flops)
def _backward(
    grad: Tensor,
    correction: Tensor | None,
    y: Tensor | None,
    x: Tensor,
    weight: Tensor,
    norm: Tensor | None,
    needed: list[bool],
    slope: float,
    stride: int,
    time_padding: int,
    height: int,
    width: int,
    upsample: bool,
    path: ConvPath,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shapes = _gradient_shapes(x, weight, needed)
    grad_x = path.empty(shapes[0], x)
    grad_weight, grad_bias, grad_norm = (x.new_zeros(shape, dtype=torch.float32) for shape in shapes[1:])
    if grad.numel() == 0:
        return grad_x, grad_weight, grad_bias, grad_norm
    geometry = _geometry(x, weight, stride, time_padding, height, width, upsample)
    source = Operand(_images(path, x), _packed(norm), slope)
    total = Operand(_images(path, grad), _packed(correction), anchor=_images(path, y))
    if needed[0]:
        epilogue = Epilogue(gate=None if source.plain else source)
        sums = path.conv(total, _filters(weight), grad_x.flatten(0, 2), geometry.transposed(), True, epilogue)
        if norm is not None and needed[3]:
            grad_norm = torch.stack([-norm[1] * sums[0], sums[1], sums[0]])
    if needed[1]:
        filters, bias = path.weight_grad(source, total, geometry, needed[2])
        _filters(grad_weight).copy_(filters)
        if bias is not None:
            grad_bias.copy_(bias)
    return grad_x, grad_weight, grad_bias, grad_norm


@_backward.register_fake
def _(grad: Tensor, correction: Any, y: Any, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    needed, implementation = rest[1], rest[-1]
    first, *others = _gradient_shapes(x, weight, needed)
    grad_x = backends.empty_traced(first, x, implementation)
    return grad_x, *(x.new_empty(shape, dtype=torch.float32) for shape in others)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, norm, residual, moments, *ctx.settings = inputs
    ctx.wanted = [t is not None and t.requires_grad for t in (x, weight, bias, norm, residual)]
    ctx.save_for_backward(x, weight, norm, *(output if moments else (None, None)))


def _differentiate(ctx: Any, grad: Tensor, grad_moments: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, norm, y, moments = ctx.saved_tensors
    want_x, want_weight, want_bias, want_norm, want_residual = ctx.wanted
    correction = None
    if y is not None:
        shift, scale = grad_moments / (y.numel() // y.shape[3])
        correction = torch.stack([moments[0], 2 * scale, shift])
        if want_residual:
            grad, correction, y = torch_path.value(Operand(grad, correction, anchor=y)), None, None
    needed = [want_x or want_norm, want_weight or want_bias, want_bias, want_norm]
    grads = (*_backward(grad, correction, y, x, weight, norm, needed, *ctx.settings), grad)
    return *(g if want else None for g, want in zip(grads, ctx.wanted, strict=True)), *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_keep)
