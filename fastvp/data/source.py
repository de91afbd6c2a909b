"""What a layout finds at a path, before anything is decoded."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np

from fastvp.data.frames import Size
from fastvp.data.options import DataOptions

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


class Unreadable(ValueError):
    """A corrupt file. Raised, it skips the video; yielded in place of a frame, it skips that frame."""

    def within(self, name: str) -> str:
        """The message, led by the video's name unless it already is."""
        return str(self) if str(self).startswith(f"{name} ") else f"{name}: {self}"


class Gap(str):
    """Yielded between two frames that do not follow each other in time. Its text says where."""


Frames = Iterator[np.ndarray | Unreadable | Gap]  # each (C, H, W): uint8, or float32 with NaN where masked


@dataclass(frozen=True)
class Playback:
    """How a video is meant to be shown."""

    rate: float = 0  # frames a second, or 0 if unknown
    pixel_aspect: Fraction = Fraction(1)  # width over height
    hdr: str = ""  # the name of its transfer function, if that is for high dynamic range


@dataclass(frozen=True)
class Part:
    """An unbroken stretch of a video. No clip crosses its ends."""

    start: int = 0
    stop: int | None = None
    split: str | None = None  # None leaves it to `splits.assign`
    stride: int | None = 1  # between clips, counted back from the last; None gives one clip, at the start
    starts: Sequence[int] | None = None  # the clips of a list, in place of a stride
    limit: int | None = None  # the longest clip that `starts` hold for


@dataclass(frozen=True)
class Video:
    """A stream of frames: one video, or equally long clips end to end."""

    name: str
    files: Sequence[Path]
    read: Callable[[int], Frames]  # from a position on
    length: int | None  # None where only reading it all can tell
    parts: Sequence[Part] = (Part(),)
    precut: bool = False  # each part is a clip that was cut from some unknown video
    unit: str = ""  # videos of one unit, such as one person's, stay in one split
    stratum: str = ""  # each stratum, such as an action, gives its share to each split
    estimate: Callable[[], int] | None = None  # of the length, where that is None
    playback: Callable[[], Playback] = Playback
    depth: Callable[[], int] = lambda: 8  # 8, 16 for deeper whole numbers, or 32 for floats

    def frame_name(self, index: int) -> str:
        """A frame's file, if each has its own, or else its number."""
        return self.files[index].name if len(self.files) == self.length else f"frame {index:,}"

    def first_size(self) -> Size:
        """The size of the first frame that can be read."""
        problem = Unreadable(f"{self.name} has no frames")
        for frame in self.read(0):
            if isinstance(frame, np.ndarray):
                return frame.shape[1], frame.shape[2]
            problem = frame if isinstance(frame, Unreadable) else problem
        raise problem


@dataclass
class Source:
    kind: str
    videos: list[Video]
    is_field: bool = False  # physical values, standardised as they are read
    as_bytes: bool = False  # 8-bit pictures, even where they were saved as floats
    in_time_order: bool = False  # held-out data comes from the end
    takes_array_options: bool = False  # it follows --axes and --array-key
    may_leak: bool = False  # its own split is kept by default only if test and training share no frame
    digits: np.ndarray | None = None  # Moving MNIST draws its clips from these
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """What a layout is asked to recognise."""

    path: Path
    files: list[Path]  # all that is not hidden at or under `path`, in natural order
    channels: int
    clip_length: int
    options: DataOptions

    def name(self, path: Path) -> str:
        """A file's or folder's path from the data's own. `relative_to` would be most of a large folder's opening."""
        return str(path)[len(str(self.path)) :].lstrip(os.sep).replace(os.sep, "/") or path.name


def natural(name: object) -> list[str | int]:
    """A sort key under which 2 comes before 10."""
    return [
        int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", str(name).casefold()))
    ]


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(name.casefold())


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few names, for a message."""
    return ", ".join(map(str, names[:most])) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )
