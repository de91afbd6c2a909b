# mypy: allow-untyped-defs
"""The narrow 3x3 convolution as an implicit matrix product, for any channel counts and sampling.

A row of the product is a cell of PACK x PACK output pixels. K runs over the window under the cell and the
input channels, and N over the cell's pixels and the output channels. With 2x2 cells, each input is loaded and
normalised 4 times and not 9, and 8 output channels fill 32 columns of the tensor cores.

`conv_kernel`
    Tile: BLOCK_M cells by BLOCK_C output channels. Loop: over K.

`weight_grad_kernel`
    Tile: BLOCK_K of K by BLOCK_C output channels. Loop: over a span of cells. The caller adds up the spans.

Images are planes of G_IN or G_OUT channels, as in `rows.py`; plain images are one plane. Both loops divide their
counter, which Triton miscompiles on 8 warps, so programs have 4.
"""

import triton
import triton.language as tl

from fastvp.kernels.conv3x3.operands import (
    FULL,
    NEAREST,
    STRIDED,
    leaky,
    load_norm,
    load_operand,
    plane_offsets,
    sample,
    source_image,
)
from fastvp.kernels.matrix import dot

#: The kinds of epilogue, in fastvp/interfaces/conv3x3.py.
ACTIVATION, RESIDUAL, MOMENTS, GATE = (tl.constexpr(kind) for kind in range(4))
SIZES = [
    "height", "width", "frames", "rows", "cells", "span",
    "x_plane", "grad_plane", "other_plane", "shortcut_plane", "shortcut_pixel", "out_plane", "out_pixel",
]  # fmt: skip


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
    """The frame, row and column within the window that a column of the product reads.

    The window starts one pixel before its cell. That 1 is subtracted from the cell's corner and not here, where
    LLVM would narrow the subtraction to packed 16-bit integers, which ptxas 12.9 gets wrong.
    A window of 2 is what remains of a window of 4 over a strided source, which is zero at its even places.
    """
    tap = k // C
    y, x = tap // WINDOW % WINDOW, tap % WINDOW
    if WINDOW == 2:
        y, x = 2 * y | 1, 2 * x | 1
    return tap // (WINDOW * WINDOW), y, x


