"""The path that runs every convolution on the general kernels of `cells.py`, and what other paths share with it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from fastvp.interfaces.conv3x3 import (
    Activation,
    BlockLayout,
    ConvPath,
    Epilogue,
    Gate,
    Geometry,
    Moments,
    Operand,
    Residual,
    Sampling,
    empty_channels_last,
    has_sums,
)
from fastvp.kernels.conv3x3 import cells, parameters
from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import cdiv
from fastvp.runtime.precision import uses_tf32

#: A weight gradient is summed by about this many programs. It is fixed, so the bits don't depend on the card.
PROGRAMS = 1024


def block(size: int, least: int, most: int = 2**30) -> int:
    """The power of two that covers `size`, within limits."""
    return min(most, max(least, triton.next_power_of_2(size)))


def precision(x: Tensor) -> str:
    """TF32 only where cuDNN would use it."""
    return "tf32" if x.dtype == torch.float32 and uses_tf32() else "ieee"


def steps(x: Tensor | None) -> tuple[int, int]:
    """The steps between planes and between pixels, in units of a plane's channels. Images are one plane."""
    if x is None or x.dim() == 4 or x.shape[1] == 1:
        return 0, 1
    interleaved = x.stride(1) == x.shape[2]  # channels-last images that are only viewed as planes
    return x.stride(1) // x.shape[2], x.shape[1] if interleaved else 1


def grid_settings(x: Operand, outputs: int, geometry: Geometry) -> dict[str, Any]:
    """The arguments that describe a convolution's shape to a kernel."""
    return {
        "height": geometry.height,
        "width": geometry.width,
        "frames": geometry.frames,
        "rows": geometry.rows,
        "C_IN": x.data.shape[1:-2].numel(),
        "C_OUT": outputs,
        "ACTIVATED": x.slope != 1,
        "TAPS": geometry.taps,
        "TIME_PADDING": geometry.time_padding,
        "PRECISION": precision(x.data),
    }


def _epilogue_settings(epilogue: Epilogue) -> dict[str, Any]:
    match epilogue:
        case Activation(bias, slope):
            kind, own = cells.ACTIVATION, dict[str, Any](bias=bias, slope=slope)
        case Residual(bias, residual, alpha, beta, shortcut):
            kind, own = (
                cells.RESIDUAL,
                dict(bias=bias, other=residual, alpha=alpha, beta=beta, shortcut=shortcut),
            )
        case Moments(bias, added):
            kind, own = cells.MOMENTS, dict(bias=bias, other=added)
        case Gate(x, norm, slope):
            kind, own = cells.GATE, dict(other=x, gate_norm=norm, slope=slope)
    unused = dict.fromkeys(["bias", "other", "gate_norm", "shortcut"]) | dict(slope=1.0, alpha=1.0, beta=1.0)
    return unused | own | {"EPILOGUE": kind.value}


def _layout_settings(layout: BlockLayout) -> tuple[int, ...]:
    return layout.width, layout.growth, layout.channels, layout.weights, int(layout.channels_last)


