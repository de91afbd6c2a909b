# mypy: disable-error-code="no-untyped-def"
"""The steps of composition in Triton. `fastvp.interfaces.composition.CompositionPath` says what each computes.

Tile: a square of the result, with a loop over the inner axis, as in any matrix product. Division by the mass,
the next frame's source and the softmax's derivative are applied before the store, so that no N x N float32
matrix is ever written. Every `weights` argument comes from `softmax.py`, or is the transpose of one that does.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastvp.interfaces.composition import Pair
from fastvp.kernels.composition import softmax
from fastvp.kernels.composition.softmax import padded, scale
from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import (
    aligned,
    alignment,
    cdiv,
    dot,
    load_operand,
    load_tile,
    load_vector,
    matrix_at,
    precision,
    split,
    store_tile,
    strided,
)


@triton.jit
def _load_weights(w, stride_row, stride_column, rows, columns, ROWS, COLUMNS):
    return load_operand(w, stride_row, stride_column, rows, columns, padded(ROWS), padded(COLUMNS), 16, 16)


def _vector_arguments(**axes: str) -> list[str]:
    """The names of some vectors and of their strides, whose alignment changes with the number of patches."""
    return [name for vector, prefix in axes.items() for name in (vector, f"{prefix}_b", f"{prefix}_t")]


@triton.jit(
    do_not_specialize=[
        "T",
        "M",
        "K",
        "column_tiles",
        *_vector_arguments(v="v", v_out="vo", divisor="d", keep="k"),
    ]
)
def _product_kernel(
    w, w_b, w_t, w_m, w_k,
    x, x_b, x_t, x_k, x_n, out, o_b, o_t, o_m, o_n,
    v, v_b, v_t, v_k, v_out, vo_b, vo_t, vo_m,
    divisor, d_b, d_t, d_m, add, a_b, a_t, a_m, a_n, keep, k_b, k_t, k_m,
    T, summed, M, K, N, column_tiles, base,
    UNSCALE: tl.constexpr, PATCH_RUN: tl.constexpr, CHANNEL_RUN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A tiled matrix product, summed over `summed` frames. The vector is one more tile of columns, in float32."""
    M, K = aligned(M, PATCH_RUN), aligned(K, PATCH_RUN)
    rest, column_tile = split(tl.program_id(0), column_tiles)
    matrix, row_tile = split(rest, tl.cdiv(M, BM))
    batch, frame = split(matrix, T)
    rows = row_tile * BM + tl.arange(0, BM)
    if v is not None:
        column_tile -= 1
        if column_tile < 0:
            terms = tl.zeros((BM, BK), tl.float32)
            for step in range(summed):
                t = frame + step
                for start in tl.range(0, K, BK, num_stages=3):
                    inner = start + tl.arange(0, BK)
                    tile = _load_weights(matrix_at(w, w_b, w_t, batch, t), w_m, w_k, rows, inner, M, K)
                    terms += (
                        tile.to(tl.float32) * load_vector(v, v_b, v_t, v_k, batch, t, inner, K, 0.0)[None, :]
                    )
            target = matrix_at(v_out, vo_b, vo_t, batch, frame) + rows.to(tl.int64) * vo_m
            tl.store(target, tl.sum(terms, 1) * UNSCALE + base, rows < M)
    if x is not None:  # noqa: SIM102 - the first test is made when compiling
        if column_tile >= 0:
            columns = column_tile * BN + tl.arange(0, BN)
            sums = tl.zeros((BM, BN), tl.float32)
            for step in range(summed):
                t = frame + step
                weights, sources = matrix_at(w, w_b, w_t, batch, t), matrix_at(x, x_b, x_t, batch, t)
                for start in range(0, K, BK):
                    inner = start + tl.arange(0, BK)
                    left = _load_weights(weights, w_m, w_k, rows, inner, M, K)
                    right = load_operand(sources, x_k, x_n, inner, columns, K, N, PATCH_RUN, CHANNEL_RUN)
                    sums = dot(left, right, sums, PRECISION)
            if divisor is not None:
                sums *= (UNSCALE / load_vector(divisor, d_b, d_t, d_m, batch, frame, rows, M, 1.0))[:, None]
            else:
                sums *= UNSCALE
            if add is not None:
                added = load_tile(matrix_at(add, a_b, a_t, batch, frame), a_m, a_n, rows, columns, M, N)
                if keep is not None:
                    added *= load_vector(keep, k_b, k_t, k_m, batch, frame, rows, M, 0.0)[:, None]
                sums += added.to(tl.float32)
            store_tile(matrix_at(out, o_b, o_t, batch, frame), o_m, o_n, rows, columns, M, N, sums)