@triton.jit
def _load(
    data, layer_output, norm, slope, pixel, channel, inside, plane,
    C: tl.constexpr, G: tl.constexpr, ACTIVATED: tl.constexpr,
):  # fmt: skip
    """An operand's values, zero outside."""
    offsets = plane_offsets(tl.where(inside, pixel, 0), channel, C // G, plane, 1, G)
    outputs = None if layer_output is None else layer_output + offsets
    scale, offset = None, None
    if norm is not None:
        _, scale, offset = load_norm(norm, channel % C, C)
    return load_operand(data + offsets, outputs, scale, offset, slope, inside, ACTIVATED)


@triton.jit
def _source(
    image, time, y, x, height, width, frames, rows, SOURCE: tl.constexpr, TAPS: tl.constexpr, TIME_PADDING: tl.constexpr
):  # fmt: skip
    """The source pixel at (y, x) on the grid under an output image's tap in time, and whether there is one."""
    image, in_time = source_image(image, time, frames, rows, TAPS, TIME_PADDING)
    y, in_height, height = sample(y, height, SOURCE)
    x, in_width, width = sample(x, width, SOURCE)
    return (image * height + y) * width + x, in_time & in_height & in_width


@triton.jit
def _columns(block, PACK: tl.constexpr, BLOCK_C: tl.constexpr):
    """The row and column within the cell, and the output channel, along N."""
    n = tl.arange(0, PACK * PACK * BLOCK_C)[None, :]
    return n // (PACK * BLOCK_C), n // BLOCK_C % PACK, block * BLOCK_C + n % BLOCK_C


@triton.jit(do_not_specialize=SIZES)
def conv_kernel(
    x, x_norm, x_slope, layer_output, weight, bias, other, gate_norm, shortcut, out, sums, slope, alpha, beta,
    cells, height, width, frames, rows, x_plane, other_plane, shortcut_plane, shortcut_pixel, out_plane, out_pixel,
    EPILOGUE: tl.constexpr, C_IN: tl.constexpr, C_OUT: tl.constexpr, G_IN: tl.constexpr, G_OUT: tl.constexpr,
    WEIGHT_TAP: tl.constexpr, ACTIVATED: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    TAPS: tl.constexpr, TIME_PADDING: tl.constexpr, PRECISION: tl.constexpr, PACK: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`other` is the epilogue's residual, or its gate's input. The weight is (C_OUT, TAPS * 9, WEIGHT_TAP)."""
    tile = tl.program_id(0)
    cell = (tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    image, top, left = _locate(cell, height, width, True)
    down, across, n = _columns(tl.program_id(1), PACK, BLOCK_C)
    above, before = top - 1, left - 1

    acc = tl.zeros((BLOCK_M, PACK * PACK * BLOCK_C), tl.float32)
    for start in range(0, TAPS * WINDOW * WINDOW * C_IN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        # Where every step has the same channels, their norms load once.
        c = (tl.arange(0, BLOCK_K) if BLOCK_K % C_IN == 0 else k) % C_IN
        time, dy, dx = _tap(k[None, :], C_IN, WINDOW)
        source, inside = _source(
            image, time, above + dy, before + dx, height, width, frames, rows, SOURCE, TAPS, TIME_PADDING
        )
        a = _load(
            x,
            layer_output,
            x_norm,
            x_slope,
            source,
            c[None, :],
            inside & (cell < cells),
            x_plane,
            C_IN,
            G_IN,
            ACTIVATED,
        )
        time, dy, dx = _tap(k[:, None], C_IN, WINDOW)
        ky, kx = dy - down, dx - across
        used = (time < TAPS) & (ky >= 0) & (ky < 3) & (kx >= 0) & (kx < 3) & (n < C_OUT)
        line = tl.where(used, (n * TAPS + time) * 9 + ky * 3 + kx, 0)
        acc = dot(a, tl.load(weight + line * WEIGHT_TAP + c[:, None], used, 0.0), acc, PRECISION)

    pixel, inside = cell, (cell < cells) & (top + down < height) & (left + across < width) & (n < C_OUT)
    if TARGET == FULL:
        pixel = (image * height + top + down) * width + left + across
    if TARGET == NEAREST:
        acc = tl.sum(tl.reshape(tl.where(inside, acc, 0.0), (BLOCK_M, 4, BLOCK_C)), 1)
        down, across, n = _columns(tl.program_id(1), 1, BLOCK_C)
        inside = (cell < cells) & (n < C_OUT)

    PLANES: tl.constexpr = C_OUT // G_OUT
    if bias is not None:
        acc += tl.load(bias + n, n < C_OUT, 0.0).to(tl.float32)
    if other is not None:
        given = tl.load(other + plane_offsets(pixel, n, PLANES, other_plane, 1, G_OUT), inside, 0.0).to(
            tl.float32
        )
    if EPILOGUE == ACTIVATION:
        acc = leaky(acc, slope)
    elif EPILOGUE == RESIDUAL:
        acc = acc * alpha + beta * given
        if shortcut is not None:
            offsets = plane_offsets(pixel, n, PLANES, shortcut_plane, shortcut_pixel, G_OUT)
            acc += tl.load(shortcut + offsets, inside, 0.0).to(tl.float32)
    elif EPILOGUE == MOMENTS:
        if other is not None:
            acc += given
    elif gate_norm is None:
        acc = tl.where(given > 0, acc, acc * slope)
    else:
        mean, scale, offset = load_norm(gate_norm, n % C_OUT, C_OUT)
        acc = tl.where(inside, tl.where(given * scale + offset > 0, acc, acc * slope), 0.0)
        first = tl.sum(acc, 0, keep_dims=True).to(tl.float64)
        second = tl.sum(acc * (given - mean), 0, keep_dims=True).to(tl.float64)
        acc *= scale
    result = acc.to(out.dtype.element_ty)
    tl.store(out + plane_offsets(pixel, n, PLANES, out_plane, out_pixel, G_OUT), result, inside)

    if EPILOGUE == MOMENTS:
        # Sums about the tile's own mean keep a small variance beside a large mean. The count is made to depend
        # on `stored`, so that Triton takes all three sums in one layout.
        stored = tl.where(inside, result.to(tl.float32), 0.0)
        count = tl.sum(tl.where(inside, stored * 0 + 1, 0.0), 0, keep_dims=True)
        pivot = tl.sum(stored, 0, keep_dims=True) / tl.maximum(count, 1.0)
        centred = tl.where(inside, stored - pivot, 0.0)
        first = pivot.to(tl.float64) * count
        second = tl.sum(centred * centred, 0, keep_dims=True).to(tl.float64) + first * pivot
    if sums is not None:
        part = (4 * tile + 2 * down + across) if TARGET == FULL else tile
        sums += part.to(tl.int64) * (2 * C_OUT) + n
        tl.store(sums, first, n < C_OUT)
        tl.store(sums + C_OUT, second, n < C_OUT)


@triton.jit
def _load_gradient(
    grad, layer_output, correction, cell, down, across, n, cells, height, width, plane,
    C: tl.constexpr, G: tl.constexpr, PACK: tl.constexpr,
):  # fmt: skip
    pixel, inside = cell, (cell < cells) & (n < C)
    if PACK == 2:
        image, top, left = _locate(cell, height, width, True)
        pixel = (image * height + top + down) * width + left + across
        inside = inside & (top + down < height) & (left + across < width)
    return _load(grad, layer_output, correction, 1.0, pixel, n, inside, plane, C, G, False)


@triton.jit(do_not_specialize=SIZES)
def weight_grad_kernel(
    x, x_norm, x_slope, grad, correction, layer_output, parts,
    cells, span, height, width, frames, rows, x_plane, grad_plane,
    C_IN: tl.constexpr, C_OUT: tl.constexpr, G_IN: tl.constexpr, G_OUT: tl.constexpr, ACTIVATED: tl.constexpr,
    WITH_BIAS: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr, TAPS: tl.constexpr,
    TIME_PADDING: tl.constexpr, PRECISION: tl.constexpr, PACK: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Sums one block of the (K, N) gradient over `span` cells. Neighbouring programs share their cells.

    The bias is one more row of K, with programs of its own. Were it summed beside the product, Triton would give
    the gradient's tile too few buffers, and refill one that the tensor cores are still reading.
    """
    DEPTH: tl.constexpr = TAPS * WINDOW * WINDOW * C_IN
    K_BLOCKS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    LINE: tl.constexpr = PACK * PACK * C_OUT
    BIASES: tl.constexpr = 1 if WITH_BIAS else 0
    k_block, first = tl.program_id(0) % (K_BLOCKS + BIASES), tl.program_id(1) * span
    down, across, n = _columns(tl.program_id(0) // (K_BLOCKS + BIASES), PACK, BLOCK_C)
    parts += tl.program_id(1).to(tl.int64) * ((DEPTH + BIASES) * LINE) + (down * PACK + across) * C_OUT + n

    if WITH_BIAS and k_block == K_BLOCKS:
        total = tl.zeros((BLOCK_M, PACK * PACK * BLOCK_C), tl.float32)
        for start in range(0, tl.minimum(span, cells - first), BLOCK_M):
            total += _load_gradient(
                grad, layer_output, correction, (first + start + tl.arange(0, BLOCK_M))[:, None], down, across, n,
                cells, height, width, grad_plane, C_OUT, G_OUT, PACK,
            ).to(tl.float32)  # fmt: skip
        tl.store(parts + DEPTH * LINE, tl.sum(total, 0, keep_dims=True), n < C_OUT)
    else:
        k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)
        time, dy, dx = _tap(k[None, :], C_IN, WINDOW)
        acc = tl.zeros((BLOCK_K, PACK * PACK * BLOCK_C), tl.float32)
        for start in range(0, tl.minimum(span, cells - first), BLOCK_M):
            cell = (first + start + tl.arange(0, BLOCK_M))[:, None]
            image, top, left = _locate(cell, height, width, PACK == 2 or TARGET == STRIDED)
            source, inside = _source(
                image,
                time,
                (top - 1) + dy,
                (left - 1) + dx,
                height,
                width,
                frames,
                rows,
                SOURCE,
                TAPS,
                TIME_PADDING,
            )
            a = _load(
                x, None, x_norm, x_slope, source, (k % C_IN)[None, :], inside & (cell < cells), x_plane, C_IN, G_IN,
                ACTIVATED,
            )  # fmt: skip
            g = _load_gradient(
                grad, layer_output, correction, cell, down, across, n, cells, height, width, grad_plane, C_OUT, G_OUT,
                PACK,
            )  # fmt: skip
            acc = dot(tl.trans(a), g, acc, PRECISION)
        tl.store(parts + k[:, None] * LINE, acc, (k[:, None] < DEPTH) & (n < C_OUT))
