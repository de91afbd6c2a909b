"""The words in which a data set describes itself."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fastvp.data.options import DataOptions
from fastvp.data.source import Source, Video, some
from fastvp.data.splits import Run, frames_needed
from fastvp.data.store import Store

_MOST_NAMED = 20
_DIM = 0.07  # above what 12 bits reach in a file of 16


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _longest(run: Run) -> int:
    return min(len(run), run.part.limit or len(run))


def split_line(split: str, runs: list[Run], clips: int, by_time: bool) -> str:
    line = f"{split}: {_count(clips, 'clip')}"
    if not runs:
        return line
    precut = runs[0].video.precut
    where = some(list(dict.fromkeys(run.video.name for run in runs)), 1 if precut else 3)
    videos = len({run.unit if run.video.precut else run.video.name for run in runs})
    if by_time and videos == 1 and not precut:
        where += f", frames {runs[0].start} to {runs[-1].stop - 1}"
    return f"{line} from {_count(videos, 'video')}, {_count(sum(map(len, runs)), 'frame')} ({where})"


def breaks_line(what: str, frames: np.ndarray, store: Store, videos: Sequence[Video]) -> list[str]:
    """A line that says where the store's `frames`, which each follow a gap or a cut, lie; or none."""
    places = [
        f"{videos[video].name} frame {frame - store.origins[video]:,}"
        for frame, video in ((frame, store.video_of(frame)) for frame in frames.tolist())
    ]
    return [f"no clip crosses {_count(len(places), what)}, before {some(places, 3)}"] if places else []


def value_lines(store: Store, source: Source, options: DataOptions) -> list[str]:
    """What a user should know about the stored values."""
    lines = []
    if store.masked:
        lines.append("cells without data are masked: filled, and left out of the loss and the scores")
    if hdr := [
        f"{video.name} ({name})" for video, name in zip(source.videos, store.hdr, strict=True) if name
    ]:
        lines.append(f"HDR, read as it is coded and not tone-mapped: {some(hdr, 3)}")
    if 0 < store.peak < _DIM and store.dtype != np.uint8 and not (source.is_field or options.value_range):
        lines.append(
            f"the values reach only {store.peak:.1%} of their range; --value-range would spread them"
        )
    return lines


def too_short(runs: list[Run], length: int) -> list[str]:
    """A line for each video that gives no clip."""
    longest: dict[str, int] = defaultdict(int)
    for run in runs:
        longest[run.video.name] = max(longest[run.video.name], _longest(run))
    lines = [
        f"{name}: too short, with {_count(frames, 'consecutive frame')} where a clip needs {length}"
        for name, frames in longest.items()
        if frames < length
    ]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"{len(lines) - _MOST_NAMED:,} more that are too short"]
    return lines


def shortage(path: object, split: str, runs: list[Run], found: list[Run], length: int, choice: str) -> str:
    """Why a split has no clips."""
    lead = f"{path} gives no {split} clips"
    if not runs and choice in ("train", "test"):
        return f"{lead}, since --split is {choice}"
    if not runs and all(run.split in ("val", "test") for run in found):
        return f"{lead}: it holds only held-out data. Add the {split} files, or set --split video"
    best = max(runs or found, key=_longest)
    if runs and _longest(best) >= length:
        if best.part.starts is not None:
            return f"{lead}: none of its listed clips has {length} consecutive frames"
        return f"{lead}: gaps in the timestamps or scene cuts leave no {length} consecutive frames"
    if runs:
        reason = (
            f"a clip needs {length} consecutive frames, and its longest {split} stretch has {_longest(best)}"
        )
    else:
        reason = f"there is too little to hold any out; its longest video has {_count(len(best), 'frame')}"
    advice = ""
    if best.part.split is None and not best.video.precut:
        need = frames_needed(length)
        advice = f". Training and testing need two videos of {length} frames, or one of {need}"
        if max(map(len, found)) >= need and choice != "time":
            advice += " with --split time"
    return f"{lead}: {reason} ({best.video.name}){advice}"
