# mypy: allow-untyped-defs
"""The predictor's narrowest convolutions, marching down the rows so that each pixel is normalised once.

A row of the matrix product is a pair of neighbouring pixels, so 8 channels fill the tensor cores' depth of 16.
A pair touches four pixels of the other side: itself and one each way. The images lie side by side. Programs
have few warps, so that a multiprocessor holds many and seldom waits for one at a barrier.

`pairs_kernel`
    Tile: BLOCK_M pairs, by all channels. Where that cuts an image, the first and last pairs are only a halo.
    Loop: down a band of rows. Each input row is normalised, and added to three output rows that wait in
    registers. A pair's products for its neighbours are shifted sideways when their row is finished.

`pairs_backward_kernel`
    Tile: BLOCK_M pairs of the input, by all channels.
    Loop: down a band of rows. Both gradients read the same tensors, so one pass makes both: the four pixels of
    the output's gradient around each pair are multiplied by the weights, and by three rows of the input.
"""

import triton
import triton.language as tl

from fastvp.kernels.conv3x3.operands import (
    FULL,
    NEAREST,
    clamp,
    load_norm,
    load_operand,
    sample,
    source_image,
    wrap,
)
from fastvp.kernels.matrix import dot

SIZES = ["images", "height", "width", "frames", "rows", "band", "halo", "weight_row", "source", "target"]


@triton.jit
def _column_offsets(image, column, channel, inside, height, width, sampling, C: tl.constexpr):
    """The offsets of columns of the grid in the top row of their images, and which of them exist."""
    column, present, wide = sample(column, width, sampling)
    _, _, high = sample(0, height, sampling)
    inside = inside & present
    pixel = tl.where(inside, image * high * wide + column, 0)
    return pixel.to(tl.int64) * C + wrap(channel, C), inside & (channel < C)


@triton.jit
def _row_offset(y, height, width, sampling):
    """The pixels before row y of the grid, and whether it exists."""
    y, present, high = sample(y, height, sampling)
    _, _, wide = sample(0, width, sampling)
    return (clamp(y, high) * wide).to(tl.int64), present


@triton.jit
def _filters(weight, offsets, kx, used, dtype: tl.constexpr):
    """The weights of each filter row at columns kx, and zeros where kx is past the filter."""
    used = used & (kx >= 0) & (kx < 3)
    weight += tl.where(used, offsets + kx, 0)
    top, level = tl.load(weight, used, 0.0), tl.load(weight + 3, used, 0.0)
    return top.to(dtype), level.to(dtype), tl.load(weight + 6, used, 0.0).to(dtype)


