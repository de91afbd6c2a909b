# mypy: disable-error-code="no-untyped-def"
"""Windowed motion matrices.

A tile is a run of patches in one row of the grid, with all their channels. The loop goes over the window's
rows. Each step multiplies the tile by the run that it can see in the other frame, and the window is a band of
that product. This wastes multiplies, which the tensor cores have to spare, and reads each neighbour once a row
and not once an offset. Masked loads have their addresses clamped into the tensor, and are not pipelined.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import cdiv, dot, matrix_at, precision, split, store_tile, strided, tile_at


@triton.jit
def _place(T, H, W, RUN: tl.constexpr):
    """This program's clip, frame, grid row and first column."""
    rest, run = split(tl.program_id(0), tl.cdiv(W, RUN))
    image, y = split(rest, H)
    clip, frame = split(image, T)
    return clip, frame, y, run * RUN


@triton.jit
def _clamped(index, size):
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def _patches(image, x_c, x_y, x_x, y, columns, C, H, W, BC: tl.constexpr):
    """Patches (column, channel) of one grid row, with zeros outside the grid, and their lengths."""
    channels = tl.arange(0, BC)
    row = image + _clamped(y, H).to(tl.int64) * x_y
    present = ((y >= 0) & (y < H) & (columns >= 0) & (columns < W))[:, None] & (channels < C)[None, :]
    patches = tl.load(tile_at(row, x_x, x_c, _clamped(columns, W), _clamped(channels, C)), present, 0.0)
    wide = patches.to(tl.float32)
    return patches, tl.sqrt(tl.sum(wide * wide, 1))


