"""Arrays as videos: which array, in what order of time, over what range."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import numpy as np

from fastvp.data.containers import open_arrays
from fastvp.data.containers.array import Array, reading
from fastvp.data.options import DataOptions
from fastvp.data.ordering import Series, stretches
from fastvp.data.source import Frames, Part, Unreadable, Video, some, split_named
from fastvp.data.values import Convert, Range, convert, convert_picture, depth_of

_BLOCK = 1 << 21  # values read at a time
_SLACK = 0.01  # of a range, for the overshoot of resampling

Oriented = tuple[Array, str]  # with its axis order


def choose_arrays(file: Path, key: str | None, flat: bool = False) -> list[Array]:
    """The one array of frames in a file; or all of them, if they are numbered or named as splits.

    With `flat`, arrays of two axes will do where there is none of more.
    """
    every = open_arrays(file)
    deep = {name: array for name, array in every.items() if len(array.shape) >= 3}
    planes = {name: a for name, a in every.items() if flat and len(a.shape) == 2 and min(a.shape) > 1}
    arrays = deep or planes
    if not arrays:
        raise Unreadable(f"{file.name} holds no numeric array of three or more axes")
    if key is not None and "" not in arrays:
        key = key.strip("/")
        for candidates in (deep, planes):
            chosen = [
                a
                for name, a in candidates.items()
                if name == key or fnmatchcase(name, key) or name.startswith(f"{key}/")
            ]
            if chosen:
                return chosen
        raise ValueError(f"--array-key {key} matches nothing in {file}, which holds {some(list(arrays))}")
    if sequences_of(every):
        return [every["input_raw_data"]]
    if len({re.sub(r"\d+", "", name) for name in arrays}) > 1 and not all(map(split_named, arrays)):
        raise ValueError(f"{file} holds several arrays ({some(list(arrays))}); choose with --array-key")
    if len(arrays) > 1 and any(array.labels for array in arrays.values()) and all(map(_is_variable, arrays)):
        raise ValueError(f"{file} holds several variables ({some(list(arrays))}); choose with --array-key")
    return list(arrays.values())


def _is_variable(name: str) -> bool:
    """Whether a number in this name is part of a quantity's, as in z500 or band_13, and does not count videos."""
    return not (
        split_named(name) or re.fullmatch(r"(video|clip|seq|sequence|sample|run|frame)?[-_/\d]*", name)
    )