@triton.jit(do_not_specialize=SIZES)
def pairs_kernel(
    x, norm, weight, bias, residual, out, sums, slope,
    images, height, width, frames, rows, band, halo, weight_row, source, target,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, ACTIVATED: tl.constexpr,
    TAPS: tl.constexpr, TIME_PADDING: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """`conv(operand) + bias + residual`, and into `sums` (programs, 2, 2, C_OUT) its sums and sums of squares."""
    dtype: tl.constexpr = x.dtype.element_ty
    across, step = (width + 1) // 2, BLOCK_M - 2 * halo
    strips = tl.cdiv(images * across, step)
    top = tl.program_id(0) // strips * band
    m = tl.arange(0, BLOCK_M)[:, None]
    pair = tl.program_id(0) % strips * step + m - halo
    inside = (pair >= 0) & (pair < images * across)
    image, left = pair // across, pair % across * 2

    # K runs over (tap in time, pixel of the pair, input channel), and N over (pixel, output channel).
    k, j = tl.arange(0, BLOCK_T * 2 * BLOCK_IN), tl.arange(0, 2 * BLOCK_OUT)[None, :]
    time, p, c = k // (2 * BLOCK_IN), k // BLOCK_IN % 2, k % BLOCK_IN
    q, n = j // BLOCK_OUT, j % BLOCK_OUT
    input_image, present = source_image(image, time[None, :], frames, rows, TAPS, TIME_PADDING)
    read, readable = _column_offsets(
        input_image, left + p[None, :], c[None, :], inside & present, height, width, source, C_IN
    )
    offsets = n * weight_row + (c * TAPS + time)[:, None] * 9
    used = (n < C_OUT) & ((c < C_IN) & (time < TAPS))[:, None]
    own0, own1, own2 = _filters(weight, offsets, p[:, None] - q + 1, used, dtype)
    # The first pixel of the next pair is at 2, and the second pixel of the previous pair at -1.
    side0, side1, side2 = _filters(weight, offsets, p[:, None] - (2 - 3 * q) + 1, used, dtype)
    neighbour = clamp(m + 2 * q - 1, BLOCK_M)
    has_neighbour = (left + 3 * q - 1 >= 0) & (left + 3 * q - 1 < width)

    inside = inside & (m >= halo) & (m < BLOCK_M - halo)
    written, owned = _column_offsets(image, left + q, n, inside, height, width, target, C_OUT)
    zeros = tl.zeros((BLOCK_M, 2 * BLOCK_OUT), tl.float32)
    start = zeros
    if bias is not None:
        start += tl.load(bias + wrap(n, C_OUT)).to(tl.float32)
    scale, offset = None, None
    if norm is not None:
        scale, offset = load_norm(norm, wrap(c, C_IN)[None, :], C_IN)[1:]

    own_next, own_last, side_next, side_last = start, start, zeros, zeros
    mean, squares, count = zeros, zeros, 0.0
    for y in range(top - 1, tl.minimum(top + band, height) + 1):
        line, held = _row_offset(y, height, width, source)
        row = load_operand(x + read + line * C_IN, None, scale, offset, slope, readable & held, ACTIVATED)
        own, side = dot(row, own2, own_next, PRECISION), dot(row, side2, side_next, PRECISION)
        own_next, side_next = dot(row, own1, own_last, PRECISION), dot(row, side1, side_last, PRECISION)
        own_last, side_last = dot(row, own0, start, PRECISION), dot(row, side0, zeros, PRECISION)
        target_line, wanted = _row_offset(y - 1, height, width, target)
        if wanted & (y > top):
            value = own + tl.where(has_neighbour, tl.gather(side, neighbour, 0), 0.0)
            if residual is not None:
                value += tl.load(residual + written + target_line * C_OUT, owned, 0.0).to(tl.float32)
            result = value.to(dtype)
            tl.store(out + written + target_line * C_OUT, result, owned)
            if sums is not None:
                # Welford's update, down each column, keeps a small variance beside a large mean.
                count += 1.0
                change = result.to(tl.float32) - mean
                mean += change * (1.0 / count)
                squares += change * (result.to(tl.float32) - mean)

    if sums is not None:
        columns = tl.sum(owned.to(tl.float32), 0, keep_dims=True)
        pivot = tl.sum(tl.where(owned, mean, 0.0), 0, keep_dims=True) / tl.maximum(columns, 1.0)
        squares += count * (mean - pivot) * (mean - pivot)
        first = pivot.to(tl.float64) * (columns * count)
        second = tl.sum(tl.where(owned, squares, 0.0), 0, keep_dims=True).to(tl.float64) + first * pivot
        sums += (tl.program_id(0).to(tl.int64) * 2 + q) * (2 * C_OUT) + n
        tl.store(sums, first, n < C_OUT)
        tl.store(sums + C_OUT, second, n < C_OUT)


@triton.jit(do_not_specialize=SIZES)
def pairs_backward_kernel(
    x, norm, grad, correction, layer_output, weight, grad_x, parts, slope,
    images, height, width, frames, rows, band, weight_row, target,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, ACTIVATED: tl.constexpr, SOURCE: tl.constexpr,
    TAPS: tl.constexpr, TIME_PADDING: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """The input's gradient, if wanted, and into `parts` (programs, 2, size) those of the weight, bias and norm.

    `grad`, `correction` and `layer_output` are an `Operand`. `band` is even.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    WINDOW: tl.constexpr = BLOCK_T * 4 * BLOCK_OUT
    across = (width + 1) // 2
    strips = tl.cdiv(images * across, BLOCK_M)
    top = tl.program_id(0) // strips * band
    bottom = tl.minimum(top + band, height)
    pair = tl.program_id(0) % strips * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    inside, image, left = pair < images * across, pair // across, pair % across * 2

    # The window runs over (tap in time from the last, pixel from -1 to 2, output channel).
    k, j = tl.arange(0, WINDOW), tl.arange(0, 2 * BLOCK_IN)[None, :]
    time, q, n = k // (4 * BLOCK_OUT), k // BLOCK_OUT % 4, k % BLOCK_OUT
    p, c = j // BLOCK_IN, j % BLOCK_IN
    target_frames = frames + 2 * TIME_PADDING - TAPS + 1
    output_image, present = source_image(
        image, time[None, :], target_frames, rows, TAPS, TAPS - 1 - TIME_PADDING
    )
    window, in_window = _column_offsets(
        output_image, left + q[None, :] - 1, n[None, :], inside & present, height, width, target, C_OUT
    )
    read, readable = _column_offsets(image, left + p, c, inside, height, width, SOURCE, C_IN)
    time, q, out_channel = time[:, None], q[:, None], n[:, None]
    kx, used = p - q + 2, (out_channel < C_OUT) & (c < C_IN) & (time < TAPS)
    if grad_x is not None:
        offsets = out_channel * weight_row + (c * TAPS + TAPS - 1 - time) * 9
        filters0, filters1, filters2 = _filters(weight, offsets, kx, used, dtype)
        kept = c if SOURCE == FULL else tl.arange(0, BLOCK_IN)[None, :]
        column = left + p if SOURCE == FULL else left
        written, owned = _column_offsets(image, column, kept, inside, height, width, SOURCE, C_IN)
    scale, offset, grad_factor, grad_offset = None, None, None, None
    if norm is not None:
        mean, scale, offset = load_norm(norm, wrap(c, C_IN), C_IN)
    if correction is not None:
        grad_factor, grad_offset = load_norm(correction, wrap(n, C_OUT)[None, :], C_OUT)[1:]

    zeros = tl.zeros((BLOCK_M, 2 * BLOCK_IN), tl.float32)
    grad_next, grad_last, upper, grad_shift, grad_scale = zeros, zeros, zeros, zeros, zeros
    above, level = zeros.to(dtype), zeros.to(dtype)
    total0 = tl.zeros((WINDOW, 2 * BLOCK_IN), tl.float32)
    total1, total2, grad_bias = total0, total0, total0
    for y in range(top - 1, bottom + 1):
        line, held = _row_offset(y, height, width, target)
        at = window + line * C_OUT
        outputs = None if layer_output is None else layer_output + at
        g = load_operand(grad + at, outputs, grad_factor, grad_offset, 1.0, in_window & held, False)
        line, _ = _row_offset(y + 1, height, width, SOURCE)
        below = load_operand(
            x + read + line * C_IN, None, scale, offset, slope, readable & (y + 1 < bottom), ACTIVATED
        )
        flipped = tl.trans(g)
        total0, total1 = dot(flipped, above, total0, PRECISION), dot(flipped, level, total1, PRECISION)
        total2 = dot(flipped, below, total2, PRECISION)
        ones = (zeros + ((y >= top) & (y < bottom)).to(tl.float32)).to(dtype)
        grad_bias = dot(flipped, ones, grad_bias, PRECISION)
        above, level = level, below

        if grad_x is not None:
            value = dot(g, filters0, grad_next, PRECISION)
            grad_next, grad_last = dot(g, filters1, grad_last, PRECISION), dot(g, filters2, zeros, PRECISION)
            if y > top:
                line, _ = _row_offset(y - 1, height, width, SOURCE)
                value = tl.where(readable, value, 0.0)
                if norm is not None or ACTIVATED:
                    z = tl.load(x + read + line * C_IN, readable, 0.0).to(tl.float32)
                    if norm is not None:
                        value = tl.where(z * scale + offset > 0, value, value * slope)
                        grad_shift += value
                        grad_scale += value * (z - mean)
                        value *= scale
                    else:
                        value = tl.where(z > 0, value, value * slope)
                if SOURCE == NEAREST:
                    # An even row of the grid waits for the odd one below it, unless it is the last.
                    upper = value + tl.where(y % 2 == 0, upper, 0.0)
                    summed = tl.sum(upper.reshape(BLOCK_M, 2, BLOCK_IN), 1).to(dtype)
                    tl.store(grad_x + written + line * C_IN, summed, owned & ((y % 2 == 0) | (y == bottom)))
                else:
                    tl.store(grad_x + written + line * C_IN, value.to(dtype), owned)

    # Each pixel of the pair has a whole set of gradients: weight, bias, then the norm's mean, scale and shift.
    WEIGHTS: tl.constexpr = C_OUT * C_IN * TAPS * 9
    parts += (tl.program_id(0).to(tl.int64) * 2 + p) * (WEIGHTS + C_OUT + 3 * C_IN)
    tap = parts + ((out_channel * C_IN + c) * TAPS + TAPS - 1 - time) * 9 + kx
    used = used & (kx >= 0) & (kx < 3)
    tl.store(tap, total0, used)
    tl.store(tap + 3, total1, used)
    tl.store(tap + 6, total2, used)
    counted = used & (kx == 1) & (c == 0) & (time == TAPS - 1 - TIME_PADDING)
    tl.store(parts + WEIGHTS + out_channel, grad_bias, counted)
    shifts, scales = tl.sum(grad_shift, 0, keep_dims=True), tl.sum(grad_scale, 0, keep_dims=True)
    means = shifts if scale is None else -shifts * scale
    parts += WEIGHTS + C_OUT + c
    tl.store(parts, means, c < C_IN)
    tl.store(parts + C_IN, scales, c < C_IN)
    tl.store(parts + 2 * C_IN, shifts, c < C_IN)
