"""From stored values to those of frames: their range, and the cells that are missing."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np

from fastvp.data.options import DataOptions
from fastvp.data.source import Frames, Gap, Unreadable, Video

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
        if values.dtype.kind != "u" or np.iinfo(values.dtype).max > white:
            low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
            if low < 0 or high > white:
                raise ValueError(
                    f"{name} holds values from {low:g} to {high:g}; set --value-range or --standardise"
                )
        return 0, white

    return convert(values, options, usual)


def with_mask(video: Video, options: DataOptions) -> Video:
    """The video, in which a frame is damaged if it lacks cells other than those that every frame lacks."""

    @cache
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
        clips = (
            part for part in video.parts if video.precut and part.start <= index < (part.stop or index + 1)
        )
        start, stop = next(((clip.start, clip.stop) for clip in clips), (0, None))
        return np.array_equal(missing, always_missing(start, stop, missing.shape))

    def read(start: int) -> Frames:
        index = start
        for frame in video.read(start):
            has_nan = isinstance(frame, np.ndarray) and frame.dtype != np.uint8 and np.isnan(frame.min())
            if has_nan and not is_usable(missing := np.isnan(frame), index):
                advice = (
                    ""
                    if missing.all()
                    else " in cells that other frames have; --mask-missing keeps such frames"
                )
                yield Unreadable(f"{video.name} holds NaN, infinite or missing values{advice}")
            else:
                yield frame
            index += not isinstance(frame, Gap)

    return replace(video, read=read)
