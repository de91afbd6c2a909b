"""From stored values to those of frames: their range, and the cells that are missing."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np

from fastvp.data.options import DataOptions
from fastvp.data.source import Frames, Gap, Part, Unreadable, Video

_ADVICE = " in cells that other frames have; --mask-missing keeps such frames"

Range = tuple[float, float]
Convert = Callable[[np.ndarray], np.ndarray]


def convert(values: np.ndarray, options: DataOptions, usual: Callable[[], Range]) -> np.ndarray:
    """Bytes as they are, a field as float32, and anything else as float32 in 0..1. Infinity becomes NaN.

    `usual` gives the values that stand for 0 and 1, where the options don't say.
    """
    if values.dtype.kind == "f" and np.isinf(values).any():
        values = np.where(np.isinf(values), np.nan, values)
    if options.is_field:
        return values.astype(np.float32)
    low, high = options.value_range or usual()
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    return ((values.astype(np.float32) - low) / (high - low)).clip(0, 1)


def convert_picture(values: np.ndarray, white: float, options: DataOptions, name: object) -> np.ndarray:
    """`convert` for a format that says which value is white."""

    def usual() -> Range:
        if values.dtype.kind != "u" or 256**values.itemsize - 1 > white:
            low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
            if low < 0 or high > white:
                raise ValueError(
                    f"{name} holds values from {low:g} to {high:g}; set --value-range or --standardise"
                )
        return 0, white

    return convert(values, options, usual)


def depth_of(dtype: np.dtype) -> int:
    """`Video.depth` of values that are stored so."""
    return 32 if dtype.kind == "f" else 8 if dtype.itemsize == 1 else 16


def with_mask(video: Video, options: DataOptions) -> Video:
    """The video, in which a frame is damaged if it lacks cells other than those that every frame lacks."""

    @lru_cache(maxsize=4)
    def always_missing(start: int, stop: int | None, shape: tuple[int, ...]) -> np.ndarray:
        mask = np.ones(shape, bool)
        for frame in islice((f for f in video.read(start) if not isinstance(f, Gap)), stop and stop - start):
            if isinstance(frame, np.ndarray) and frame.shape == shape:
                mask &= np.isnan(frame)
                if not mask.any():
                    break
        return mask

    def is_usable(missing: np.ndarray, index: int) -> bool:
        if missing.all() or options.mask_missing:
            return not missing.all()
        clip = Part()
        if video.precut:
            clip = video.parts[bisect_right(video.parts, index, key=lambda part: part.start) - 1]
        return np.array_equal(missing, always_missing(clip.start, clip.stop, missing.shape))

    def read(start: int) -> Frames:
        index = start
        for frame in video.read(start):
            if isinstance(frame, np.ndarray) and frame.itemsize > 1 and math.isnan(frame.min()):
                missing = np.isnan(frame)
                if not is_usable(missing, index):
                    frame = Unreadable(
                        f"{video.name} holds NaN, infinite or missing values{'' if missing.all() else _ADVICE}"
                    )
            yield frame
            index += not isinstance(frame, Gap)

    return replace(video, read=read)
