"""Human3.6M as frames named `<prefix>_<6 digits>.jpg`, of which a clip takes every fifth."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fastvp.data.lists import rows, split_lists
from fastvp.data.ordering import Series
from fastvp.data.pictures import picture_video
from fastvp.data.source import Request, Source, Video

_FRAME = re.compile(r"(.+)_(\d{6})\.(?:jpe?g|png)", re.IGNORECASE)
_SUBJECT = re.compile(
    r"S(1|5|6|7|8|9|11)_[A-Za-z][^.]*[._](54138969|55011271|58860488|60457274)$"
)  # its cameras
_STEP = 5
_CLIP = 8  # frames, which a line stands for even where its end comes sooner

Numbered = dict[int, Path]
Lines = list[tuple[str, int, int]]  # split, start and end


def find(request: Request) -> Source | None:
    frames: dict[str, Numbered] = defaultdict(dict)
    for file in request.files:
        if match := _FRAME.fullmatch(file.name):
            frames[match[1]][int(match[2])] = file
    by_name = any(map(_SUBJECT.match, frames))
    if not by_name and not (frames and (request.path / "images").is_dir()):
        return None
    listed: dict[str, Lines] = defaultdict(list)
    try:
        for split, file in split_lists(request).items():
            for parts, (start, end) in rows(file, "prefix,start,end"):
                listed[parts[-1].removesuffix("_")].append((split, start, end))
    except ValueError:
        if by_name:
            raise
        return None  # the user's own frames, with lists for some other program
    if not by_name and not listed.keys() & frames.keys():
        return None

    source = Source("Human3.6M", [])
    if not listed:
        source.notes.append(
            "no train.txt or test.txt was found, so subjects 9 and 11 test and the others train"
        )
        for prefix, numbered in frames.items():
            first = min(numbered)
            video = _video(
                request, prefix, {n: numbered[n] for n in sorted(numbered) if (n - first) % _STEP == 0}
            )
            split = "test" if prefix.startswith(("S9_", "S11_")) else "train"
            source.videos.append(replace(video, parts=[replace(part, split=split) for part in video.parts]))
        return source
    absent = []
    for prefix in sorted(listed):
        numbered = frames.get(prefix, {})
        phases: dict[int, Lines] = defaultdict(list)
        for line in listed[prefix]:
            if all(line[1] + _STEP * i in numbered for i in range(_CLIP)):
                phases[line[1] % _STEP].append(line)
            else:
                absent.append(f"{prefix}_{line[1]:06d}")
        source.videos += [_listed(request, prefix, numbered, phases[phase]) for phase in sorted(phases)]
    if absent:
        source.notes.append(f"skipped {len(absent):,} listed clips that lack frames, such as {absent[0]}")
    return source


def _video(request: Request, prefix: str, numbered: Numbered) -> Video:
    """The four cameras of one take, whose numbers follow the dot, stay in one split."""
    return replace(
        picture_video(prefix, Series(numbered), request.options, _STEP), unit=prefix.partition(".")[0]
    )


def _listed(request: Request, prefix: str, numbered: Numbered, lines: Lines) -> Video:
    stop = max(numbered) + 1
    wanted = {n for _, a, b in lines for n in range(a, min(stop, max(b + 1, a + _STEP * _CLIP)), _STEP)}
    numbers = sorted(wanted & numbered.keys())
    positions = {number: i for i, number in enumerate(numbers)}
    video = _video(request, prefix, {number: numbered[number] for number in numbers})
    starts = defaultdict(list)
    for split, start, _ in sorted(lines):
        starts[split].append(positions[start])
    parts = [
        replace(part, split=split, starts=inside)
        for split in starts
        for part in video.parts
        if (inside := [start for start in starts[split] if part.start <= start < (part.stop or 0)])
    ]
    return replace(video, parts=parts)
