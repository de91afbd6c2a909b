"""Where a crop lies in each frame of a clip."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastvp.data.frames import Size


@dataclass(frozen=True)
class Window:
    """A part of a clip."""

    corners: Sequence[tuple[int, int]]  # the top and left in each frame
    stride: int  # between frames, where the footage is long enough
    flipped: tuple[int, ...]  # axes of (T, C, H, W)

    def copy(self, frames: np.ndarray, out: np.ndarray) -> None:
        """Copy this part of `frames` into `out`, touching no other pixels."""
        height, width = out.shape[-2:]
        for frame, target, (top, left) in zip(frames, np.flip(out, self.flipped), self.corners, strict=True):
            target[...] = frame[:, top : top + height, left : left + width]


@dataclass(frozen=True)
class Cropping:
    """The arguments of `Clips.crops`."""

    size: Size
    seed: int
    moving: bool
    pan: int
    shake: float
    flip: bool
    reverse: bool

    def draw(self, index: int, epoch: int, length: int, frame: Size) -> Window:
        """The window of one clip in one epoch."""
        # Python promises the same `random()` for a seed in every release, which a resumed run relies on.
        uniform = random.Random(f"{self.seed}/{epoch}/{index}").random

        def between(low: int, high: int) -> int:
            return low + int(uniform() * (high - low + 1))

        def path(room: int, pan: int) -> list[int]:
            fastest = min(pan, room // max(1, length - 1))
            speed = between(-fastest, fastest)
            travel = speed * (length - 1)
            start = between(max(0, -travel), room - max(0, travel))
            return [start + speed * step for step in range(length)]

        def shaken(places: list[int], room: int) -> list[int]:
            return [min(max(place + between(-1, 1), 0), room) for place in places]

        rooms = frame[0] - self.size[0], frame[1] - self.size[1]
        pans = self.moving and uniform() < 0.5
        tops, lefts = (path(room, self.pan if pans else 0) for room in rooms)
        stride = between(1, 2) if pans else 1
        may_flip = {0: self.reverse, 2: self.flip, 3: self.flip}
        flipped = tuple(axis for axis, allowed in may_flip.items() if uniform() < 0.5 and allowed)
        if self.moving and uniform() < self.shake:
            tops, lefts = shaken(tops, rooms[0]), shaken(lefts, rooms[1])
        return Window(list(zip(tops, lefts, strict=True)), stride, flipped)