@triton.jit
def _forward_kernel(
    x, x_b, x_t, x_c, x_y, x_x, out, PAIRS, C, H, W, RADIUS: tl.constexpr, EPS: tl.constexpr,
    RUN: tl.constexpr, SEEN: tl.constexpr, BC: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Multiply the raw features, and divide by both lengths afterwards."""
    SIDE: tl.constexpr = 2 * RADIUS + 1
    clip, frame, y, left = _place(PAIRS, H, W, RUN)
    columns, seen = left + tl.arange(0, RUN), (left - RADIUS) + tl.arange(0, SEEN)
    image = matrix_at(x, x_b, x_t, clip, frame)
    own, length = _patches(image, x_c, x_y, x_x, y, columns, C, H, W, BC)
    inverse = 1.0 / (length + EPS)
    offset = tl.arange(0, SEEN)[None, :] - tl.arange(0, RUN)[:, None]
    band = (offset >= 0) & (offset < SIDE) & (columns < W)[:, None]
    patch = ((clip.to(tl.int64) * PAIRS + frame) * H + y) * W + columns
    out += patch[:, None] * (SIDE * SIDE) + offset
    for row in range(SIDE):
        other, lengths = _patches(image + x_t, x_c, x_y, x_x, (y - RADIUS) + row, seen, C, H, W, BC)
        products = dot(own, tl.trans(other), None, PRECISION)
        cosines = products * inverse[:, None] * (1.0 / (lengths + EPS))[None, :]
        tl.store(out + row * SIDE, cosines.to(x.dtype.element_ty), band)


@triton.jit
def _add_neighbours(
    sums, g, g_p, g_k, image, x_c, x_y, x_x, y, left, C, H, W, FROM_NEXT: tl.constexpr,
    RADIUS: tl.constexpr, EPS: tl.constexpr, SEEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add the unit vectors around each patch in another frame, weighted by the matrices' gradient `g`.

    For the next frame the weights are in the patch's own window. For the frame before, each is in the
    neighbour's window, at the opposite offset.
    """
    SIDE: tl.constexpr = 2 * RADIUS + 1
    columns, seen = left + tl.arange(0, sums.shape[0]), (left - RADIUS) + tl.arange(0, SEEN)
    offset = seen[None, :] - columns[:, None] + RADIUS
    band = (offset >= 0) & (offset < SIDE) & (columns < W)[:, None] & ((seen >= 0) & (seen < W))[None, :]
    offset = _clamped(offset, SIDE).to(tl.int64)
    for row in range(SIDE):
        other_y = (y - RADIUS) + row
        if FROM_NEXT:
            patch = y.to(tl.int64) * W + _clamped(columns, W)[:, None]
            entry = row * SIDE + offset
        else:
            patch = _clamped(other_y, H).to(tl.int64) * W + _clamped(seen, W)[None, :]
            entry = (SIDE * SIDE - 1 - row * SIDE) - offset
        weights = tl.load(g + patch * g_p + entry * g_k, band & (other_y >= 0) & (other_y < H), 0.0)
        other, lengths = _patches(image, x_c, x_y, x_x, other_y, seen, C, H, W, sums.shape[1])
        units = other.to(tl.float32) * (1.0 / (lengths + EPS))[:, None]
        sums = dot(weights, units.to(weights.dtype), sums, PRECISION)
    return sums


@triton.jit
def _backward_kernel(
    g, g_b, g_t, g_p, g_k, x, x_b, x_t, x_c, x_y, x_x, out, o_b, o_t, o_c, o_y, o_x, T, C, H, W,
    RADIUS: tl.constexpr, EPS: tl.constexpr,
    RUN: tl.constexpr, SEEN: tl.constexpr, BC: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A patch has a window in the next frame, and lies in windows of the frame before. This sums both."""
    clip, frame, y, left = _place(T, H, W, RUN)
    image, g = matrix_at(x, x_b, x_t, clip, frame), matrix_at(g, g_b, g_t, clip, frame)
    sums = tl.zeros((RUN, BC), tl.float32)
    if frame + 1 < T:
        sums = _add_neighbours(
            sums,
            g,
            g_p,
            g_k,
            image + x_t,
            x_c,
            x_y,
            x_x,
            y,
            left,
            C,
            H,
            W,
            True,
            RADIUS,
            EPS,
            SEEN,
            PRECISION,
        )
    if frame > 0:
        sums = _add_neighbours(
            sums, g - g_t, g_p, g_k, image - x_t, x_c, x_y, x_x, y, left, C, H, W,
            False, RADIUS, EPS, SEEN, PRECISION,
        )  # fmt: skip
    columns = left + tl.arange(0, RUN)
    own, length = _patches(image, x_c, x_y, x_x, y, columns, C, H, W, BC)
    own, inverse = own.to(tl.float32), 1.0 / (length + EPS)
    along = tl.sum(sums * own, 1) * inverse / tl.where(length > 0, length, 1.0)
    out = matrix_at(out, o_b, o_t, clip, frame) + y.to(tl.int64) * o_y
    store_tile(
        out, o_x, o_c, columns, tl.arange(0, BC), W, C, (sums - own * along[:, None]) * inverse[:, None]
    )


@dataclass(frozen=True)
class Tiles:
    """A `WindowPath` with one choice of tile.

    Attributes:
        run: The patches of a tile.
        warps: A program's warps, for up to 32 channels. Wider tiles get more.
    """

    run: int = 16
    warps: int = 2

    def _settings(self, features: Tensor, radius: int, eps: float) -> dict[str, object]:
        channels = max(triton.next_power_of_2(features.shape[2]), 16)  # a product needs at least 16
        return dict(
            RADIUS=radius, EPS=eps, RUN=self.run, SEEN=triton.next_power_of_2(self.run + 2 * radius), BC=channels,
            PRECISION=precision(features), num_warps=self.warps if channels <= 32 else 4, num_stages=1,
        )  # fmt: skip

    def forward(self, features: Tensor, out: Tensor, radius: int, eps: float) -> None:
        """Fill the contiguous `out` with the matrices."""
        batch, frames, channels, height, width = features.shape
        launch(
            _forward_kernel, (batch * (frames - 1) * height * cdiv(width, self.run),),
            *strided(features), out, frames - 1, channels, height, width,
            **self._settings(features, radius, eps),
        )  # fmt: skip

    def backward(self, grad: Tensor, features: Tensor, out: Tensor, radius: int, eps: float) -> None:
        """Fill `out` with the gradient of `features`, given that of their matrices."""
        batch, frames, _, height, width = features.shape
        launch(
            _backward_kernel, (batch * frames * height * cdiv(width, self.run),),
            *strided(grad), *strided(features), *strided(out), *features.shape[1:],
            **self._settings(features, radius, eps),
        )  # fmt: skip


def candidates(architecture: int) -> tuple[Tiles, ...]:
    """The tiles worth timing, with the default first. They are small enough for every card."""
    return Tiles(), Tiles(warps=4), Tiles(warps=1)
