# mypy: allow-untyped-defs
"""The narrow 3x3 convolution as an implicit matrix product.

A row of the product is a cell of PACK x PACK output pixels. K runs over the window under the cell and the
input channels, and N over the cell's pixels and the output channels. With 2x2 cells, each input is loaded and
normalised 4 times and not 9, and 8 output channels fill 32 columns of the tensor cores.

Pixel numbers fit 32 bits; offsets are 64-bit. Pitches are compile-time, so that loads of 8 channels vectorise.
"""

import triton
import triton.language as tl

FULL, NEAREST, STRIDED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # operand.Sampling
SIZES = ["height", "width", "frames", "rows", "cells", "span"]


@triton.jit
def _address(base, pixel, channel, PITCH: tl.constexpr):
    return base + pixel.to(tl.int64) * PITCH + channel


@triton.jit
def _leaky(value, slope):
    return tl.where(value > 0, value, value * slope)


@triton.jit
def _norm(norm, channel, C: tl.constexpr):
    """The mean, and the scale and offset that normalise in one multiply-add."""
    inside = channel < C
    mean, scale = tl.load(norm + channel, inside, 0.0), tl.load(norm + C + channel, inside, 0.0)
    return mean, scale, tl.load(norm + 2 * C + channel, inside, 0.0) - mean * scale


@triton.jit
def _load(
    data, norm, slope, anchor, pixel, channel, inside,
    C: tl.constexpr, PITCH: tl.constexpr, ANCHOR_PITCH: tl.constexpr, ACTIVATED: tl.constexpr,
):  # fmt: skip
    """An operand's values, zero outside."""
    value = tl.load(_address(data, pixel, channel, PITCH), inside, 0.0)
    if norm is not None or ACTIVATED:
        wide = value.to(tl.float32)
        if norm is not None:
            _, scale, offset = _norm(norm, channel, C)
            if anchor is not None:
                other = tl.load(_address(anchor, pixel, channel, ANCHOR_PITCH), inside, 0.0)
                wide += other.to(tl.float32) * scale + offset
            else:
                wide = wide * scale + offset
        if ACTIVATED:
            wide = _leaky(wide, slope)
        value = tl.where(inside, wide.to(value.dtype), tl.zeros_like(value))
    return value


