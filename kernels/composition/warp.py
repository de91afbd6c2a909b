# mypy: disable-error-code="no-untyped-def"
"""Warping.

A tile is a run of pixels of one image, so that their taps mostly share cache lines. The loop goes over the
channels, with the 2x2 or 4x4 taps unrolled inside it: their places and weights are worked out once a pixel.
Every tap is clamped into the image, so no load needs a mask.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fastvp.kernels.launch import launch
from fastvp.kernels.matrix import cdiv, split, strided


@triton.jit
def _axis(position, flow, size, TAPS: tl.constexpr):
    """The index of each pixel's first tap along one axis, and the flow's fraction."""
    flow, reach = flow.to(tl.float32), size + TAPS + 0.0  # any further, every tap is the edge pixel
    flow = tl.where(flow > reach, reach, tl.where(flow < -reach, -reach, flow))
    whole = tl.floor(tl.where(flow == flow, flow, 0.0))
    return position + whole.to(tl.int32) - (TAPS // 2 - 1), flow - whole


@triton.jit
def _weight(fraction, TAP: tl.constexpr, TAPS: tl.constexpr):
    """A tap's linear or Catmull-Rom weight, and its derivative. The later taps mirror the earlier ones."""
    if 2 * TAP < TAPS:
        t, sign = fraction, 1.0
    else:
        t, sign = 1.0 - fraction, -1.0
    s = 1.0 - t
    if TAPS == 2:
        weight, slope = s, tl.full(t.shape, -1.0, tl.float32)
    elif TAP == 0 or TAP == 3:
        weight, slope = -0.5 * t * s * s, s * (t - 0.5 * s)
    else:
        weight, slope = 1.0 + t * t * (1.5 * t - 2.5), t * (4.5 * t - 5.0)
    return weight, sign * slope


@triton.jit
def _offset(index, size, stride):
    return tl.minimum(tl.maximum(index, 0), size - 1).to(tl.int64) * stride


@triton.jit
def _warp_kernel(
    x, x_b, x_c, x_y, x_x, flow, f_b, f_c, f_y, f_x, g, g_b, g_c, g_y, g_x, out, C, H, W,
    TAPS: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    """Write the warped image or, given its gradient `g`, the gradient of the flow. `out` is contiguous."""
    image, tile = split(tl.program_id(0), tl.cdiv(H * W, PIXELS))
    image, pixel = image.to(tl.int64), tile * PIXELS + tl.arange(0, PIXELS)
    present = pixel < H * W
    row, column = split(tl.minimum(pixel, H * W - 1), W)
    flow += image * f_b + row.to(tl.int64) * f_y + column.to(tl.int64) * f_x
    left, across = _axis(column, tl.load(flow), W, TAPS)
    top, down = _axis(row, tl.load(flow + f_c), H, TAPS)
    x += image * x_b
    if g is None:
        out += image * C * H * W + pixel
    else:
        out += image * 2 * H * W + pixel
        g += image * g_b + row.to(tl.int64) * g_y + column.to(tl.int64) * g_x
    zeros = tl.zeros((PIXELS,), tl.float32)
    by_x, by_y = zeros, zeros
    for _ in range(C):
        value, slope_x, slope_y = zeros, zeros, zeros
        for i in tl.static_range(TAPS):
            line, line_slope = zeros, zeros
            for j in tl.static_range(TAPS):
                tap = tl.load(x + _offset(top + i, H, x_y) + _offset(left + j, W, x_x)).to(tl.float32)
                weight, slope = _weight(across, j, TAPS)
                line, line_slope = line + weight * tap, line_slope + slope * tap
            weight, slope = _weight(down, i, TAPS)
            value += weight * line
            slope_x, slope_y = slope_x + weight * line_slope, slope_y + slope * line
        x += x_c
        if g is None:
            tl.store(out, value.to(out.dtype.element_ty), present)
            out += H * W
        else:
            incoming = tl.load(g).to(tl.float32)
            by_x, by_y = by_x + incoming * slope_x, by_y + incoming * slope_y
            g += g_c
    if g is not None:
        tl.store(out, by_x.to(out.dtype.element_ty), present)
        tl.store(out + H * W, by_y.to(out.dtype.element_ty), present)


@dataclass(frozen=True)
class Tiles:
    """A `WarpPath` with one choice of tile.

    Attributes:
        pixels: The pixels of a tile.
        warps: A program's warps.
    """

    pixels: int = 128
    warps: int = 4

    def _launch(self, images: Tensor, flow: Tensor, grad: Tensor | None, out: Tensor, taps: int) -> None:
        batch, channels, height, width = images.shape
        launch(
            _warp_kernel, (batch * cdiv(height * width, self.pixels),),
            *strided(images), *strided(flow), *strided(grad), out, channels, height, width,
            TAPS=taps, PIXELS=self.pixels, num_warps=self.warps, num_stages=1,
        )  # fmt: skip

    def forward(self, images: Tensor, flow: Tensor, out: Tensor, taps: int) -> None:
        """Fill the contiguous `out` with the warped images."""
        self._launch(images, flow, None, out, taps)

    def flow_gradient(self, grad: Tensor, images: Tensor, flow: Tensor, out: Tensor, taps: int) -> None:
        """Fill the contiguous `out` with the gradient of `flow`, given that of the warped images."""
        self._launch(images, flow, grad, out, taps)


def candidates(architecture: int) -> tuple[Tiles, ...]:
    """The tiles worth timing, with the default first. They use no shared memory, so they suit every card."""
    return Tiles(), Tiles(256, 4), Tiles(32, 1)
