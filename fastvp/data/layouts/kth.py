"""KTH: raw videos with their sequences file, folders of frames, or MMVP's hickle files."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastvp.data.arrays import array_video, unit_range
from fastvp.data.containers import open_arrays
from fastvp.data.filetypes import VIDEOS
from fastvp.data.layouts.footage import by_folder
from fastvp.data.lists import find_lists, lines
from fastvp.data.pictures import picture_video, sequences
from fastvp.data.source import Part, Request, Source, Video, some
from fastvp.data.videos import video_file

_NAME = re.compile(
    r"person(\d\d)_(boxing|handclapping|handwaving|jogging|running|walking)_d\d", re.IGNORECASE
)
_HICKLE = re.compile(r"(train|test)_data_gzip(_t=40)?\.hkl")


def find(request: Request) -> Source | None:
    if hickled := list(filter(None, map(_hickled, request.files))):
        return _from_hickle(request, hickled)
    videos: dict[str, Video] = {}
    for folder, files in by_folder(request.files).items():
        if (match := _NAME.match(folder.name)) and (
            numbered := max(sequences(files, request.options), key=len, default=None)
        ):
            videos[match[0].lower()] = picture_video(match[0].lower(), numbered, request.options, step=1)
    films = {
        match[0].lower(): file
        for file in request.files
        if file.suffix.lower() in VIDEOS
        and (match := _NAME.match(file.name))
        and match[0].lower() not in videos
    }
    if not videos and not films:
        return None
    source = Source("KTH", [])
    ranges = _sequences(request) if films else {}
    for name, file in films.items():
        videos[name] = replace(video_file(name, file, request.options), parts=ranges.get(name, [Part()]))
    if whole := [name for name in films if name not in ranges]:
        source.notes.append(
            f"no sequences file gives ranges for these videos, so they are used whole: {some(whole)}"
        )
    for name, video in sorted(videos.items()):
        person, action, _ = name.split("_")
        split = "train" if person <= "person16" else "test"
        stride = 3 if action in ("jogging", "running") else max(1, request.clip_length)
        parts = [replace(part, split=split, stride=stride) for part in video.parts]
        source.videos.append(replace(video, parts=parts, unit=person))
    return source


def _sequences(request: Request) -> dict[str, list[Part]]:
    """The ranges in which the person is in view. The file counts from 1 and includes both ends."""
    ranges = {}
    for file in find_lists(request, "sequences"):
        for line, where in lines(file):
            match = _NAME.search(line)
            if not match or "missing" in line:  # the file opens with some prose
                continue
            rest = re.sub("[\u2010-\u2015\u2212]", "-", line[match.end() :]).lower().replace("frames", "")
            pairs = [(int(first), int(last)) for first, last in re.findall(r"(\d+)\s*-\s*(\d+)", rest)]
            whole = pairs and len(re.findall(r"\d+", rest)) == 2 * len(pairs)
            if not whole or not all(1 <= first <= last for first, last in pairs):
                raise ValueError(f"{where}: expected ranges such as 'frames 1-95, 96-185', got {line!r}")
            ranges[match[0].lower()] = [Part(first - 1, last) for first, last in pairs]
    return ranges


def _hickled(file: Path) -> tuple[Path, str, bool] | None:
    match = _HICKLE.fullmatch(file.name)
    return match and (file, match[1], bool(match[2]))


def _from_hickle(request: Request, hickled: list[tuple[Path, str, bool]]) -> Source:
    # The `t=40` files hold the same frames, with the starts of 50-frame clips.
    wanted = request.clip_length > 30
    files = {split: file for file, split, long in sorted(hickled, key=lambda found: found[2] == wanted)}
    source = Source("KTH (MMVP's files)", [], as_bytes=not request.options.sets_values, in_time_order=True)
    for split, file in sorted(files.items()):
        arrays = [array for array in open_arrays(file).values() if len(array.shape) in (3, 4)]
        if len(arrays) != 1:
            raise ValueError(f"{file} should hold one array of frames, (n, 128, 128, 1)")
        axes = "THWC"[: len(arrays[0].shape)]
        convert = unit_range([(arrays[0], axes)], request.options, usual=(0, 255))
        video = array_video(request.name(file), arrays[0], axes, convert, Part())
        indices = file.with_name(file.name.replace("_data_", "_indices_"))
        if not indices.exists():
            raise FileNotFoundError(
                f"{file} needs {indices.name} beside it, which says where its clips start"
            )
        starts = sorted(
            int(start) for array in open_arrays(indices).values() for start in np.ravel(array[...])
        )
        if not starts or not 0 <= starts[0] <= starts[-1] < arrays[0].shape[0]:
            raise ValueError(
                f"{indices} does not hold clip starts within the {video.length:,} frames of {file.name}"
            )
        # The videos' ends are not stored. The last clip shows the length that the starts were chosen for.
        part = Part(split=split, starts=starts, limit=arrays[0].shape[0] - starts[-1])
        source.videos.append(replace(video, parts=[part]))
    return source
