# mypy: disable-error-code="no-untyped-def"
"""One softmax over each whole matrix, written as the operand of a tensor-core product.

Tile: 32 x 128 logits. One launch loops over a few tiles for a running maximum and sum, a second merges those in
order, and a third writes the weights: a matrix is too large for one program, and atomics would vary the bits.

The weights are temporaries. Their matrices are padded with zeros to multiples of 16, so that products load
them in vectors at any size, and in float16 they are scaled up, since they average 1 / N^2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import (
    aligned,
    alignment,
    cdiv,
    inside,
    load_vector,
    matrix_at,
    split,
    store_tile,
    strided,
    tile_at,
)

_ROWS, _COLUMNS = 32, 128
_TILES_A_PART, _MOST_PARTS = 4, 1024
_SIZES = ["T", "R", "N", "parts", "x_b", "x_t", "x_r", "divisor", "d_b", "d_t"]
_LOWEST = tl.constexpr(-3.4e38)  # a finite start, so that a tile of -inf sums to 0 and not to NaN


def scale(dtype: torch.dtype) -> float:
    """What stored weights have been multiplied by. They are at most 1 before it."""
    return 2.0**15 if dtype == torch.float16 else 1.0


@triton.jit
def padded(size):
    return (size + 15) // 16 * 16


@triton.jit
def _load_logits(
    x, x_b, x_t, x_r, x_c, batch, frame, tile, R, N, RUN: tl.constexpr, BR: tl.constexpr, BN: tl.constexpr
):
    x, x_r, N = (
        matrix_at(x, aligned(x_b, RUN), aligned(x_t, RUN), batch, frame),
        aligned(x_r, RUN),
        aligned(N, RUN),
    )
    row_tile, column_tile = split(tile, tl.cdiv(N, BN))
    rows, columns = row_tile * BR + tl.arange(0, BR), column_tile * BN + tl.arange(0, BN)
    logits = tl.load(tile_at(x, x_r, x_c, rows, columns), inside(rows, columns, R, N), float("-inf"))
    return logits.to(tl.float32), rows, columns


@triton.jit(do_not_specialize=_SIZES)
def _statistics_kernel(
    x, x_b, x_t, x_r, x_c, out, T, R, N, parts, RUN: tl.constexpr, BR: tl.constexpr, BN: tl.constexpr
):
    matrix, part = split(tl.program_id(0), parts)
    batch, frame = split(matrix, T)
    peak = tl.full((), _LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)
    for tile in range(part, tl.cdiv(R, BR) * tl.cdiv(N, BN), parts):
        logits, _rows, _columns = _load_logits(x, x_b, x_t, x_r, x_c, batch, frame, tile, R, N, RUN, BR, BN)
        higher = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher))
        peak = higher
    out += 2 * tl.program_id(0).to(tl.int64)
    tl.store(out, peak)
    tl.store(out + 1, total)


@triton.jit(do_not_specialize=_SIZES)
def _merge_kernel(x, out, parts, MOST: tl.constexpr):
    matrix = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, MOST)
    x += 2 * (matrix * parts + part)
    peaks = tl.load(x, part < parts, _LOWEST)
    peak = tl.max(peaks)
    tl.store(out + 2 * matrix, peak)
    tl.store(out + 2 * matrix + 1, tl.sum(tl.load(x + 1, part < parts, 0.0) * tl.exp(peaks - peak)))


@triton.jit(do_not_specialize=_SIZES)
def _weights_kernel(
    x, x_b, x_t, x_r, x_c, divisor, d_b, d_t, d_c, statistics, out, T, R, N,
    SCALE: tl.constexpr, RUN: tl.constexpr, BR: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    matrix, tile = split(tl.program_id(0), tl.cdiv(R, BR) * tl.cdiv(N, BN))
    batch, frame = split(matrix, T)
    logits, rows, columns = _load_logits(x, x_b, x_t, x_r, x_c, batch, frame, tile, R, N, RUN, BR, BN)
    statistics += 2 * matrix.to(tl.int64)
    values = tl.exp(logits - tl.load(statistics)) * (SCALE / tl.load(statistics + 1))
    if divisor is not None:
        values *= (1.0 / load_vector(divisor, d_b, d_t, d_c, batch, frame, columns, N, 1.0))[None, :]
    out += matrix.to(tl.int64) * padded(R) * padded(N)
    store_tile(out, padded(N), 1, rows, columns, padded(R), padded(N), values)


def _tiles(logits: Tensor) -> int:
    return cdiv(logits.shape[2], _ROWS) * cdiv(logits.shape[3], _COLUMNS)


def _run(logits: Tensor, fitted: bool) -> int:
    return alignment(logits.shape[3], *logits.stride()[:3]) if fitted else 1


def weights(
    logits: Tensor, statistics: Tensor, dtype: torch.dtype, divisor: Tensor | None, fitted: bool
) -> Tensor:
    """The softmax from its statistics, with each column divided by `divisor`."""
    batch, frames, rows, columns = logits.shape
    out = logits.new_empty((batch, frames, cdiv(rows, 16) * 16, cdiv(columns, 16) * 16), dtype=dtype)
    launch(
        _weights_kernel, (batch * frames * _tiles(logits),),
        *strided(logits), *strided(divisor, 3), statistics.contiguous(), out, frames, rows, columns,
        SCALE=scale(dtype), RUN=_run(logits, fitted), BR=_ROWS, BN=_COLUMNS,
    )  # fmt: skip
    return out[:, :, :rows, :columns]


def statistics(logits: Tensor, fitted: bool) -> Tensor:
    """Each matrix's maximum and its sum of exponentials, reduced in two stages."""
    batch, frames, rows, columns = logits.shape
    parts = min(cdiv(_tiles(logits), _TILES_A_PART), _MOST_PARTS)
    out = logits.new_empty((batch, frames, 2), dtype=torch.float32)
    partial = out.new_empty((batch, frames, parts, 2))
    launch(
        _statistics_kernel, (batch * frames * parts,),
        *strided(logits), partial, frames, rows, columns, parts, RUN=_run(logits, fitted), BR=_ROWS, BN=_COLUMNS,
    )  # fmt: skip
    launch(_merge_kernel, (batch * frames,), partial, out, parts, MOST=_MOST_PARTS)
    return out
