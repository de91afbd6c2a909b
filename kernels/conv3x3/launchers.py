"""Launchers of the narrow 3x3 convolution on channels-last images."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from fastvp.interfaces.conv3x3 import Epilogue, Geometry, Operand, Sampling, empty_channels_last
from fastvp.kernels.conv3x3.cells import conv_kernel, weight_grad_kernel
from fastvp.kernels.launch import launch
from fastvp.runtime.precision import uses_tf32

# The weight gradient is summed in about this many parts. It is fixed, so the bits don't depend on the card.
PROGRAMS = 1024
# Each pitch is compiled for, and multiplies 32-bit numbers. Tensors spread wider than this are copied.
WIDEST_PITCH = 4096


def _pitch(x: Tensor | None) -> int:
    """The distance between pixels, or 0 unless they are evenly spaced with their channels adjacent."""
    if x is None or (x.shape[1] > 1 and x.stride(1) != 1):
        return 0
    pitch, pixels = None, 1
    for dim in (3, 2, 0):
        if x.shape[dim] > 1:
            pitch = x.stride(dim) if pitch is None else pitch
            if x.stride(dim) != pitch * pixels:
                return 0
            pixels *= x.shape[dim]
    return x.shape[1] if pitch is None else pitch


def _block(size: int, least: int, most: int) -> int:
    return min(most, max(least, triton.next_power_of_2(size)))


def _shared(x: Operand, geometry: Geometry) -> dict[str, Any]:
    tf32 = x.data.dtype == torch.float32 and uses_tf32()
    return {
        "x": x.data,
        "x_norm": x.norm,
        "x_slope": x.slope,
        "height": geometry.height,
        "width": geometry.width,
        "frames": geometry.frames,
        "rows": geometry.rows,
        "X_PITCH": _pitch(x.data),
        "X_ACTIVATED": x.slope != 1,
        "C_IN": x.data.shape[1],
        "SOURCE": int(geometry.source),
        "TARGET": int(geometry.target),
        "TAPS": geometry.taps,
        "TIME_PADDING": geometry.time_padding,
        "PRECISION": "tf32" if tf32 else "ieee",
    }


@dataclass(frozen=True)
class Tiles:
    """A `ConvPath`."""

    cells: int = 128
    stages: int = 3

    empty = staticmethod(empty_channels_last)

    def conform(self, x: Tensor) -> Tensor:
        return x if 0 < _pitch(x) <= WIDEST_PITCH else self.empty(x.shape, x).copy_(x)

    def conv(
        self,
        x: Operand,
        weight: Tensor,
        out: Tensor,
        geometry: Geometry,
        transposed: bool,
        epilogue: Epilogue,
    ) -> Tensor | None:
        channels, gate = out.shape[1], epilogue.gate
        row, inner, time, high, tap = weight.stride()
        ordered = (inner, high, time if geometry.taps > 1 else 9 * tap) == (1, 3 * tap, 9 * tap)
        if weight.dtype != out.dtype or not ordered or max(row, tap) > 27 * WIDEST_PITCH:
            row, tap = weight[0].numel(), weight.shape[1]
            weight = out.new_empty(weight.movedim(1, -1).shape).copy_(weight.movedim(1, -1))
        pack = 1 if geometry.target == Sampling.STRIDED else 2
        window = 2 if pack == 2 and geometry.source == Sampling.STRIDED else pack + 2
        cells = len(out) * math.prod(geometry.size(Sampling.STRIDED))
        narrow = out.element_size() == 2
        block_c = _block(channels, 16 // pack**2, 32 if narrow else 16)
        # An operand with a function, or one that can't be loaded 16 bytes at a time, passes through registers.
        direct = x.plain and narrow and _pitch(x.data) % 8 == 0
        block_k = _block(geometry.taps * window**2 * x.data.shape[1], 16, 64 if direct else 32)
        tiles = triton.cdiv(cells, self.cells)
        parts = 4 * tiles if geometry.target == Sampling.FULL else tiles
        partial = out.new_empty((parts, 2, channels), dtype=torch.float64) if epilogue.reduces else None
        launch(
            conv_kernel,
            (tiles, triton.cdiv(channels, block_c)),
            **_shared(x, geometry),
            anchor=x.anchor,
            weight=weight,
            bias=epilogue.bias,
            residual=epilogue.residual,
            shortcut=epilogue.shortcut,
            gate=gate and gate.data,
            gate_norm=gate and gate.norm,
            out=out,
            partial=partial,
            alpha=epilogue.alpha,
            slope=epilogue.slope,
            beta=epilogue.beta,
            gate_slope=gate.slope if gate else 1.0,
            cells=cells,
            ANCHOR_PITCH=_pitch(x.anchor),
            RESIDUAL_PITCH=_pitch(epilogue.residual),
            SHORTCUT_PITCH=_pitch(epilogue.shortcut),
            GATE_PITCH=_pitch(gate and gate.data),
            OUT_PITCH=_pitch(out),
            C_OUT=channels,
            WEIGHT_ROW=row,
            WEIGHT_TAP=tap,
            TRANSPOSED=transposed,
            PACK=pack,
            WINDOW=window,
            BLOCK_M=self.cells,
            BLOCK_C=block_c,
            BLOCK_K=block_k,
            num_warps=4 if pack**2 * block_c <= 64 else 8,
            num_stages=self.stages if narrow else min(self.stages, 2),
        )
        return None if partial is None else epilogue.finish(partial, out)

    def weight_grad(
        self, x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        c_in, c_out = x.data.shape[1], grad.data.shape[1]
        pack = 2 if geometry.target == Sampling.FULL and c_out <= 16 else 1
        cells = len(grad.data) * math.prod(geometry.size(Sampling.STRIDED if pack == 2 else geometry.target))
        window = pack + 2
        depth, line = geometry.taps * window**2 * c_in, pack**2 * c_out
        block_m = 32 if x.data.element_size() == 2 else 16
        block_k, block_c = _block(depth, 16, 128), _block(c_out, 16 // pack**2, 128)
        blocks = triton.cdiv(depth, block_k) * triton.cdiv(c_out, block_c)
        span = block_m * max(8, triton.cdiv(cells * blocks, block_m * PROGRAMS))
        parts = triton.cdiv(cells, span)
        partial = x.data.new_empty((parts, depth + with_bias, line), dtype=torch.float32)
        launch(
            weight_grad_kernel,
            (blocks, parts),
            **_shared(x, geometry),
            grad=grad.data,
            grad_norm=grad.norm,
            anchor=grad.anchor,
            partial=partial,
            cells=cells,
            span=span,
            GRAD_PITCH=_pitch(grad.data),
            ANCHOR_PITCH=_pitch(grad.anchor),
            C_OUT=c_out,
            WITH_BIAS=with_bias,
            PACK=pack,
            WINDOW=window,
            BLOCK_M=block_m,
            BLOCK_C=block_c,
            BLOCK_K=block_k,
            num_warps=4 if pack**2 * block_c <= 64 else 8,
            # Pipelined, the function's mask is worked out in the product's layout, at three times the instructions.
            num_stages=self.stages if x.plain else 1,
        )
        total = partial.sum(0)
        # Pixel (i, j) of a cell met tap (y, x) of the filter at place (y + i, x + j) of the window.
        across, down = c_in * line, window * c_in * line
        shape = (pack, pack, c_out, c_in, geometry.taps, 3, 3)
        weight = total.as_strided(
            shape, (down + pack * c_out, across + c_out, 1, line, window * down, down, across)
        )
        bias = total[depth].view(pack, pack, c_out) if with_bias else None
        if pack == 1:
            return weight[0, 0], None if bias is None else bias[0, 0]
        return weight.sum((0, 1)), None if bias is None else bias.sum((0, 1))


def candidates(architecture: int) -> tuple[Tiles, ...]:
    """The default, then what `fastvp tune` tries and what replaces a faulty kernel."""
    return Tiles(), Tiles(cells=64, stages=1)
