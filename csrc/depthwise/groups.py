"""How a depthwise call is described to the CPU and CUDA stencils."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Group(NamedTuple):
    """A run of channels under one filter size. A filter of no frames passes its channels through."""

    first: int
    channels: int
    frames: int
    height: int
    width: int
    #: Offsets into the flat parameters, or -1.
    weight: int
    bias: int

    @property
    def taps(self) -> int:
        return self.frames * self.height * self.width


class Steps(NamedTuple):
    """How the filters move along T, H and W. A strided call has one group, and no dilation."""

    dilation: int = 1
    #: The strides of a transposed convolution, and those of a plain one.
    up: tuple[int, ...] = (1, 1, 1)
    down: tuple[int, ...] = (1, 1, 1)

    def flat(self) -> list[int]:
        """The seven numbers, as an operator and the C++ library take them."""
        return [self.dilation, *self.up, *self.down]

    @staticmethod
    def from_flat(numbers: Sequence[int]) -> "Steps":
        return Steps(numbers[0], tuple(numbers[1:4]), tuple(numbers[4:]))

    @property
    def strided(self) -> bool:
        return max(*self.up, *self.down) > 1

    def transposed(self) -> "Steps":
        """The steps that give the input's gradient."""
        return Steps(self.dilation, self.down, self.up)


@functools.lru_cache(1024)
def layout(channels: int, filters: tuple[int, ...]) -> tuple[Group, ...]:
    """The groups that cover `channels`.

    `filters` has five numbers a weight: its channels, frames, height and width, and 1 if it has a bias. The
    flat parameters hold each weight, followed by its bias.
    """
    first, offset = channels - sum(filters[::5]), 0
    groups = [Group(0, first, 0, 0, 0, -1, -1)]
    for start in range(0, len(filters), 5):
        count, frames, height, width, biased = filters[start : start + 5]
        end = offset + count * frames * height * width
        groups.append(Group(first, count, frames, height, width, offset, end if biased else -1))
        first, offset = first + count, end + biased * count
    return tuple(group for group in groups if group.channels)


def sizes(x: Tensor) -> tuple[int, ...]:
    """(B, C, T, H, W), with one frame for a (B, C, H, W) tensor."""
    shape = tuple(x.shape)
    return shape if len(shape) == 5 else (*shape[:2], 1, *shape[2:])


def strides(x: Tensor) -> tuple[int, ...]:
    """The strides that go with `sizes`."""
    steps = x.stride()
    return steps if len(steps) == 5 else (*steps[:2], 0, *steps[2:])


def empty_in_order_of(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A dense tensor of `shape`, whose axes lie in memory in the order of those of `x`."""
    if x.shape == tuple(shape):
        return torch.empty_like(x)
    return torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype, device=x.device)
