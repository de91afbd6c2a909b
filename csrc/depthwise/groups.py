"""How a depthwise call is described to the CPU and CUDA stencils."""

import functools
from typing import NamedTuple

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
