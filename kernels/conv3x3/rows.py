# mypy: allow-untyped-defs
"""A dense block's convolutions, marching down the rows so that each input is loaded once.

Images are stored as planes of G channels, (planes, N, H, W, G), so a layer reads whole cache lines whichever
channels it takes. The input channels are multiplied in two chunks, K0 and K1, since tiles are powers of two.

`rows_kernel`
    Tile: BLOCK_W columns by BLOCK_N output channels, with the weights resident. The images lie side by side,
    one zero column apart, and the tile's first and last columns are only a halo.
    Loop: down a band of rows. Each input row is multiplied by all nine taps at once. The products wait in
    registers for the two rows below, and only their narrow sum is shifted sideways.

`rows_weight_grad_kernel`
    Tile: 16 gradient channels at three horizontal shifts, by K0 + K1 feature channels, for each filter row.
    Loop: over patches of BLOCK_H x BLOCK_W pixels. One launch serves every layer of a block, and programs that
    run together read the same patches, so each comes from memory once.

A masked load still gets an address inside its tensor: asynchronous copies fault otherwise on some cards.
"""

import triton
import triton.language as tl

from fastvp.kernels.conv3x3.operands import clamp, plane_offsets
from fastvp.kernels.matrix import dot


@triton.jit
def _halves(tile):
    """The left and right halves of a tile."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _filters(
    weight, first, outputs, inputs, START: tl.constexpr, K: tl.constexpr, N: tl.constexpr, TAP: tl.constexpr,
    G: tl.constexpr,
):  # fmt: skip
    """The eight outer taps side by side, (K, 8 N), and the centre tap, (K, N).

    The order is left and right for each filter row, then the middle of the top row and of the bottom row.
    """
    k = START + tl.arange(0, K)[:, None]
    weight += tl.minimum(k // G, inputs - 1) * G + k % G
    column = tl.arange(0, 8 * N)[None, :]
    slot, n = column // N, first + column % N
    tap = tl.where(slot < 6, slot // 2 * 3 + slot % 2 * 2, 1 + slot % 2 * 6)
    outer = tl.load(weight + (tl.minimum(n, outputs * G - 1) * 9 + tap) * TAP, k // G < inputs, 0.0)
    n = first + tl.arange(0, N)[None, :]
    return outer, tl.load(weight + (tl.minimum(n, outputs * G - 1) * 9 + 4) * TAP, k // G < inputs, 0.0)


@triton.jit(
    do_not_specialize=[
        "inputs", "outputs", "images", "height", "width", "band", "x_plane", "other_plane", "shortcut_plane",
        "shortcut_pixel", "out_plane", "out_pixel", "has_bias", "has_other", "has_shortcut", "bias",
    ]
)  # fmt: skip
def rows_kernel(
    x, weight, bias, other, shortcut, out, slope, alpha, beta,
    inputs, outputs, images, height, width, band,
    x_plane, other_plane, shortcut_plane, shortcut_pixel, out_plane, out_pixel,
    has_bias, has_other, has_shortcut,
    RESIDUAL: tl.constexpr, G: tl.constexpr, TAP: tl.constexpr, PRECISION: tl.constexpr,
    K0: tl.constexpr, K1: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_W: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One layer, from `inputs` planes to `outputs` planes. Steps between planes and pixels count G values.

    With RESIDUAL the result is `alpha * y + beta * other + shortcut`. Without, it is y times the leaky ReLU's
    derivative at `other`, or at y itself if there is none. The `has_` flags are read at run time, so that
    forward and backward share a binary.
    """
    blocks, strips = tl.cdiv(outputs * G, BLOCK_N), tl.cdiv(images * (width + 1) - 1, BLOCK_W - 2)
    first, tile = tl.program_id(0) % blocks * BLOCK_N, tl.program_id(0) // blocks
    top = tile // strips * band
    m = tl.arange(0, BLOCK_W)[:, None]
    place = tile % strips * (BLOCK_W - 2) + m
    image, column = place // (width + 1), place % (width + 1) - 1
    inside = (image < images) & (column >= 0)
    pixel = tl.where(inside, image * height * width + column, 0)

    k0 = tl.arange(0, K0)[None, :]
    x0, inside0 = x + plane_offsets(pixel, k0, inputs, x_plane, 1, G), inside & (k0 // G < inputs)
    outer0, centre0 = _filters(weight, first, outputs, inputs, 0, K0, BLOCK_N, TAP, G)
    if K1:
        k1 = K0 + tl.arange(0, K1)[None, :]
        x1, inside1 = x + plane_offsets(pixel, k1, inputs, x_plane, 1, G), inside & (k1 // G < inputs)
        outer1, centre1 = _filters(weight, first, outputs, inputs, K0, K1, BLOCK_N, TAP, G)

    n = first + tl.arange(0, BLOCK_N)[None, :]
    owned = inside & (m > 0) & (m < BLOCK_W - 1) & (n // G < outputs)
    offset = tl.load(bias + tl.minimum(n, outputs * G - 1), has_bias != 0, 0.0).to(tl.float32)
    other += plane_offsets(pixel, n, outputs, other_plane, 1, G)
    shortcut += plane_offsets(pixel, n, outputs, shortcut_plane, shortcut_pixel, G)
    out += plane_offsets(pixel, n, outputs, out_plane, out_pixel, G)
    neighbour = clamp(m + tl.where(tl.arange(0, 2 * BLOCK_N)[None, :] < BLOCK_N, -1, 1), BLOCK_W)

    # Unfinished sums of the two output rows below the one that is being finished.
    sides1, sides2 = (
        tl.zeros((BLOCK_W, 2 * BLOCK_N), tl.float32),
        tl.zeros((BLOCK_W, 2 * BLOCK_N), tl.float32),
    )
    middle1, middle2 = tl.zeros((BLOCK_W, BLOCK_N), tl.float32), tl.zeros((BLOCK_W, BLOCK_N), tl.float32)
    for y in tl.range(top - 1, tl.minimum(top + band, height) + 1, num_stages=STAGES):
        line, present = (clamp(y, height) * width).to(tl.int64) * G, (y >= 0) & (y < height)
        row = tl.load(x0 + line, inside0 & present, 0.0)
        products = dot(row, outer0, tl.zeros((BLOCK_W, 8 * BLOCK_N), tl.float32), PRECISION)
        centre = dot(row, centre0, tl.zeros((BLOCK_W, BLOCK_N), tl.float32), PRECISION)
        if K1:
            rest = tl.load(x1 + line, inside1 & present, 0.0)
            products, centre = dot(rest, outer1, products, PRECISION), dot(rest, centre1, centre, PRECISION)
        upper, lower = _halves(products)
        top_sides, level_sides = _halves(upper)
        bottom_sides, middles = _halves(lower)
        top_middle, bottom_middle = _halves(middles)
        left, right = _halves(tl.gather(sides1 + bottom_sides, neighbour, 0))
        value = middle1 + bottom_middle + left + right + offset
        sides1, sides2 = sides2 + level_sides, top_sides
        middle1, middle2 = middle2 + centre, top_middle

        line, ready = (tl.maximum(y - 1, 0) * width).to(tl.int64) * G, owned & (y > top)
        given = tl.load(other + line, ready & (has_other != 0), 0.0).to(tl.float32)
        if RESIDUAL:
            added = tl.load(shortcut + line * shortcut_pixel, ready & (has_shortcut != 0), 0.0)
            value = alpha * value + (beta * given + added.to(tl.float32))
        else:
            value = tl.where(tl.where(has_other != 0, given, value) > 0, value, value * slope)
        tl.store(out + line * out_pixel, value.to(out.dtype.element_ty), ready)


@triton.jit
def _gradient_row(grads, inside, y, height, width, G: tl.constexpr):
    line = (clamp(y, height) * width).to(tl.int64) * G
    return tl.trans(tl.load(grads + line, inside & (y >= 0) & (y < height), 0.0))


@triton.jit(do_not_specialize=["images", "height", "width", "span", "feature_plane", "grad_plane"])
def rows_weight_grad_kernel(
    features, grads, parts, images, height, width, span, feature_plane, grad_plane,
    WIDTH: tl.constexpr, GROWTH: tl.constexpr, CHANNELS: tl.constexpr, G: tl.constexpr, LINE: tl.constexpr,
    PRECISION: tl.constexpr, K0: tl.constexpr, K1: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """Sums `span` patches into parts[part, output], a LINE that holds (tap, input) and then the bias."""
    WINDOWS: tl.constexpr = (CHANNELS + K0 + K1 - 1) // (K0 + K1)
    first, start = tl.program_id(0) // WINDOWS * 16, tl.program_id(0) % WINDOWS * (K0 + K1)
    # The planes that the last of these 16 outputs reads.
    planes = tl.minimum(WIDTH + (first + 15) // GROWTH * GROWTH, CHANNELS) // G
    if start >= planes * G:
        return
    m, slot = tl.arange(0, BLOCK_W)[:, None], tl.arange(0, 64)[None, :]
    n, shift = first + slot % 16, 1 - slot // 16
    k0 = start + tl.arange(0, K0)[None, :]
    top0 = tl.zeros((64, K0), tl.float32)
    level0, bottom0 = top0, top0
    if K1:
        k1 = start + K0 + tl.arange(0, K1)[None, :]
        top1 = tl.zeros((64, K1), tl.float32)
        level1, bottom1 = top1, top1
    bias = tl.zeros((64, 16), tl.float32)
    ones = tl.full((BLOCK_W, 16), 1, tl.float32).to(grads.dtype.element_ty)

    across, down = tl.cdiv(width, BLOCK_W), tl.cdiv(height, BLOCK_H)
    begin = tl.program_id(1) * span
    for patch in range(begin, tl.minimum(begin + span, images * across * down)):
        strip = patch // down
        y, column, corner = (
            patch % down * BLOCK_H,
            strip % across * BLOCK_W + m,
            strip // across * height * width,
        )
        shifted, pixel = column + shift, corner + tl.minimum(column, width - 1)
        g = grads + plane_offsets(corner + clamp(shifted, width), n, CHANNELS // G, grad_plane, 1, G)
        g_inside = (shifted >= 0) & (shifted < width) & (shift >= -1) & (n < CHANNELS)
        x0 = features + plane_offsets(pixel, k0, planes, feature_plane, 1, G)
        if K1:
            x1 = features + plane_offsets(pixel, k1, planes, feature_plane, 1, G)
        above = _gradient_row(g, g_inside, y - 1, height, width, G)
        level = _gradient_row(g, g_inside, y, height, width, G)
        for r in tl.static_range(BLOCK_H):
            below = _gradient_row(g, g_inside, y + r + 1, height, width, G)
            line, inside = (
                (clamp(y + r, height) * width).to(tl.int64) * G,
                (column < width) & (y + r < height),
            )
            row = tl.load(x0 + line, inside & (k0 // G < planes), 0.0)
            top0, level0 = dot(below, row, top0, PRECISION), dot(level, row, level0, PRECISION)
            bottom0 = dot(above, row, bottom0, PRECISION)
            if K1:
                rest = tl.load(x1 + line, inside & (k1 // G < planes), 0.0)
                top1, level1 = dot(below, rest, top1, PRECISION), dot(level, rest, level1, PRECISION)
                bottom1 = dot(above, rest, bottom1, PRECISION)
            bias = dot(level, ones, bias, PRECISION)
            above, level = level, below

    slot = tl.arange(0, 64)[:, None]
    n, tap = first + slot % 16, slot // 16
    parts += (tl.program_id(1).to(tl.int64) * CHANNELS + n) * LINE
    _store_filters(
        parts + tap * CHANNELS + k0,
        top0,
        level0,
        bottom0,
        (tap < 3) & (n < CHANNELS) & (k0 < CHANNELS),
        CHANNELS,
    )
    if K1:
        _store_filters(
            parts + tap * CHANNELS + k1,
            top1,
            level1,
            bottom1,
            (tap < 3) & (n < CHANNELS) & (k1 < CHANNELS),
            CHANNELS,
        )
    copy = tl.arange(0, 16)[None, :]
    tl.store(parts + 9 * CHANNELS + copy, bias, (tap == 1) & (n < CHANNELS) & (copy == 0) & (start == 0))


@triton.jit
def _store_filters(pointers, top, level, bottom, mask, CHANNELS: tl.constexpr):
    tl.store(pointers, top, mask)
    tl.store(pointers + 3 * CHANNELS, level, mask)
    tl.store(pointers + 6 * CHANNELS, bottom, mask)
