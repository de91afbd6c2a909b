# mypy: disable-error-code="no-untyped-def"
"""All-pairs motion matrices. Features are (batch, frame, patch, channel).

Tile: a few dozen patches by all the channels, so that a patch's length is summed where it is multiplied.
Forward holds a tile of the earlier frame and loops over tiles of the later one. Backward gives each tile of
patches to one program, which loops over its row and its column of the matrices' gradient, and so needs no
atomics.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import (
    aligned,
    alignment,
    cdiv,
    dot,
    load_operand,
    load_tile,
    matrix_at,
    precision,
    split,
    store_tile,
    strided,
)

_PROGRAMS = 2048  # several waves on the largest cards
_LONGEST_SPAN = 8
_SIZES = ["T", "R", "N", "span", "g_b", "g_t", "g_p"]


def _width(features: Tensor) -> int:
    """The channels of a tile. A product needs at least 16."""
    return max(1 << (features.shape[3] - 1).bit_length(), 16)


def _side(features: Tensor, most: int) -> int:
    """The patches of a tile: fewer when they are wide, or have no tensor cores to go to."""
    plain = features.dtype == torch.float32 and precision(features) == "ieee"
    return max(min((2048 if plain else 8192) // (_width(features) * features.element_size() // 2), most), 16)


@triton.jit
def _lengths(patches, AXIS: tl.constexpr):
    wide = patches.to(tl.float32)
    return tl.sqrt(tl.sum(wide * wide, AXIS))


@triton.jit(do_not_specialize=_SIZES)
def _similarities_kernel(
    a, a_b, a_t, a_p, a_c, b, b_b, b_t, b_p, b_c, out, T, R, N, C, span,
    EPS: tl.constexpr, PATCH_RUN: tl.constexpr, CHANNEL_RUN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Multiply the raw features, and divide by both lengths afterwards. A program writes `span` columns."""
    size = aligned(N, PATCH_RUN)
    rest, strip = split(tl.program_id(0), tl.cdiv(N, span))
    matrix, row_tile = split(rest, tl.cdiv(R, BM))
    batch, frame = split(matrix, T)
    rows, channels = row_tile * BM + tl.arange(0, BM), tl.arange(0, BC)
    earlier = load_tile(matrix_at(a, a_b, a_t, batch, frame), a_p, a_c, rows, channels, R, C)
    by_row = 1.0 / (_lengths(earlier, 1) + EPS)
    b = matrix_at(b, b_b, b_t, batch, frame)
    out += matrix.to(tl.int64) * R * size
    span = aligned(span, BN)
    for start in range(strip * span, tl.minimum((strip + 1) * span, N), BN):
        columns = start + tl.arange(0, BN)
        later = load_operand(b, b_c, b_p, channels, columns, C, N, CHANNEL_RUN, PATCH_RUN)
        by_column = 1.0 / (_lengths(later, 0) + EPS)
        cosines = dot(earlier, later, None, PRECISION) * by_row[:, None] * by_column[None, :]
        store_tile(out, size, 1, rows, columns, R, size, cosines)


@triton.jit
def _patches(x, x_b, x_t, x_p, x_c, T, N, C, BM: tl.constexpr, BC: tl.constexpr):
    """This program's tile of patches, in float32, and where it lies."""
    image, row_tile = split(tl.program_id(0), tl.cdiv(N, BM))
    batch, frame = split(image, T)
    rows, channels = row_tile * BM + tl.arange(0, BM), tl.arange(0, BC)
    patches = load_tile(matrix_at(x, x_b, x_t, batch, frame), x_p, x_c, rows, channels, N, C)
    return patches.to(tl.float32), batch, frame, rows, channels


@triton.jit(do_not_specialize=_SIZES)
def _unit_kernel(x, x_b, x_t, x_p, x_c, out, T, N, C, EPS: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr):
    patches, batch, frame, rows, channels = _patches(x, x_b, x_t, x_p, x_c, T, N, C, BM, BC)
    out += (batch.to(tl.int64) * T + frame) * N * BC
    store_tile(out, BC, 1, rows, channels, N, BC, patches / (_lengths(patches, 1) + EPS)[:, None])


