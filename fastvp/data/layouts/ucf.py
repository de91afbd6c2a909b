"""UCF Sports, as downloaded or as STRPM extracted it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fastvp.data.filetypes import PICTURES, VIDEOS
from fastvp.data.layouts.footage import by_folder
from fastvp.data.lists import rows, split_lists
from fastvp.data.ordering import Series
from fastvp.data.pictures import picture_video, sequences
from fastvp.data.source import Part, Request, Source, Video, some
from fastvp.data.videos import video_file

_ACTIONS = {
    "diving-side": "diving",
    "golf-swing-back": "golf",
    "golf-swing-front": "golf",
    "golf-swing-side": "golf",
    "kicking-front": "kicking",
    "kicking-side": "kicking",
    "lifting": "lifting",
    "riding-horse": "riding",
    "run-side": "running",
    "skateboarding-front": "skateboarding",
    "swing-bench": "swing-bench",
    "swing-sideangle": "swing-side",
    "walk-front": "walking",
}


def _action(folder: Path) -> Path | None:
    """The action folder of `<Action>/<NNN>`, or of an `<Action>` that holds frames itself."""
    action = folder.parent if folder.name.isdigit() else folder
    return action if action.name.casefold() in _ACTIONS else None


def find(request: Request) -> Source | None:
    folders = by_folder(file for file in request.files if file.suffix.lower() in PICTURES | VIDEOS)
    actions = {folder: action for folder in folders if (action := _action(folder))}
    others = [folder for folder in folders if folder not in actions and not _action(folder.parent)]
    if len(actions) <= len(others) or not request.path.is_dir():
        return None
    if not any(
        file.suffix.lower() in (".avi", ".jpg", ".png") for folder in actions for file in folders[folder]
    ):
        return None  # the user's own files, in folders that happen to have an action's name
    source = Source("UCF Sports", [])
    numbers: dict[str, Series[Path]] = {}
    for folder, action in actions.items():
        name = folder.relative_to(action.parent).as_posix()
        films = [file for file in folders[folder] if file.suffix.lower() in VIDEOS]
        if folder == action and films:
            return None  # the user's own videos, in a folder that happens to have an action's name
        if numbered := max(sequences(folders[folder], request.options), key=len, default=None):
            video = picture_video(name, numbered, request.options)
            numbers[name] = numbered
        elif films:
            video = video_file(name, films[0], request.options)
        else:
            source.notes.append(f"skipped {name}: it has no video or numbered frames")
            continue
        source.videos.append(replace(video, stratum=_ACTIONS[action.name.casefold()]))
    if others:
        source.notes.append(f"skipped folders outside the actions: {some([*map(request.name, others)])}")
    if request.options.split == "official":
        _follow_lists(request, source, numbers)
    elif any(file.suffix.lower() == ".png" for video in source.videos for file in video.files[:1]):
        source.notes.append("STRPM's lists test on frames that they train on, so they need --split official")
    return source


def _follow_lists(request: Request, source: Source, numbers: dict[str, Series[Path]]) -> None:
    """Give each video the clips that STRPM's lists name. Their paths count by the last two parts."""
    listed: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for split, file in split_lists(request).items():
        for parts, (start,) in rows(file, "folder,start"):
            listed["/".join(parts[-2:] if parts[-1].isdigit() else parts[-1:]).casefold()][split].append(
                start
            )
    if not listed:
        return
    total = sum(len(starts) for splits in listed.values() for starts in splits.values())
    source.videos = [
        _listed(video, numbers.get(video.name), listed.get(video.name.casefold(), {}))
        for video in source.videos
    ]
    found = sum(len(part.starts or ()) for video in source.videos for part in video.parts if part.start == 0)
    if not found:
        raise ValueError(f"the lists name no frames under {request.path}; they name {some(list(listed), 3)}")
    if found < total:
        source.notes.append(
            f"skipped {total - found:,} of the {total:,} listed clips, whose frames are not here"
        )
    source.notes.append(
        "STRPM's lists test on frames that they train on: use these scores only beside STRPM's"
    )


def _listed(video: Video, numbered: Series[Path] | None, splits: dict[str, list[int]]) -> Video:
    positions = {number: i for i, number in enumerate(numbered.frames if numbered else ())}
    parts: list[Part] = []
    for split, firsts in splits.items():
        starts = sorted(positions[n] for n in firsts if n in positions) if numbered else sorted(firsts)
        parts += [replace(part, split=split, starts=starts) for part in video.parts if starts]
    return replace(video, parts=parts)
