"""The user's own arrays: videos, sets of clips, or a frame each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fastvp.data.arrays import (
    Oriented,
    array_video,
    choose_arrays,
    converters,
    dates_of,
    is_one_frame,
    joined_video,
    sequences_of,
    series_video,
)
from fastvp.data.axes import find_axes
from fastvp.data.containers import open_arrays
from fastvp.data.filetypes import ARRAYS, MEDIA, SIDE_ARRAYS, VIDEOS, content_of
from fastvp.data.ordering import Series, in_order
from fastvp.data.source import Part, Request, Source, Unreadable, Video, some, split_named
from fastvp.data.splits import SHORTEST
from fastvp.data.values import Convert

_Frame = tuple[Oriented, Convert]


def add_arrays(request: Request, source: Source, stacks: list[Path]) -> None:
    """Add the arrays under the path, and the TIFF `stacks`, to the videos that were found.

    Single frames, tensors, MATLAB files and files of unknown suffix are often labels or weights. They are read
    only where there is no other footage.
    """
    usual = [file for file in request.files if file.suffix.lower() in ARRAYS] + stacks
    notes: list[str] = []
    found = _oriented(request, usual, notes, strict=not source.videos, flat=False)
    arrays = [oriented for oriented in found if not is_one_frame(*oriented)]
    aside = [file for file in request.files if file.suffix.lower() in SIDE_ARRAYS]
    if not arrays and not source.videos:
        others = [
            file for file in request.files if (file.suffix.lower() not in MEDIA - VIDEOS) and content_of(file)
        ]
        notes = []
        arrays = _oriented(request, usual + aside + others, notes, strict=True, flat=True)
    elif unused := aside + [array.file for array, axes in found if is_one_frame(array, axes)]:
        notes.append(
            f"skipped {some([*map(request.name, unused)], 3)} beside other footage; to read such files, give their path"
        )
    source.notes += notes
    if not arrays:
        return
    source.kind = "footage" if source.videos else "arrays"
    source.takes_array_options = True
    frames: list[_Frame] = []
    pieces = defaultdict(list)
    for oriented, convert in zip(arrays, converters(arrays, request.options), strict=True):
        array, axes = oriented
        if is_one_frame(array, axes):
            frames.append((oriented, convert))
        elif "N" not in axes and 0 < len(dates_of(array, axes)) < SHORTEST:  # such as a day of four forecasts
            pieces[array.file.parent, array.key, convert].append(oriented)
        else:
            source.videos.append(_video(request, oriented, convert))
    for (folder, key, convert), short in pieces.items():
        short.sort(key=lambda oriented: dates_of(*oriented))
        source.videos.append(joined_video(f"{request.name(folder)}[{key}]", short, convert, Part()))
    used = set()
    for name, series in _series(request, frames):
        source.videos.append(series_video(name, series))
        used |= {oriented for oriented, _ in series.frames.values()}
    if strays := [oriented[0] for oriented, _ in frames if oriented not in used]:
        source.notes.append(f"skipped single frames that are not part of a sequence: {some(strays)}")


def _oriented(
    request: Request, files: Sequence[Path], notes: list[str], strict: bool, flat: bool
) -> list[Oriented]:
    """The arrays of frames in some files. If `strict`, one that needs an option is an error, and else a note."""
    options, found = request.options, []
    for file in files:
        try:
            chosen = choose_arrays(file, options.array_key, flat)
            several = len(files) > 1 or len(chosen) > 1
            found += [(array, find_axes(array, request.channels, options.axes, several)) for array in chosen]
        except ValueError as error:
            if strict and not isinstance(error, Unreadable):
                raise
            notes.append(f"skipped {Unreadable(error).within(request.name(file))}")
    return found


def _video(request: Request, oriented: Oriented, convert: Convert) -> Video:
    array, axes = oriented
    name = request.name(array.file) + (f"[{array.key}]" if array.key else "")
    in_folder = array.file != request.path
    split = split_named(array.key) or (split_named(array.file.stem) if in_folder else None)
    video = array_video(name, array, axes, convert, Part(split=split))
    if array.key == "input_raw_data" and (clips := sequences_of(open_arrays(array.file))):
        words = re.findall("[A-Za-z]+", array.file.stem) if in_folder else []  # moving-mnist-train.npz
        split = next(filter(None, map(split_named, words)), None)
        return replace(video, parts=[replace(clip, split=split) for clip in clips], precut=True)
    return video


def _series(request: Request, frames: list[_Frame]) -> Iterator[tuple[str, Series[_Frame]]]:
    """The sequences, by name, that single frames form within a file, or else within a folder."""
    by_file = defaultdict(list)
    by_place: dict[Path, list[tuple[str, _Frame]]] = defaultdict(list)
    for frame in frames:
        by_file[frame[0][0].file].append(frame)
    for file, inside in by_file.items():
        if len(inside) > 1:
            by_place[file] += [(frame[0][0].key.replace("/", "_"), frame) for frame in inside]
        else:
            by_place[file.parent].append(
                (file.stem if file.suffix.lower() in MEDIA else file.name, inside[0])
            )
    for place, named in by_place.items():
        found = _by_own_times([frame for _, frame in named]) or in_order(named, request.options.frame_order)
        for series in found:
            (first, _), _ = next(iter(series.frames.values()))
            name = (
                request.name(place)
                if len(found) == 1
                else f"{request.name(first.file.parent / str(first))} onwards"
            )
            yield name, series


def _by_own_times(frames: list[_Frame]) -> list[Series[_Frame]]:
    """One sequence, if the frames are of one variable and each holds a date of its own."""
    arrays = [array for (array, _), _ in frames]
    times = [float(array.times[0]) for array in arrays if array.dated and array.times is not None]
    if len(frames) < 2 or len(set(times)) < len(frames) or len({array.key for array in arrays}) > 1:
        return []
    return [Series(dict(sorted(zip(times, frames, strict=True))), timed=True)]
