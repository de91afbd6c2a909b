"""The user's own videos, folders of frames and arrays."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fastvp.data.filetypes import MEDIA, PICTURES, TIFFS, VIDEOS, content_of
from fastvp.data.layouts.own_arrays import add_arrays
from fastvp.data.ordering import Series
from fastvp.data.pictures import animation, holds_several, picture_video, sequences
from fastvp.data.source import Request, Source, Video, some, split_named
from fastvp.data.stamps import family_of
from fastvp.data.videos import video_file


def by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return folders


def find(request: Request) -> Source:
    films = _films(request)
    pictures, stacks = _pictures(request, films)
    videos = [video_file(request.name(file), file, request.options) for file in films] + pictures
    source = Source("footage", videos)
    notes = source.notes
    add_arrays(request, source, stacks)
    used = {file for video in videos for file in video.files}
    if strays := [request.name(f) for f in request.files if f not in used and f.suffix.lower() in PICTURES]:
        notes.append(f"skipped pictures that are not part of a video: {some(strays)}")
    if not videos:
        raise ValueError(
            f"found no video, numbered frames or array of frames at {request.path}"
            + (f": {some(notes)}" if notes else "")
        )
    for i, video in enumerate(videos):
        if len(video.parts) > 1 and not video.precut:
            gaps = some([video.frame_name(part.start) for part in video.parts[1:]], 3)
            notes.append(f"{video.name}: no clip crosses the gap before {gaps}")
        folders = Path(request.name(video.files[0])).parts[:-1]  # train/, val/ and test/ are a split
        if split := next(filter(None, map(split_named, folders)), None):
            videos[i] = replace(video, parts=[replace(part, split=split) for part in video.parts])
    return source


def _films(request: Request) -> list[Path]:
    if request.files == [request.path] and request.path.suffix.lower() not in MEDIA - VIDEOS:
        return [] if content_of(request.path) else [request.path]  # a video, whatever its suffix
    return [file for file in request.files if file.suffix.lower() in VIDEOS]


def _pictures(request: Request, films: list[Path]) -> tuple[list[Video], list[Path]]:
    """The sequences of pictures and the animations as videos, and the TIFF stacks."""
    videos, several = [], []
    beside = by_folder(films)
    stems = {file.with_suffix(""): file for file in films}
    for folder, files in by_folder(request.files).items():
        found, whole = _sort_pictures(files, request)
        several += whole
        for series in found:
            name = request.name(folder)
            if len(found) > 1:
                name = request.name(next(iter(series.frames.values()))) + " onwards"
            video = picture_video(name, series, request.options)
            # Frames beside their video, or in a folder of its name, are the same footage: one split for both.
            twin = stems.get(folder) or (beside[folder][0] if len(beside.get(folder, ())) == 1 else None)
            videos.append(replace(video, unit=request.name(twin)) if twin else video)
    stacks = [file for file in several if file.suffix.lower() in TIFFS]
    animations = [file for file in several if file.suffix.lower() not in TIFFS]
    return videos + [animation(request.name(file), file, request.options) for file in animations], stacks


def _sort_pictures(files: list[Path], request: Request) -> tuple[list[Series[Path]], list[Path]]:
    """A folder's sequences, and its files of several pictures.

    Files of one family of names are all opened only if its first or last holds several.
    """
    families = defaultdict(list)
    for file in files:
        if file.suffix.lower() in PICTURES:
            families[family_of(file.name)].append(file)
    suspects = [family for family in families.values() if any(map(holds_several, {family[0], family[-1]}))]
    several = dict.fromkeys(file for family in suspects for file in family if holds_several(file))
    return sequences([file for file in files if file not in several], request.options), list(several)