@triton.jit
def _add_product(
    sums,
    g,
    g_row,
    g_inner,
    unit,
    rows,
    channels,
    N,
    RUN: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add the product of some rows of a matrix's gradient with the unit vectors of a frame."""
    for start in range(0, N, BK):
        inner = start + tl.arange(0, BK)
        left = load_operand(g, g_row, g_inner, rows, inner, N, N, RUN, RUN)
        right = load_operand(unit, sums.shape[1], 1, inner, channels, N, sums.shape[1], RUN, 16)
        sums = dot(left, right, sums, PRECISION)
    return sums


@triton.jit(do_not_specialize=_SIZES)
def _gradient_kernel(
    g, g_b, g_t, g_p, g_q, x, x_b, x_t, x_p, x_c, out, o_b, o_t, o_p, o_c, unit, T, N, C,
    EPS: tl.constexpr, RUN: tl.constexpr,
    BM: tl.constexpr, BK: tl.constexpr, BC: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A patch is a row of the matrix after its frame and a column of the one before. This sums both."""
    patches, batch, frame, rows, channels = _patches(x, x_b, x_t, x_p, x_c, T, N, C, BM, BC)
    g_b, g_t, g_p = aligned(g_b, RUN), aligned(g_t, RUN), aligned(g_p, RUN)
    image = batch.to(tl.int64) * T + frame
    sums = tl.zeros((BM, BC), tl.float32)
    if frame + 1 < T:
        after = matrix_at(g, g_b, g_t, batch, frame)
        sums = _add_product(
            sums, after, g_p, g_q, unit + (image + 1) * N * BC, rows, channels, N, RUN, BK, PRECISION
        )
    if frame > 0:
        before = matrix_at(g, g_b, g_t, batch, frame - 1)
        sums = _add_product(
            sums, before, g_q, g_p, unit + (image - 1) * N * BC, rows, channels, N, RUN, BK, PRECISION
        )
    length = _lengths(patches, 1)
    inverse = 1.0 / (length + EPS)
    along = tl.sum(sums * patches, 1) * inverse / tl.where(length > 0, length, 1.0)
    result = (sums - patches * along[:, None]) * inverse[:, None]
    store_tile(matrix_at(out, o_b, o_t, batch, frame), o_p, o_c, rows, channels, N, C, result)


@dataclass(frozen=True)
class Tiles:
    """A `MotionPath`.

    Attributes:
        patches: The most in a tile.
        stages: Of the loop's pipeline.
        fitted: Whether to compile in what divides the number of patches. Logits then move in vectors, but a new
            frame size may need new kernels.
    """

    patches: int = 64
    stages: int = 3
    fitted: bool = False

    def similarities(self, earlier: Tensor, later: Tensor, out: Tensor, eps: float) -> None:
        batch, frames, rows, columns = out.shape
        side = _side(earlier, self.patches)
        height = 2 * side if self.fitted and side == 64 and earlier.element_size() == 2 else side
        strips = batch * frames * cdiv(rows, height)
        span = side * max(min(strips * cdiv(columns, side) // _PROGRAMS, _LONGEST_SPAN), 1)
        launch(
            _similarities_kernel, (strips * cdiv(columns, span),),
            *strided(earlier), *strided(later), out, frames, rows, columns, earlier.shape[3], span,
            EPS=eps, PATCH_RUN=alignment(columns) if self.fitted else 1, CHANNEL_RUN=alignment(earlier.shape[3]),
            BM=height, BN=side, BC=_width(earlier),
            PRECISION=precision(earlier), num_stages=self.stages,
        )  # fmt: skip

    def matrices(self, patches: Tensor, out: Tensor, eps: float) -> None:
        self.similarities(patches[:, :-1], patches[:, 1:], out, eps)

    def gradient(self, grad: Tensor, patches: Tensor, out: Tensor, eps: float) -> None:
        batch, frames, count, channels = patches.shape
        side, width = _side(patches, self.patches), _width(patches)
        grid = (batch * frames * cdiv(count, side),)
        unit = patches.new_empty((batch, frames, count, width))
        launch(
            _unit_kernel, grid, *strided(patches), unit, frames, count, channels, EPS=eps, BM=side, BC=width
        )
        launch(
            _gradient_kernel, grid,
            *strided(grad), *strided(patches), *strided(out), unit, frames, count, channels,
            EPS=eps, RUN=alignment(count, *grad.stride()[:3]) if self.fitted else 1,
            BM=side, BK=side if patches.element_size() == 2 else 16, BC=width,
            PRECISION=precision(patches), num_stages=self.stages,
        )  # fmt: skip


def candidates(architecture: int) -> tuple[Tiles, ...]:
    """The default, then what `fastvp tune` tries and what replaces a faulty kernel."""
    return Tiles(), Tiles(fitted=True), Tiles(32, fitted=True), Tiles(stages=1)
