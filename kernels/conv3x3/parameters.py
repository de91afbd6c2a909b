# mypy: allow-untyped-defs
"""Small kernels over parameters and statistics. Each stands for a dozen of PyTorch's launches.

They work out the methods of `ConvPath` with the same names. A program takes a block of parameters, or one channel's
statistics, and loops over the parts that other kernels left, in a fixed order. Sizes are read at run time, so
each compiles once.
"""

import triton
import triton.language as tl

LAYOUT = ["width", "growth", "channels", "weights", "channels_last"]


@triton.jit
def _parameter(row, index, width, growth, channels, weights, channels_last):
    """Where entry (tap, input) of a matrix's row is in `BlockLayout`'s order, and whether it is in the triangle.

    The row's bias follows its 9 * channels entries.
    """
    layer = tl.minimum(row, channels - width) // growth
    inputs, tap, column = width + layer * growth, index // channels, index % channels
    start = growth * (layer * width + growth * layer * (layer - 1) // 2) + (row - layer * growth) * inputs
    place = 9 * start + tl.where(channels_last != 0, tap * inputs + column, column * 9 + tap)
    is_bias = index == 9 * channels
    return tl.where(is_bias, weights + row, place), (row < channels) & (
        is_bias | ((tap < 9) & (column < inputs))
    )


@triton.jit(do_not_specialize=[*LAYOUT, "mirrored"])
def pack_kernel(
    parameters,
    matrices,
    biases,
    width,
    growth,
    channels,
    weights,
    channels_last,
    mirrored,
    BLOCK: tl.constexpr,
):
    block, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, index = at // (9 * channels + 1), at % (9 * channels + 1)
    place, used = _parameter(row, index, width, growth, channels, weights, channels_last)
    values = tl.load(parameters + block * (weights + channels) + place, used, 0.0).to(
        matrices.dtype.element_ty
    )
    tap, column = index // channels, index % channels
    entry = tl.where(mirrored != 0, (column * 9 + 8 - tap) * channels + row, row * 9 * channels + index)
    tl.store(matrices + block * 9 * channels * channels + entry, values, (row < channels) & (tap < 9))
    tl.store(biases + block * channels + row, values, (row < channels) & (tap == 9))


@triton.jit(do_not_specialize=[*LAYOUT, "count", "line", "blocks"])
def unpack_kernel(
    parts, flat, factor, last_factor, width, growth, channels, weights, channels_last, blocks, count, line,
    BLOCK: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    block, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place, used = _parameter(at // line, at % line, width, growth, channels, weights, channels_last)
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    for start in range(0, count, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        offsets = (block * count + part) * channels * line + at[None, :]
        total += tl.load(parts + offsets, used[None, :] & (part < count), 0.0)
    scaled = tl.sum(total, 0) * tl.where(block == blocks - 1, last_factor, factor)
    tl.store(flat + block * (weights + channels) + place, scaled, used)


@triton.jit(do_not_specialize=["parts", "count", "channels"])
def batch_norm_kernel(sums, gamma, beta, moments, norm, eps, parts, count, channels, PARTS: tl.constexpr):
    channel = tl.program_id(0)
    first, second = tl.zeros((PARTS,), tl.float64), tl.zeros((PARTS,), tl.float64)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        pointers = sums + part.to(tl.int64) * (2 * channels) + channel
        first += tl.load(pointers, part < parts, 0.0)
        second += tl.load(pointers + channels, part < parts, 0.0)
    mean = tl.sum(first) / count.to(tl.float64)
    variance = (tl.sum(second) / count.to(tl.float64) - mean * mean).to(tl.float32)
    variance = tl.where(variance < 0, 0.0, variance)  # `maximum` would lose a NaN
    scale, shift = 1 / tl.sqrt(variance + eps), 0.0
    if gamma is not None:
        scale *= tl.load(gamma + channel).to(tl.float32)
    if beta is not None:
        shift = tl.load(beta + channel).to(tl.float32)
    tl.store(moments + channel, mean.to(tl.float32))
    tl.store(moments + channels + channel, variance)
    tl.store(norm + channel, mean.to(tl.float32))
    tl.store(norm + channels + channel, scale)
    tl.store(norm + 2 * channels + channel, shift)


@triton.jit(do_not_specialize=["count", "channels", "grad_moments", "grad_norm"])
def batch_norm_backward_kernel(
    grad_moments, grad_norm, moments, gamma, correction, grad_affine, eps, count, channels
):
    channel = tl.program_id(0)
    grad_mean, grad_gamma, grad_beta = 0.0, 0.0, 0.0
    inverse = 1 / tl.sqrt(tl.load(moments + channels + channel) + eps)
    if grad_norm is not None:
        grad_mean, grad_beta = tl.load(grad_norm + channel), tl.load(grad_norm + 2 * channels + channel)
        grad_gamma = tl.load(grad_norm + channels + channel) * inverse
    grad_variance = -0.5 * grad_gamma * inverse * inverse
    if gamma is not None:
        grad_variance *= tl.load(gamma + channel).to(tl.float32)
    if grad_moments is not None:
        grad_mean += tl.load(grad_moments + channel)
        grad_variance += tl.load(grad_moments + channels + channel)
    tl.store(correction + channel, tl.load(moments + channel))
    tl.store(correction + channels + channel, 2 * grad_variance / count.to(tl.float32))
    tl.store(correction + 2 * channels + channel, grad_mean / count.to(tl.float32))
    tl.store(grad_affine + channel, grad_gamma)
    tl.store(grad_affine + channels + channel, grad_beta)