@triton.jit(do_not_specialize=["T", "M"])
def _dots_kernel(
    a, a_b, a_t, a_m, a_n, b, b_b, b_t, b_m, b_n, out, T, M, N, BM: tl.constexpr, BN: tl.constexpr
):
    matrix, row_tile = split(tl.program_id(0), tl.cdiv(M, BM))
    batch, frame = split(matrix, T)
    a, b = matrix_at(a, a_b, a_t, batch, frame), matrix_at(b, b_b, b_t, batch, frame)
    rows = row_tile * BM + tl.arange(0, BM)
    terms = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BN):
        columns = start + tl.arange(0, BN)
        left = load_tile(a, a_m, a_n, rows, columns, M, N).to(tl.float32)
        terms += left * load_tile(b, b_m, b_n, rows, columns, M, N).to(tl.float32)
    tl.store(out + matrix.to(tl.int64) * M + rows, tl.sum(terms, 1), rows < M)


@triton.jit(do_not_specialize=["T", "N", *_vector_arguments(u="u", v="v", shift="s")])
def _logit_gradient_kernel(
    w, w_b, w_t, w_m, a, a_b, a_t, a_m, a_k, b, b_b, b_t, b_n, b_k,
    u, u_b, u_t, u_m, v, v_b, v_t, v_n, shift, s_b, s_t, s_n, out, T, N, K,
    UNSCALE: tl.constexpr, PATCH_RUN: tl.constexpr, CHANNEL_RUN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    size = aligned(N, PATCH_RUN)
    rest, column_tile = split(tl.program_id(0), tl.cdiv(N, BN))
    matrix, row_tile = split(rest, tl.cdiv(N, BM))
    batch, frame = split(matrix, T)
    rows, columns = row_tile * BM + tl.arange(0, BM), column_tile * BN + tl.arange(0, BN)
    a, b = matrix_at(a, a_b, a_t, batch, frame), matrix_at(b, b_b, b_t, batch, frame)
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        inner = start + tl.arange(0, BK)
        left = load_operand(a, a_m, a_k, rows, inner, N, K, PATCH_RUN, CHANNEL_RUN)
        right = load_operand(b, b_k, b_n, inner, columns, K, N, CHANNEL_RUN, PATCH_RUN)
        sums = dot(left, right, sums, PRECISION)
    w = matrix_at(w, w_b, w_t, batch, frame)
    out += matrix.to(tl.int64) * size * size
    by_row = load_vector(u, u_b, u_t, u_m, batch, frame, rows, N, 0.0)
    # Finishing half the columns at a time leaves registers for a second program on the multiprocessor.
    halves = tl.split(sums.reshape(BM, 2, BN // 2).permute(0, 2, 1))
    for half in tl.static_range(2):
        part = column_tile * BN + half * (BN // 2) + tl.arange(0, BN // 2)
        by_column = load_vector(v, v_b, v_t, v_n, batch, frame, part, N, 0.0)
        values = halves[half] + by_row[:, None] * by_column[None, :]
        values -= load_vector(shift, s_b, s_t, s_n, batch, frame, part, N, 0.0)[None, :]
        values *= load_tile(w, w_m, 1, rows, part, size, padded(N)).to(tl.float32) * UNSCALE
        store_tile(out, size, 1, rows, part, size, size, values)


@dataclass(frozen=True)
class Tiles:
    """A `CompositionPath`. Three stages of 128x128 tiles take 96 KB of shared memory.

    Attributes:
        wide_from: Sources with this many channels get 128x128 tiles, and others 64x64.
        stages: Of the loop's pipeline.
        fitted: Whether to compile in what divides the number of patches. Logits then move in vectors, but a new
            frame size may need new kernels.
    """

    wide_from: int = 256
    stages: int = 3
    fitted: bool = False

    def softmax(self, logits: Tensor, dtype: torch.dtype) -> Pair:
        statistics = softmax.statistics(logits, self.fitted)
        return self.weights(logits, statistics, dtype), statistics

    def weights(
        self, logits: Tensor, statistics: Tensor, dtype: torch.dtype, divisor: Tensor | None = None
    ) -> Tensor:
        return softmax.weights(logits, statistics, dtype, divisor, self.fitted)

    def _settings(self, weights: Tensor, channels: int) -> dict[str, Any]:
        mode, large = precision(weights), channels >= self.wide_from
        plain = weights.dtype == torch.float32 and mode == "ieee"  # no tensor cores
        side, depth = 128 if large else 64, 16 if plain else 128 // weights.element_size()
        tiling = {"BM": side, "BN": side, "BK": depth, "PRECISION": mode, "num_stages": self.stages}
        if not channels:  # only a vector: many short programs
            tiling |= {"BM": 32, "BK": 128}
        runs = {
            "PATCH_RUN": alignment(*weights.shape[2:]) if self.fitted else 1,
            "CHANNEL_RUN": alignment(channels),
        }
        return tiling | runs | {"num_warps": 8 if large else 4}

    def product(
        self,
        weights: Tensor,
        matrix: Pair | None = None,
        vector: Pair | None = None,
        *,
        divisor: Tensor | None = None,
        add: Tensor | None = None,
        keep: Tensor | None = None,
        base: float = 0.0,
    ) -> None:
        batch, given, rows, inner = weights.shape
        (x, out), (v, v_out) = matrix or (None, None), vector or (None, None)
        frames = next(result.shape[1] for result in (out, v_out) if result is not None)
        columns = 0 if x is None else x.shape[3]
        tiling = self._settings(weights, columns)
        column_tiles = cdiv(columns, tiling["BN"]) + (v is not None)
        launch(
            _product_kernel, (batch * frames * cdiv(rows, tiling["BM"]) * column_tiles,),
            *strided(weights), *strided(x), *strided(out), *strided(v, 3), *strided(v_out, 3),
            *strided(divisor, 3), *strided(add), *strided(keep, 3),
            frames, given if frames == 1 else 1, rows, inner, columns, column_tiles, base,
            UNSCALE=1 / scale(weights.dtype), **tiling,
        )  # fmt: skip

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        batch, frames, rows, columns = a.shape
        out = a.new_empty((batch, frames, rows), dtype=torch.float32)
        launch(
            _dots_kernel, (batch * frames * cdiv(rows, 16),),
            *strided(a), *strided(b), out, frames, rows, columns, BM=16, BN=256,
        )  # fmt: skip
        return out

    def logit_gradient(
        self, weights: Tensor, matrices: Pair, vectors: Pair, shift: Tensor, out: Tensor
    ) -> None:
        (a, b), (u, v) = matrices, vectors
        batch, frames, patches, channels = a.shape
        tiling = self._settings(weights, channels)
        launch(
            _logit_gradient_kernel, (batch * frames * cdiv(patches, tiling["BM"]) * cdiv(patches, tiling["BN"]),),
            *strided(weights)[:4], *strided(a), *strided(b), *strided(u), *strided(v), *strided(shift),
            out, frames, patches, channels,
            UNSCALE=1 / scale(weights.dtype), **tiling,
        )  # fmt: skip

    def past_gradient(self, weights: Tensor, matrices: Pair, vectors: Pair, moved: Pair, out: Tensor) -> None:
        terms = self.dots(matrices[0], moved[0]).addcmul_(vectors[0], moved[1])
        self.logit_gradient(weights, matrices, vectors, terms.copy_(terms.sum(2, keepdim=True)), out)


def candidates(architecture: int) -> tuple[Tiles, ...]:
    """The default, then what `fastvp tune` tries and what replaces a faulty kernel."""
    deeper = [Tiles(stages=4, fitted=True)] if architecture in (80, 90, 100) else []  # the others have 99 KB
    return (
        Tiles(),
        Tiles(fitted=True),
        Tiles(wide_from=2**31, fitted=True),
        *deeper,
        Tiles(wide_from=2**31, stages=1),
    )
