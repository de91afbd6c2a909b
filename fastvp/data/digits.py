"""Moving MNIST's clips, drawn from the digits as they are asked for."""

import math

import numpy as np

from fastvp.data.clips import Clips
from fastvp.data.frames import conform
from fastvp.data.options import DataOptions
from fastvp.data.source import SPLITS

CANVAS = 64
_SPEED = 0.1  # of the free span, each step

Shape = tuple[int, int, int, int]  # of a clip: T, C, H and W


class DrawnClips(Clips):
    """Two bouncing digits. Only training clips change with the epoch."""

    def __init__(
        self, digits: np.ndarray, count: int, shape: Shape, split: str, options: DataOptions
    ) -> None:
        length, channels, height, width = shape
        super().__init__(count, length, channels, [(height, width)], np.dtype(np.uint8))
        self._digits = digits
        self._split = split
        self._seed = options.split_seed
        self._stride = options.frame_stride

    def _read(self, clip: np.ndarray, index: int, epoch: int) -> None:
        key = [self._seed, SPLITS.index(self._split), epoch if self._split == "train" else 0, index]
        random = np.random.default_rng(key)
        canvas = np.zeros((len(clip), 1, CANVAS, CANVAS), np.uint8)
        for digit in self._digits[random.integers(len(self._digits), size=2)]:
            side = len(digit)
            y, x, turn = random.random(3).tolist()
            steps, span = len(clip) * self._stride, CANVAS - side
            tops = _bounce(y, _SPEED * math.sin(turn * math.tau), steps, span)[:: self._stride]
            lefts = _bounce(x, _SPEED * math.cos(turn * math.tau), steps, span)[:: self._stride]
            for frame, top, left in zip(canvas, tops, lefts, strict=True):
                patch = frame[0, top : top + side, left : left + side]
                np.maximum(patch, digit, out=patch)
        channels, height, width = clip.shape[1:]
        clip[...] = [conform(frame, channels, (height, width), "Moving MNIST") for frame in canvas]


def _bounce(position: float, velocity: float, steps: int, span: int) -> list[int]:
    pixels = []
    for _ in range(steps):
        position += velocity
        if not 0 < position < 1:
            position, velocity = float(position >= 1), -velocity
        pixels.append(int(position * span))
    return pixels


def drawn_splits(digits: np.ndarray, shape: Shape, options: DataOptions, with_test: bool) -> dict[str, Clips]:
    """10,000 fresh training clips an epoch, and fixed clips of digits that training never sees."""
    held = min(1000, max(1, len(digits) // 20))
    splits: dict[str, Clips] = {
        "train": DrawnClips(digits[: -2 * held], 10_000, shape, "train", options),
        "val": DrawnClips(digits[-held:], held, shape, "val", options),
    }
    if with_test:
        splits["test"] = DrawnClips(digits[-2 * held : -held], held, shape, "test", options)
    return splits