def sequences_of(arrays: dict[str, Array]) -> list[Part]:
    """The sequences of a file in PredRNN's form, or none. `clips` has each input's and target's start and length."""
    frames, clips = arrays.get("input_raw_data"), arrays.get("clips")
    if not frames or not clips or clips.shape[::2] != (2, 2) or len(clips.shape) != 3:
        return []
    (starts, lengths), (next_starts, next_lengths) = clips[:, :, :].astype(np.int64).transpose(0, 2, 1)
    stops = next_starts + next_lengths
    if (
        (starts + lengths != next_starts) | (starts < 0) | (stops <= starts) | (stops > frames.shape[0])
    ).any():
        raise ValueError(f"{clips} lists targets that do not follow their inputs within {frames}")
    return [Part(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def _sizes(array: Array, axes: str) -> dict[str, int]:
    return dict.fromkeys("NTC", 1) | dict(zip(axes, array.shape, strict=True))


def is_one_frame(array: Array, axes: str) -> bool:
    sizes = _sizes(array, axes)
    return sizes["N"] == sizes["T"] == 1


def _blocks(
    array: Array, axes: str, start: int = 0, order: Sequence[int] | None = None
) -> Iterator[np.ndarray]:
    """Frames (n, C, H, W) from `start` on, clip after clip, in blocks of bounded size.

    `order` lists the places along T in the order of their times, if they are not stored in it.
    """
    if 0 in array.shape:
        return
    clips, length, *frame = (_sizes(array, axes)[axis] for axis in "NTCHW")
    frames_at_once = 1 if order else max(1, _BLOCK // math.prod(frame))
    clips_at_once = max(1, frames_at_once // length)
    permutation = sorted(range(len(axes)), key=lambda i: "1NTCHW".index(axes[i]))
    with reading(array.file), array.open() as fetch:
        for n in range(start // length, clips, clips_at_once):
            for t in range(0, length, frames_at_once):
                skip = max(0, start - n * length - t)
                if skip < frames_at_once:
                    first = order[t] if order else t
                    where = {"N": slice(n, n + clips_at_once), "T": slice(first, first + frames_at_once)}
                    block = fetch(tuple(where.get(axis, slice(None)) for axis in axes))
                    yield block.transpose(permutation).reshape(-1, *frame)[skip:]


def _timeline(array: Array, axes: str) -> tuple[list[int] | None, list[float]]:
    """The places along T in order of time, unless they are stored so, and their times, if the file has any."""
    labelled = "T" in axes and array.labels[axes.index("T") :].startswith("T")
    if not labelled or array.times is None or (len(array.times) > 1 and np.ptp(array.times) == 0):
        return None, []
    times = np.nan_to_num(array.times, nan=-np.inf)
    if (np.diff(array.times) < 0).any() and len(np.unique(times)) == len(times):
        return times.argsort().tolist(), np.sort(times).tolist()
    return None, times.tolist()


def dates_of(array: Array, axes: str) -> list[float]:
    """The time of each frame as it is read, in seconds since 1970; or none."""
    return _timeline(array, axes)[1] if array.dated else []


def array_video(name: str, array: Array, axes: str, convert: Convert, like: Part) -> Video:
    """An array as a video, with a part like `like` for each clip and each stretch between gaps in time."""
    sizes = _sizes(array, axes)
    clips, length = sizes["N"], sizes["T"]
    order, times = _timeline(array, axes)
    unbroken = stretches(times, timed=True) if times else [Part(0, length)]

    def read(start: int) -> Frames:
        for block in _blocks(array, axes, start, order):
            yield from convert(block)

    parts = [
        replace(like, start=n * length + part.start, stop=n * length + (part.stop or 0))
        for n in range(clips)
        for part in unbroken
    ]
    return Video(
        name,
        [array.file],
        read,
        clips * length,
        parts,
        precut=clips > 1,
        depth=partial(depth_of, array.dtype),
    )


def joined_video(name: str, arrays: Sequence[Oriented], convert: Convert, like: Part) -> Video:
    """Arrays of one clip each, end to end, with a part like `like` for each stretch between gaps in their dates."""
    videos = [array_video(name, array, axes, convert, like) for array, axes in arrays]

    def read(start: int) -> Frames:
        for video in videos:
            if start < (video.length or 0):
                yield from video.read(max(0, start))
            start -= video.length or 0

    length = sum(video.length or 0 for video in videos)
    dates = [date for oriented in arrays for date in dates_of(*oriented)]
    unbroken = stretches(dates, timed=True) if len(dates) == length else [Part(0, length)]
    parts = [replace(like, start=part.start, stop=part.stop) for part in unbroken]
    return Video(name, [array.file for array, _ in arrays], read, length, parts, depth=videos[0].depth)


def series_video(name: str, series: Series[tuple[Oriented, Convert]]) -> Video:
    """Arrays of one frame each as a video."""
    frames = list(series.frames.values())

    def read(start: int) -> Frames:
        for (array, axes), to_range in frames[start:]:
            try:
                (block,) = _blocks(array, axes)
            except Unreadable as error:
                yield error
            else:
                yield to_range(block)[0]

    (first, _), _ = frames[0]
    files = list(dict.fromkeys(array.file for (array, _), _ in frames))
    return Video(name, files, read, len(frames), series.parts(), depth=partial(depth_of, first.dtype))


def converters(arrays: Sequence[Oriented], options: DataOptions) -> list[Convert]:
    """For each array, what brings it to a frame's range: its format's white, or else `unit_range` of them all."""
    shared = unit_range([(array, axes) for array, axes in arrays if array.white is None], options)
    return [
        shared
        if array.white is None
        else partial(convert_picture, white=array.white, options=options, name=array)
        for array, _ in arrays
    ]


def unit_range(arrays: Sequence[Oriented], options: DataOptions, usual: Range | None = None) -> Convert:
    """What brings these arrays to a frame's range. They are scanned once, on first use.

    Without `--value-range` or `--standardise`, the values must be plainly 0..1 or 8-bit, or lie in `usual`.
    """

    @cache
    def find() -> Range:
        eight_bit = all(array.dtype == np.uint8 for array, _ in arrays)
        low, high, whole = math.inf, -math.inf, True
        for array, axes in arrays:
            try:
                for block in _blocks(array, axes):
                    block = block[np.isfinite(block)] if block.dtype.kind == "f" else block
                    if block.size:
                        low, high = min(low, float(block.min())), max(high, float(block.max()))
                        whole = whole and (block.dtype.kind != "f" or bool((block == np.rint(block)).all()))
                    if high > 1 and eight_bit:
                        return 0, 255
            except Unreadable:
                continue  # named when its frames are read
        if eight_bit:
            candidates = [] if high == 1 else [(0.0, 255.0)]
        elif usual:
            candidates = [(0, 1), usual]
        else:
            candidates = [(0, 1), (0, 255)] if whole and high > 127 else [(0, 1)]
        for bottom, top in candidates:
            if bottom - _SLACK <= low and high <= top + _SLACK:
                return bottom, top
        raise ValueError(
            f"the range of {some([array for array, _ in arrays], 2)} is ambiguous: the values run from "
            f"{low:g} to {high:g}. Set --value-range LOW,HIGH to the values that stand for 0 and 1, or "
            "--standardise for a physical field"
        )

    return partial(convert, options=options, usual=find)
