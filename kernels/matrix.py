# mypy: disable-error-code="no-untyped-def"
"""What the kernels over (batch, frame, row, column) tensors share."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


def cdiv(size: int, tile: int) -> int:
    """`triton.cdiv`, without the microseconds that its wrapper takes."""
    return -(-size // tile)


def strided(x: Tensor | None, dims: int = 4) -> tuple[Tensor | int | None, ...]:
    """A tensor and its strides, as kernel arguments. It may be absent."""
    return (None, *[0] * dims) if x is None else (x, *x.stride())


def precision(x: Tensor) -> str:
    """TF32 only where PyTorch's own matrix products would use it."""
    return (
        "tf32" if x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    )


def alignment(*sizes: int) -> int:
    """The largest power of two, up to 16, that divides them all: the run of values that one load may take."""
    return math.gcd(16, *sizes)


@triton.jit
def _rounded_to_tf32(x):
    """The nearest TF32 value. Tensor cores would truncate, which biases a sum."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(tl.abs(x) < 3.4e38, ((bits + 0x1000) & 0xFFFFE000).to(tl.float32, bitcast=True), x)


@triton.jit
def dot(a, b, sums, PRECISION: tl.constexpr):
    """`sums + a @ b` in float32. `sums` may be None."""
    if PRECISION == "tf32":
        a, b = _rounded_to_tf32(a), _rounded_to_tf32(b)
    return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def split(index, size):
    """Peel the fastest coordinate off a flat index. The grids have one axis, as the others are short."""
    return index // size, index % size


@triton.jit
def matrix_at(x, stride_batch, stride_frame, batch, frame):
    return x + batch.to(tl.int64) * stride_batch + frame.to(tl.int64) * stride_frame


@triton.jit
def tile_at(x, stride_row, stride_column, rows, columns):
    return x + rows.to(tl.int64)[:, None] * stride_row + columns.to(tl.int64)[None, :] * stride_column


@triton.jit
def inside(rows, columns, ROWS, COLUMNS):
    return (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]


@triton.jit
def load_tile(x, stride_row, stride_column, rows, columns, ROWS, COLUMNS):
    """A tile, with zeros past the edges."""
    return tl.load(
        tile_at(x, stride_row, stride_column, rows, columns), inside(rows, columns, ROWS, COLUMNS), 0.0
    )


@triton.jit
def aligned(value, RUN: tl.constexpr):
    """A multiple of RUN, written so that the compiler can see that it is one."""
    return value // RUN * RUN


@triton.jit
def _in_range(index, size, RUN: tl.constexpr):
    """Consecutive indices, with those past the end moved to the first run, and whether each was inside."""
    inside = index < aligned(size, RUN)
    return tl.max_contiguous(tl.multiple_of(tl.where(inside, index, index & (RUN - 1)), RUN), RUN), inside


@triton.jit
def load_operand(
    x,
    stride_row,
    stride_column,
    rows,
    columns,
    ROWS,
    COLUMNS,
    ROW_RUN: tl.constexpr,
    COLUMN_RUN: tl.constexpr,
):
    """`load_tile` for a pipelined loop, whose copies can fault on sm_100 if even a masked address is out of range.

    Each run divides its axis's size.
    """
    rows, in_rows = _in_range(rows, ROWS, ROW_RUN)
    columns, in_columns = _in_range(columns, COLUMNS, COLUMN_RUN)
    return tl.load(
        tile_at(x, stride_row, stride_column, rows, columns), in_rows[:, None] & in_columns[None, :], 0.0
    )


@triton.jit
def store_tile(x, stride_row, stride_column, rows, columns, ROWS, COLUMNS, values):
    pointers = tile_at(x, stride_row, stride_column, rows, columns)
    tl.store(pointers, values.to(x.dtype.element_ty), inside(rows, columns, ROWS, COLUMNS))


@triton.jit
def load_vector(x, stride_batch, stride_frame, stride, batch, frame, index, SIZE, other):
    start = matrix_at(x, stride_batch, stride_frame, batch, frame)
    return tl.load(start + tl.minimum(index, SIZE - 1).to(tl.int64) * stride, index < SIZE, other)