@dataclass(frozen=True)
class CellTiles(ConvPath):
    """A `ConvPath` on `cells.py`.

    Attributes:
        cells: The rows of a tile.
        stages: The depth of the loads' pipeline.
    """

    cells: int = 128
    stages: int = 3

    def conform(self, x: Tensor) -> Tensor:
        return x if x.movedim(1, -1).is_contiguous() else self.empty(x.shape, x).copy_(x)

    def conform_planes(self, buffers: Tensor) -> Tensor:
        in_order = buffers.permute(0, 2, 1, 4, 5, 3).is_contiguous()
        return buffers if in_order else self.empty_planes(buffers.shape, buffers).copy_(buffers)

    def _stages(self, *operands: Operand) -> int:
        # An operand with a function, or in TF32, reaches the tensor cores through registers. Pipelined, those
        # would be overwritten while a product still reads them.
        direct = all(x.plain and x.data.element_size() == 2 and x.data.shape[-3] % 8 == 0 for x in operands)
        return self.stages if direct else 1

    def conv(
        self,
        x: Operand,
        weight: Tensor,
        out: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
        transposed: bool = False,
    ) -> Tensor | None:
        channels = out.shape[1:-2].numel()
        weight = (weight.transpose(0, 1).flip(2, 3, 4) if transposed else weight).movedim(1, -1)
        if out.dim() == 4:  # a dense block's weights are packed already
            weight = out.new_empty(weight.shape).copy_(weight)
        pack = 1 if geometry.target == Sampling.STRIDED else 2
        window = 2 if pack == 2 and geometry.source == Sampling.STRIDED else pack + 2
        count = len(out) * math.prod(geometry.size(Sampling.STRIDED))
        stages = self._stages(x)
        block_c = block(channels, 16 // pack**2, 32 if out.element_size() == 2 else 16)
        block_m = self.cells if pack**2 * block_c <= 64 else 64
        tiles = cdiv(count, block_m)
        parts = 4 * tiles if geometry.target == Sampling.FULL else tiles
        sums = out.new_empty((parts, 2, channels), dtype=torch.float64) if has_sums(epilogue) else None
        ending = _epilogue_settings(epilogue)
        launch(
            cells.conv_kernel,
            (tiles, cdiv(channels, block_c)),
            **grid_settings(x, channels, geometry),
            **ending,
            x=x.data,
            x_norm=x.norm,
            x_slope=x.slope,
            layer_output=x.layer_output,
            weight=weight,
            out=out,
            sums=sums,
            cells=count,
            x_plane=steps(x.data)[0],
            other_plane=steps(ending["other"])[0],
            shortcut_plane=steps(ending["shortcut"])[0],
            shortcut_pixel=steps(ending["shortcut"])[1],
            out_plane=steps(out)[0],
            out_pixel=steps(out)[1],
            G_IN=x.data.shape[-3],
            G_OUT=out.shape[-3],
            WEIGHT_TAP=weight.stride(3),
            SOURCE=int(geometry.source),
            TARGET=int(geometry.target),
            PACK=pack,
            WINDOW=window,
            BLOCK_M=block_m,
            BLOCK_C=block_c,
            BLOCK_K=block(geometry.taps * window**2 * weight.shape[-1], 16, 64 if stages > 1 else 32),
            num_warps=4,
            num_stages=stages,
        )
        return sums

    def weight_grad(
        self, x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        c_in, c_out = x.data.shape[1:-2].numel(), grad.data.shape[1:-2].numel()
        pack = 2 if geometry.target == Sampling.FULL and c_out <= 16 else 1
        count = len(grad.data) * math.prod(geometry.size(Sampling.STRIDED if pack == 2 else geometry.target))
        window = pack + 2
        depth, line = geometry.taps * window**2 * c_in, pack**2 * c_out
        block_m = 32 if x.data.element_size() == 2 else 16
        block_k, block_c = block(depth, 16, 128), block(c_out, 16 // pack**2, 64)
        blocks = (cdiv(depth, block_k) + with_bias) * cdiv(c_out, block_c)
        span = block_m * max(8, cdiv(count * blocks, block_m * PROGRAMS))
        parts = x.data.new_empty((cdiv(count, span), depth + with_bias, line), dtype=torch.float32)
        launch(
            cells.weight_grad_kernel,
            (blocks, len(parts)),
            **grid_settings(x, c_out, geometry),
            x=x.data,
            x_norm=x.norm,
            x_slope=x.slope,
            grad=grad.data,
            correction=grad.norm,
            layer_output=grad.layer_output,
            parts=parts,
            cells=count,
            span=span,
            x_plane=steps(x.data)[0],
            grad_plane=steps(grad.data)[0],
            G_IN=x.data.shape[-3],
            G_OUT=grad.data.shape[-3],
            WITH_BIAS=with_bias,
            SOURCE=int(geometry.source),
            TARGET=int(geometry.target),
            PACK=pack,
            WINDOW=window,
            BLOCK_M=block_m,
            BLOCK_C=block_c,
            BLOCK_K=block_k,
            num_warps=4,
            num_stages=self._stages(x, grad),
        )
        total = parts.sum(0)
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

    def batch_norm(
        self, sums: Tensor, count: int, gamma: Tensor | None, beta: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        channels = sums.shape[2]
        moments, norm = (sums.new_empty((rows, channels), dtype=torch.float32) for rows in (2, 3))
        tensors = sums, gamma, beta, moments, norm
        launch(
            parameters.batch_norm_kernel,
            (channels,),
            *tensors,
            eps,
            len(sums),
            count,
            channels,
            PARTS=2048,
            num_warps=8,
        )
        return moments, norm

    def batch_norm_backward(
        self, grad_moments: Tensor | None, grad_norm: Tensor | None, moments: Tensor, count: int,
        gamma: Tensor | None, eps: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        channels = moments.shape[1]
        correction, grad_affine = moments.new_empty((3, channels)), moments.new_empty((2, channels))
        tensors = grad_moments, grad_norm, moments, gamma, correction, grad_affine
        launch(
            parameters.batch_norm_backward_kernel, (channels,), *tensors, eps, count, channels, num_warps=1
        )
        return correction, grad_affine

    def pack(
        self, flat: Tensor, layout: BlockLayout, dtype: torch.dtype, mirrored: bool
    ) -> tuple[Tensor, Tensor]:
        biases = flat.new_empty((len(flat), layout.channels), dtype=dtype)
        matrices = empty_channels_last((*biases.shape, layout.channels, 3, 3), biases)
        grid = cdiv(layout.channels * layout.line, 1024), len(flat)
        launch(
            parameters.pack_kernel,
            grid,
            flat,
            matrices,
            biases,
            *_layout_settings(layout),
            int(mirrored),
            BLOCK=1024,
        )
        return matrices, biases

    def unpack(self, parts: Tensor, layout: BlockLayout, factor: float, last_factor: float) -> Tensor:
        flat = parts.new_empty((len(parts), layout.weights + layout.channels))
        sizes = *_layout_settings(layout), *parts.shape[:2], layout.line
        grid = cdiv(layout.channels * layout.line, 1024), len(parts)
        launch(
            parameters.unpack_kernel,
            grid,
            parts,
            flat,
            factor,
            last_factor,
            *sizes,
            BLOCK=1024,
            PARTS=4,
            num_warps=8,
        )
        return flat
