"""What the narrow 3x3 convolution takes and offers, in Triton, C++ and PyTorch.

Weights have shape (C_out, C_in, frames, 3, 3) in both directions.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


def empty_channels_last(shape: Sequence[int], like: Tensor) -> Tensor:
    return like.new_empty((*shape[:-3], *shape[-2:], shape[-3])).movedim(-1, -3)


class Operand(NamedTuple):
    """Images, and a function of them that is applied as they load, before the zero padding.

    `norm` is float32 (3, C), holding mean, scale and shift. The value is
    `leaky_relu((data - mean) * scale + shift, slope)` or, with an anchor,
    `data + (anchor - mean) * scale + shift`: a gradient plus that of the anchor's batch moments.
    """

    data: Tensor
    norm: Tensor | None = None
    slope: float = 1.0
    anchor: Tensor | None = None

    @property
    def plain(self) -> bool:
        return self.norm is None and self.slope == 1


class Sampling(IntEnum):
    """How a tensor lies on the convolution's grid. Reading and writing one way are adjoint."""

    FULL = 0
    NEAREST = 1  # half size; read as 2x2 repeats, written as 2x2 sums
    STRIDED = 2  # half size; read with zeros between, written from the even rows and columns


class Geometry(NamedTuple):
    """A stride-1 convolution on a grid of height x width, over images stacked as (clips, frames, rows)."""

    height: int
    width: int
    source: Sampling = Sampling.FULL
    target: Sampling = Sampling.FULL
    taps: int = 1  # the filter's length in time
    time_padding: int = 0
    frames: int = 1
    rows: int = 1

    @property
    def target_frames(self) -> int:
        return self.frames + 2 * self.time_padding - self.taps + 1

    def size(self, sampling: Sampling) -> tuple[int, int]:
        if sampling == Sampling.FULL:
            return self.height, self.width
        return (self.height + 1) // 2, (self.width + 1) // 2

    def transposed(self) -> "Geometry":
        """The geometry of the input's gradient."""
        return self._replace(
            source=self.target,
            target=self.source,
            time_padding=self.taps - 1 - self.time_padding,
            frames=self.target_frames,
        )


class Epilogue(NamedTuple):
    """What follows y = convolution + bias. It is one of:

    - `leaky_relu(y, slope)`.
    - `alpha * y + beta * residual + shortcut`, where the shortcut is optional.
    - y times the derivative of the function of `gate`, with no bias. If the gate has a norm, `conv` returns
      (2, C): the gradients of its shift and its scale.
    - y plus an optional residual, with `moments`. `conv` returns the output's mean and biased variance.
    """

    bias: Tensor | None = None
    alpha: float = 1.0
    slope: float = 1.0
    residual: Tensor | None = None
    beta: float = 1.0
    shortcut: Tensor | None = None
    gate: Operand | None = None
    moments: bool = False

    @property
    def reduces(self) -> bool:
        return self.moments or (self.gate is not None and self.gate.norm is not None)

    def finish(self, partial: Tensor, out: Tensor) -> Tensor:
        """What `conv` returns, from the float64 sums (parts, 2, C) that a kernel leaves."""
        sums = partial.sum(0)
        if self.moments:
            sums /= out.numel() // out.shape[1]
            sums[1].addcmul_(sums[0], sums[0], value=-1).clamp_(min=0)
        return sums.to(torch.float32)


class ConvPath(Protocol):
    """The convolution, over stacks of images of shape (N, C, H, W)."""

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """A tensor of shape (..., C, H, W) in the layout that this path works in."""

    def conform(self, x: Tensor) -> Tensor:
        """x, copied only if its strides can't be used."""

    def conv(
        self,
        x: Operand,
        weight: Tensor,
        out: Tensor,
        geometry: Geometry,
        transposed: bool,
        epilogue: Epilogue,
    ) -> Tensor | None:
        """Fill `out`. Returns the sums that the epilogue asks for."""

    def weight_grad(
        self, x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The float32 gradients of the weight and the bias."""