@triton.jit
def _locate(cell, height, width, HALVED: tl.constexpr):
    """The output image of each cell, and its corner on the grid."""
    step: tl.constexpr = 2 if HALVED else 1
    high, wide = ((height + step - 1) // step).to(tl.uint32), ((width + step - 1) // step).to(tl.uint32)
    line = cell.to(tl.uint32) // wide
    image = line // high
    y, x = line - image * high, cell.to(tl.uint32) - line * wide
    return image.to(tl.int32), step * y.to(tl.int32), step * x.to(tl.int32)


@triton.jit
def _tap(k, C: tl.constexpr, WINDOW: tl.constexpr):
    """The frame, row and column, from a cell's corner, that a column of the product reads.

    A window of 2 is what remains of a window of 4 over a strided source, whose odd places are zero.
    """
    tap = k // C
    y, x = tap // WINDOW % WINDOW, tap % WINDOW
    if WINDOW == 2:
        y, x = 2 * y, 2 * x
    else:
        y, x = y - 1, x - 1
    return tap // (WINDOW * WINDOW), y, x


@triton.jit
def _source(
    image, time, y, x, inside, height, width, frames, rows,
    SOURCE: tl.constexpr, TAPS: tl.constexpr, TIME_PADDING: tl.constexpr,
):  # fmt: skip
    """The source pixel at (y, x) on the grid under an output image's tap in time, and whether there is one."""
    inside = inside & (time < TAPS) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    if TAPS > 1:
        target_frames = frames + 2 * TIME_PADDING - TAPS + 1
        step = image // rows
        clip = step // target_frames
        frame = step - clip * target_frames - TIME_PADDING + time
        image = image + (clip * frames - step + frame) * rows
        inside = inside & (frame >= 0) & (frame < frames)
    if SOURCE == STRIDED:
        inside = inside & ((y | x) & 1 == 0)
    if SOURCE != FULL:
        y, x, height, width = y >> 1, x >> 1, (height + 1) // 2, (width + 1) // 2
    return (image * height + y) * width + x, inside


@triton.jit
def _columns(block, PACK: tl.constexpr, BLOCK_C: tl.constexpr):
    """The row and column within the cell, and the output channel, along N."""
    n = tl.arange(0, PACK * PACK * BLOCK_C)[None, :]
    return n // (PACK * BLOCK_C), n // BLOCK_C % PACK, block * BLOCK_C + n % BLOCK_C


@triton.jit(do_not_specialize=SIZES)
def conv_kernel(
    x, x_norm, x_slope, anchor, weight, bias, residual, shortcut, gate, gate_norm, out, partial,
    alpha, slope, beta, gate_slope, cells, height, width, frames, rows,
    X_PITCH: tl.constexpr, ANCHOR_PITCH: tl.constexpr, RESIDUAL_PITCH: tl.constexpr,
    SHORTCUT_PITCH: tl.constexpr, GATE_PITCH: tl.constexpr, OUT_PITCH: tl.constexpr,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, WEIGHT_ROW: tl.constexpr, WEIGHT_TAP: tl.constexpr,
    X_ACTIVATED: tl.constexpr, TRANSPOSED: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    TAPS: tl.constexpr, TIME_PADDING: tl.constexpr, PRECISION: tl.constexpr, PACK: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    cell = (tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    image, top, left = _locate(cell, height, width, True)
    down, across, n = _columns(tl.program_id(1), PACK, BLOCK_C)

    acc = tl.zeros((BLOCK_M, PACK * PACK * BLOCK_C), tl.float32)
    for start in range(0, TAPS * WINDOW * WINDOW * C_IN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        # Where every step has the same channels, their norms load once.
        c = (tl.arange(0, BLOCK_K) if BLOCK_K % C_IN == 0 else k) % C_IN
        time, dy, dx = _tap(k[None, :], C_IN, WINDOW)
        source, inside = _source(
            image, time, top + dy, left + dx, cell < cells, height, width, frames, rows, SOURCE, TAPS, TIME_PADDING
        )  # fmt: skip
        a = _load(
            x, x_norm, x_slope, anchor, source, c[None, :], inside, C_IN, X_PITCH, ANCHOR_PITCH, X_ACTIVATED
        )
        time, dy, dx = _tap(k[:, None], C_IN, WINDOW)
        ky, kx = dy - down + 1, dx - across + 1
        tap = time * 9 + ky * 3 + kx
        if TRANSPOSED:
            offset = c[:, None] * WEIGHT_ROW + (9 * TAPS - 1 - tap) * WEIGHT_TAP + n
        else:
            offset = n * WEIGHT_ROW + tap * WEIGHT_TAP + c[:, None]
        used = (time < TAPS) & (ky >= 0) & (ky < 3) & (kx >= 0) & (kx < 3) & (n < C_OUT)
        acc = tl.dot(a, tl.load(weight + offset, used, 0.0), acc, input_precision=PRECISION)

    pixel, inside = cell, (cell < cells) & (top + down < height) & (left + across < width) & (n < C_OUT)
    if TARGET == FULL:
        pixel = (image * height + top + down) * width + left + across
    if TARGET == NEAREST:
        acc = tl.sum(tl.reshape(tl.where(inside, acc, 0.0), (BLOCK_M, 4, BLOCK_C)), 1)
        down, across, n = _columns(tl.program_id(1), 1, BLOCK_C)
        inside = (cell < cells) & (n < C_OUT)

    if bias is not None:
        acc += tl.load(bias + n, n < C_OUT, 0.0).to(tl.float32)
    if residual is not None:
        acc = acc * alpha + beta * tl.load(_address(residual, pixel, n, RESIDUAL_PITCH), inside, 0.0).to(
            tl.float32
        )
    elif gate is None and partial is None:
        acc = _leaky(acc, slope)
    if shortcut is not None:
        acc += tl.load(_address(shortcut, pixel, n, SHORTCUT_PITCH), inside, 0.0).to(tl.float32)
    if gate is not None:
        z = tl.load(_address(gate, pixel, n, GATE_PITCH), inside, 0.0).to(tl.float32)
        if gate_norm is not None:
            mean, scale, shift = _norm(gate_norm, n, C_OUT)
            acc = tl.where(inside, tl.where(z * scale + shift > 0, acc, acc * gate_slope), 0.0)
            first = tl.sum(acc, 0, keep_dims=True).to(tl.float64)
            second = tl.sum(acc * (z - mean), 0, keep_dims=True).to(tl.float64)
            acc *= scale
        else:
            acc = tl.where(z > 0, acc, acc * gate_slope)
    result = acc.to(out.dtype.element_ty)
    tl.store(_address(out, pixel, n, OUT_PITCH), result, inside)

    if partial is not None:
        if gate is None:
            # Sums about the tile's own mean keep a small variance beside a large mean.
            # Counting through `stored` keeps all three sums in its layout, which halves the epilogue.
            stored = tl.where(inside, result.to(tl.float32), 0.0)
            count = tl.sum(tl.where(inside, stored * 0 + 1, 0.0), 0, keep_dims=True)
            pivot = tl.sum(stored, 0, keep_dims=True) / tl.maximum(count, 1.0)
            centred = tl.where(inside, stored - pivot, 0.0)
            first = pivot.to(tl.float64) * count
            second = tl.sum(centred * centred, 0, keep_dims=True).to(tl.float64) + first * pivot
        sums = _address(partial, (4 * tile + 2 * down + across) if TARGET == FULL else tile, n, 2 * C_OUT)
        tl.store(sums, first, n < C_OUT)
        tl.store(sums + C_OUT, second, n < C_OUT)


@triton.jit(do_not_specialize=SIZES)
def weight_grad_kernel(
    x, x_norm, x_slope, grad, grad_norm, anchor, partial, cells, span, height, width, frames, rows,
    X_PITCH: tl.constexpr, GRAD_PITCH: tl.constexpr, ANCHOR_PITCH: tl.constexpr,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, X_ACTIVATED: tl.constexpr, WITH_BIAS: tl.constexpr,
    SOURCE: tl.constexpr, TARGET: tl.constexpr, TAPS: tl.constexpr, TIME_PADDING: tl.constexpr,
    PRECISION: tl.constexpr, PACK: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Sums one block of the (K, N) gradient over `span` cells. Neighbouring programs share their cells."""
    DEPTH: tl.constexpr = TAPS * WINDOW * WINDOW * C_IN
    K_BLOCKS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    k_block, part = tl.program_id(0) % K_BLOCKS, tl.program_id(1)
    k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)
    time, dy, dx = _tap(k[None, :], C_IN, WINDOW)
    down, across, n = _columns(tl.program_id(0) // K_BLOCKS, PACK, BLOCK_C)

    acc = tl.zeros((BLOCK_K, PACK * PACK * BLOCK_C), tl.float32)
    bias = tl.zeros((16, PACK * PACK * BLOCK_C), tl.float32)
    for start in range(0, tl.minimum(span, cells - part * span), BLOCK_M):
        cell = (part * span + start + tl.arange(0, BLOCK_M))[:, None]
        image, top, left = _locate(cell, height, width, PACK == 2 or TARGET == STRIDED)
        source, inside = _source(
            image, time, top + dy, left + dx, cell < cells, height, width, frames, rows, SOURCE, TAPS, TIME_PADDING
        )  # fmt: skip
        a = _load(
            x, x_norm, x_slope, None, source, (k % C_IN)[None, :], inside, C_IN, X_PITCH, 0, X_ACTIVATED
        )
        pixel, present = cell, (cell < cells) & (n < C_OUT)
        if PACK == 2:
            pixel = (image * height + top + down) * width + left + across
            present = present & (top + down < height) & (left + across < width)
        g = _load(grad, grad_norm, 1.0, anchor, pixel, n, present, C_OUT, GRAD_PITCH, ANCHOR_PITCH, False)
        acc = tl.dot(tl.trans(a), g, acc, input_precision=PRECISION)
        if WITH_BIAS:
            # A product with ones sums the tile where it lies, in shared memory.
            ones = tl.full((16, BLOCK_M), 1, tl.float32).to(g.dtype)
            bias = tl.dot(ones, g, bias, input_precision=PRECISION)

    LINE: tl.constexpr = PACK * PACK * C_OUT
    sums = _address(
        partial, part, (down * PACK + across) * C_OUT + n, (DEPTH + (1 if WITH_BIAS else 0)) * LINE
    )
    tl.store(sums + k[:, None] * LINE, acc, (k[:, None] < DEPTH) & (n < C_OUT))
    if WITH_BIAS:
        line = tl.arange(0, 16)[:, None]
        tl.store(sums + (DEPTH + line) * LINE, bias, (line == 0) & (n < C_OUT) & (k_block == 0))
