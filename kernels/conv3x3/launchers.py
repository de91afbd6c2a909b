"""The GPU's default path: dense blocks on `rows.py`, and the predictor's narrow layers on `pairs.py`.

What doesn't fit their registers or shared memory runs on the general kernels of `cells.py`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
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
)
from fastvp.kernels.conv3x3 import pairs, rows
from fastvp.kernels.conv3x3.cell_launchers import CellTiles, block, grid_settings, precision, steps
from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import cdiv

#: A launch should have about this many programs of 4 warps. It is fixed, so the bits don't depend on the card.
PROGRAMS = 512
#: The most feature channels whose weight gradients fit one program's registers.
WIDEST_WINDOW = 96


def _chunks(channels: int) -> dict[str, int]:
    """One or two powers of two, of at least 16, that cover the channels."""
    whole = block(channels, 16)
    rest = block(max(channels - whole // 2, 1), 16)
    return {"K0": whole // 2, "K1": rest} if rest < whole // 2 else {"K0": whole, "K1": 0}


def _band(strips: int, height: int, warps: int, most: int) -> int:
    """The rows that a program marches down. A band costs two more rows, so it shrinks only to fill the card."""
    band = most
    while band > 8 and strips * cdiv(height, band) * warps < 3 * PROGRAMS // 2:
        band //= 2
    return band


@dataclass(frozen=True)
class RowTiles(CellTiles):
    """A `ConvPath` on the kernels that march down the rows.

    Attributes:
        shared_memory: The most bytes that a program may take on this card.
        asynchronous_products: Whether its tensor cores read shared memory, which takes one more buffer.
        band: The most rows that a program takes. It is a power of two.
        narrow_tile: The columns and warps of a dense layer's tile, where it has 8 outputs.
        wide_tile: The same where it has 16.
        pair_warps: The warps of a predictor layer's tile, with 16 pairs of pixels each.
    """

    shared_memory: int = 99 * 1024
    asynchronous_products: bool = False
    band: int = 32
    narrow_tile: tuple[int, int] = (32, 1)
    wide_tile: tuple[int, int] = (64, 4)
    pair_warps: int = 2

    def _row_tile(self, inputs: int, outputs: int, size: int) -> dict[str, int] | None:
        """The tile of `rows_kernel` for values of `size` bytes, if there is one that fits."""
        chunks = _chunks(max(inputs, 32))  # the narrowest layers share a binary
        depth = sum(chunks.values())
        for block_n in (16, 8) if outputs > 8 else (8,):
            columns, warps = self.narrow_tile if block_n == 8 and depth * size <= 128 else self.wide_tile
            resident = (
                9 * depth * block_n * size + 4 * size * columns * block_n
            )  # the weights, and room for the shift
            stage = columns * (depth + 2 * block_n) * size
            # A deeper pipeline is not worth the second program on a multiprocessor.
            for stages, limit in (self.stages, self.shared_memory // 2), (2, self.shared_memory):
                buffers = stages if self.asynchronous_products or size == 4 else stages - 1
                if resident + buffers * stage <= limit:
                    return chunks | {
                        "BLOCK_N": block_n,
                        "BLOCK_W": columns,
                        "STAGES": stages,
                        "num_warps": warps,
                    }
        return None

    def dense_conv(
        self, x: Tensor, weight: Tensor, out: Tensor, epilogue: Activation | Residual | Gate
    ) -> None:
        images, inputs, plane, height, width = x.shape
        tile = self._row_tile(inputs * plane, len(weight), x.element_size())
        if tile is None:
            return super().dense_conv(x, weight, out, epilogue)
        bias = other = shortcut = None
        slope = alpha = beta = 1.0
        match epilogue:
            case Activation():
                bias, slope = epilogue
            case Residual():
                bias, other, alpha, beta, shortcut = epilogue
            case Gate():
                other, _, slope = epilogue
        has = {"has_bias": int(bias is not None), "has_other": int(other is not None)}
        has["has_shortcut"] = int(shortcut is not None)
        # An absent tensor is never read, and `out` lends its type and addresses.
        other, shortcut = out if other is None else other, out if shortcut is None else shortcut
        strips = cdiv(images * (width + 1) - 1, tile["BLOCK_W"] - 2) * cdiv(len(weight), tile["BLOCK_N"])
        band = _band(strips, height, tile["num_warps"], self.band)
        launch(
            rows.rows_kernel,
            (strips * cdiv(height, band),),
            *(x, weight, weight if bias is None else bias, other, shortcut, out, slope, alpha, beta),
            *(inputs, out.shape[1], images, height, width, band),
            *(steps(x)[0], steps(other)[0], *steps(shortcut), *steps(out)),
            **has,
            **tile,
            RESIDUAL=isinstance(epilogue, Residual),
            G=plane,
            TAP=weight.stride(3),
            PRECISION=precision(x),
        )
        return None

    def _patches(self, layout: BlockLayout, buffer: Tensor) -> tuple[dict[str, int], tuple[int, int], int]:
        """The tile of `rows_weight_grad_kernel`, its grid, and the patches that each program sums."""
        tile = _chunks(min(layout.channels, WIDEST_WINDOW))
        blocks = cdiv(layout.channels, 16) * cdiv(layout.channels, sum(tile.values()))
        tile |= {"BLOCK_H": 4, "BLOCK_W": 64 // buffer.element_size()}
        patches = (
            len(buffer) * cdiv(buffer.shape[3], tile["BLOCK_H"]) * cdiv(buffer.shape[4], tile["BLOCK_W"])
        )
        span = max(4, cdiv(patches * blocks, PROGRAMS))
        return tile, (blocks, cdiv(patches, span)), span

    def gradient_parts(self, layout: BlockLayout, buffers: Tensor) -> Tensor:
        if _lacks_tensor_cores(buffers):
            return super().gradient_parts(layout, buffers)
        _, (_, parts), _ = self._patches(layout, buffers[0])
        return buffers.new_empty((len(buffers), parts, layout.channels, layout.line), dtype=torch.float32)

    def dense_weight_grad(self, features: Tensor, grads: Tensor, layout: BlockLayout, parts: Tensor) -> None:
        if _lacks_tensor_cores(features):
            super().dense_weight_grad(features, grads, layout, parts)
            return
        tile, grid, span = self._patches(layout, features)
        launch(
            rows.rows_weight_grad_kernel,
            grid,
            *(
                features,
                grads,
                parts,
                len(features),
                *features.shape[3:],
                span,
                steps(features)[0],
                steps(grads)[0],
            ),
            **tile,
            WIDTH=layout.width,
            GROWTH=layout.growth,
            CHANNELS=layout.channels,
            G=layout.plane,
            LINE=layout.line,
            PRECISION=precision(features),
            num_warps=4,
            num_stages=2 if features.element_size() == 2 else 1,
        )

    def _pair_settings(self, x: Operand, weight: Tensor, images: int, geometry: Geometry) -> dict[str, Any]:
        """What the two kernels of `pairs.py` share, but for their bands."""
        if weight.stride(0) > 2**20 or not weight[0].is_contiguous():
            weight = weight.contiguous()
        return grid_settings(x, len(weight), geometry) | {
            "x": x.data,
            "norm": x.norm,
            "slope": x.slope,
            "weight": weight,
            "weight_row": weight.stride(0),
            "images": images,
            "target": int(geometry.target),
            "BLOCK_T": block(geometry.taps, 1),
            "BLOCK_IN": block(weight.shape[1], 8),
            "BLOCK_OUT": block(len(weight), 8),
            "BLOCK_M": 16 * self.pair_warps,
            "num_warps": self.pair_warps,
            "num_stages": 1,
        }

    def conv(
        self,
        x: Operand,
        weight: Tensor,
        out: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
        transposed: bool = False,
    ) -> Tensor | None:
        match epilogue:
            case Activation(bias, 1) if _pairs_fit(weight) and out.dim() == 4 and not transposed:
                residual = None
            case Residual(bias, residual, 1, 1, None) | Moments(bias, residual) if (
                _pairs_fit(weight) and out.dim() == 4 and not transposed
            ):
                pass
            case _:
                return super().conv(x, weight, out, geometry, epilogue, transposed)
        settings, across = self._pair_settings(x, weight, len(out), geometry), cdiv(geometry.width, 2)
        halo = int(settings["BLOCK_M"] % across != 0)
        strips = cdiv(len(out) * across, settings["BLOCK_M"] - 2 * halo)
        band = _band(strips, geometry.height, self.pair_warps, self.band)
        programs = strips * cdiv(geometry.height, band)
        sums = None
        if isinstance(epilogue, Moments):
            sums = out.new_empty((2 * programs, 2, len(weight)), dtype=torch.float64)
        tensors = {"bias": bias, "residual": residual, "out": out, "sums": sums}
        launch(
            pairs.pairs_kernel,
            (programs,),
            **settings,
            **tensors,
            band=band,
            halo=halo,
            source=int(geometry.source),
        )
        return sums

    def conv_backward(
        self,
        x: Operand,
        grad: Operand,
        weight: Tensor,
        grad_x: Tensor | None,
        geometry: Geometry,
        trained: bool,
    ) -> Tensor:
        if not _pairs_fit(weight):
            return super().conv_backward(x, grad, weight, grad_x, geometry, trained)
        settings = self._pair_settings(x, weight, len(x.data), geometry)
        if _padded_size(weight) > 64:  # more warps share the weights' gradients
            settings["num_warps"] = 4
        strips = cdiv(len(x.data) * cdiv(geometry.width, 2), settings["BLOCK_M"])
        band = _band(strips, geometry.height, self.pair_warps, self.band)
        programs = strips * cdiv(geometry.height, band)
        size = weight.numel() + len(weight) + 3 * weight.shape[1]
        parts = weight.new_empty((2 * programs, size), dtype=torch.float32)
        settings["SOURCE"] = int(geometry.source)
        tensors = {"grad": grad.data, "correction": grad.norm, "layer_output": grad.layer_output}
        launch(
            pairs.pairs_backward_kernel,
            (programs,),
            **settings,
            **tensors,
            grad_x=grad_x,
            parts=parts,
            band=band,
        )
        return parts.sum(0)


def _lacks_tensor_cores(x: Tensor) -> bool:
    """Whether a card multiplies x with plain instructions. The tile of `rows_weight_grad_kernel` then spills."""
    return x.is_cuda and x.dtype == torch.float32 and precision(x) != "tf32"


def _padded_size(weight: Tensor) -> int:
    """The 3x3 filters of a weight, as `pairs.py` pads it."""
    return block(weight.shape[0], 8) * block(weight.shape[1], 8) * block(weight.shape[2], 1)


def _pairs_fit(weight: Tensor) -> bool:
    """Whether a layer's weights, and their gradients, fit the registers of a program of `pairs.py`."""
    return _padded_size(weight) <= 256


def candidates(architecture: int) -> tuple[ConvPath, ...]:
    """The paths to try on an architecture such as 90, with the default first."""
    kilobytes = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(architecture, 99)
    default = RowTiles(shared_memory=1024 * kilobytes, asynchronous_products=90 <= architecture < 120)
    return default, replace(default, band=16, narrow_tile=(64, 4), pair_warps=1), CellTiles()
