"""Decoded frames on disk: written once, in a stream, and read through short-lived memory maps."""

import hashlib
import json
import math
import mmap
import os
import platform
import shutil
import weakref
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from fastvp.data.frames import Size, conform
from fastvp.data.listing import MEDIA
from fastvp.data.options import DataOptions
from fastvp.data.source import Gap, Request, Source, Unreadable, Video

Sizing = Size | Literal["native"] | None  # one size for all, each video's own, or the commonest

_VERSION = 3  # raise it when the same source would decode differently
# Facts about each frame as it was before resizing. A blank frame has checksum 0; only fields have moments.
_FACTS = np.dtype([("checksum", "<u8"), ("mean", "<f8"), ("variance", "<f8"), ("damaged", "?")])


class Store:
    """The frames of a source's videos, end to end. Each video has one size."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.folder = folder
        self.channels: int = index["channels"]
        self.dtype = np.dtype(index["dtype"])
        self.size: Size = tuple(index["size"])  # the commonest
        self.sizes: list[Size] = [tuple(size) for size in index["sizes"]]
        self.lengths: list[int] = index["lengths"]  # 0 for a video that was skipped
        self.gaps: list[int] = index["gaps"]  # the frames that follow a gap in a video's timestamps
        self.masked: bool = index["masked"]
        self.skipped: list[str] = index["skipped"]
        self.digest: str = index["digest"]
        self.origins = np.cumsum([0, *self.lengths])  # the first frame of each video, and then the total
        self._frame_bytes = [self.channels * math.prod(size) * self.dtype.itemsize for size in self.sizes]
        self._offsets = [0, *accumulate(map(mul, self.lengths, self._frame_bytes))]
        self._file = os.open(folder / "frames", os.O_RDONLY)  # held, so that a run outlives its removal
        weakref.finalize(self, os.close, self._file)
        found = os.fstat(self._file).st_size, (folder / "facts").stat().st_size
        if found != (self._offsets[-1], sum(self.lengths) * _FACTS.itemsize):
            raise ValueError(f"the store {folder} is incomplete")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)

    def facts(self) -> np.ndarray:
        """A record of `_FACTS` for each frame."""
        return np.fromfile(self.folder / "facts", _FACTS)

    def video_of(self, frames: Any) -> Any:
        """The number of the video that holds a frame, or each of an array of frames."""
        return self.origins.searchsorted(frames, "right") - 1

    def frames(self, first: int, count: int) -> np.ndarray:
        """Frames (count, C, H, W) of one video, mapped while the array lives, so no page stays resident."""
        video = self.video_of(first)
        frame_bytes = self._frame_bytes[video]
        offset = self._offsets[video] + (first - int(self.origins[video])) * frame_bytes
        lead = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._file, lead + count * frame_bytes, access=mmap.ACCESS_READ, offset=offset - lead
        )
        return np.ndarray((count, self.channels, *self.sizes[video]), self.dtype, pages, lead)


def open_store(request: Request, source: Source, size: Sizing) -> Store:
    """A source's store, decoded now if it is missing or stale. Processes that ask at once decode once."""
    options = request.options
    settings = [
        request.channels,
        size,
        options.value_range,
        options.axes,
        options.mask_missing,
        source.is_field,
        source.dtype.__name__,
    ]
    videos = [
        (video.name, video.length, _digest([*map(request.name, video.files)])) for video in source.videos
    ]
    variant = _digest([settings, videos, options.array_key])
    media = [file for file in request.files if file.suffix.lower() in MEDIA or file == request.path]
    state = _digest([_VERSION, *(_stamp(request, file) for file in media)])
    home = _cache_folder(options) / "stores" / _digest(str(request.path.resolve()))
    folder = home / f"{state}-{variant}"
    with suppress(OSError, ValueError):
        return Store(folder)
    home.mkdir(parents=True, exist_ok=True)
    (home.parent / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
    with FileLock(home / "lock"):
        with suppress(OSError, ValueError):
            return Store(folder)
        for other in home.iterdir():  # stale, damaged or interrupted
            if other.is_dir() and (other == folder or not other.name.startswith(state)):
                shutil.rmtree(other, ignore_errors=True)
        (home / "source.json").write_text(json.dumps([platform.node(), str(request.path.resolve())]))
        _remove_orphans(home.parent)
        partial = home / "partial"
        partial.mkdir()
        try:
            _write(partial, request, source, size)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return Store(folder)


def _remove_orphans(stores: Path) -> None:
    """Remove the stores that this machine made from data that has since been moved or deleted."""
    for record in stores.glob("*/source.json"):
        with suppress(OSError, ValueError):
            machine, path = json.loads(record.read_text())
            if machine == platform.node() and not Path(path).exists():
                shutil.rmtree(record.parent)


def _cache_folder(options: DataOptions) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastvp")
    return Path(options.cache or os.environ.get("FASTVP_CACHE") or default).expanduser()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _stamp(request: Request, file: Path) -> tuple[object, ...]:
    try:
        status = file.stat()
    except OSError:  # a broken link, named when it is read
        return (request.name(file),)
    return request.name(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _sizes(source: Source, wanted: Sizing) -> tuple[Size, list[Size]]:
    """The commonest size at which videos are stored, and the size of each."""
    if isinstance(wanted, tuple):
        return wanted, [wanted] * len(source.videos)
    own = {}
    for number, video in enumerate(source.videos):
        with suppress(Unreadable):
            own[number] = video.first_size()
    commonest = Counter(own.values()).most_common(1)[0][0] if own else (1, 1)
    return commonest, [
        own.get(n, commonest) if wanted == "native" else commonest for n in range(len(source.videos))
    ]


def _check_room(folder: Path, source: Source, channels: int, sizes: list[Size]) -> None:
    frames = need = 0
    for video, size in zip(source.videos, sizes, strict=True):
        with suppress(Unreadable):
            count = video.estimate() if video.estimate else video.length or 0
            frames += count
            need += count * channels * math.prod(size) * np.dtype(source.dtype).itemsize
    free = shutil.disk_usage(folder).free
    if need > free:
        height, width = max(sizes, key=math.prod)
        raise OSError(
            f"{frames:,} frames at {'up to ' * (len(set(sizes)) > 1)}{height}x{width} need {need / 1e9:,.2f} GB, "
            f"but {folder.parents[1]} has {free / 1e9:,.2f} GB free; choose another disk with --cache, or a "
            "smaller --size"
        )


@dataclass
class _Written:
    """What decoding one video found."""

    length: int = 0
    gaps: list[int] = field(default_factory=list)
    masked: bool = False
    skipped: str | None = None


def _write(folder: Path, request: Request, source: Source, wanted: Sizing) -> None:
    commonest, sizes = _sizes(source, wanted)
    _check_room(folder, source, request.channels, sizes)
    written = []
    console = Console(stderr=True)
    videos = list(zip(source.videos, sizes, strict=True))
    with open(folder / "frames", "wb") as frames, open(folder / "facts", "w+b") as facts:
        for video, size in track(
            videos, "Decoding", console=console, transient=True, disable=not console.is_terminal
        ):
            marks = [(file, file.tell()) for file in (frames, facts)]
            try:
                written.append(_write_video(video, source, request.channels, size, frames, facts))
            except Unreadable as error:
                written.append(_Written(skipped=error.within(video.name)))
                for file, mark in marks:
                    file.seek(file.truncate(mark))
        for file in (frames, facts):
            _sync(file)
        facts.seek(0)
        digest = hashlib.file_digest(facts, "sha256").hexdigest()
    lengths = [video.length for video in written]
    origins = accumulate(lengths, initial=0)
    index = {
        "channels": request.channels,
        "dtype": source.dtype.__name__,
        "size": commonest,
        "sizes": sizes,
        "lengths": lengths,
        "gaps": [origin + gap for video, origin in zip(written, origins, strict=False) for gap in video.gaps],
        "masked": any(video.masked for video in written),
        "skipped": [video.skipped for video in written if video.skipped],
        "digest": digest,
    }
    (folder / "index.json").write_text(json.dumps(index))


def _write_video(
    video: Video, source: Source, channels: int, size: Size, frames: BinaryIO, facts: BinaryIO
) -> _Written:
    """Append a video's frames. Damaged ones keep their places, blank."""
    written, lost, problem = _Written(), 0, Unreadable("it has no frames")
    for frame in video.read(0):
        if isinstance(frame, Gap):
            written.gaps.append(written.length)
            continue
        if isinstance(frame, Unreadable):
            frames.write(np.zeros((channels, *size), source.dtype).data)
            facts.write(np.array((0, 0, 0, True), _FACTS).tobytes())
            problem = problem if lost else frame
            lost += 1
        else:
            frames.write(conform(frame, channels, size, source.dtype, video.name).data)
            record, masked = _facts(frame, source.is_field)
            facts.write(record)
            written.masked |= masked
        written.length += 1
    if lost == written.length:
        raise problem
    if lost:
        written.skipped = f"{lost:,} of the {written.length:,} frames of {video.name}: {problem}"
    return written


def _facts(frame: np.ndarray, is_field: bool) -> tuple[bytes, bool]:
    """A frame's record, and whether it has masked cells."""
    pixels = frame.transpose(1, 2, 0)  # the order in which pictures already lie
    known, least = frame, pixels.min()
    if masked := math.isnan(least):
        known = frame[~np.isnan(frame)]
        least = known.min()
    data = np.ascontiguousarray(pixels).data
    checksum = 0 if least == known.max() else zlib.crc32(data) << 32 | zlib.adler32(data)
    moments = (known.mean(dtype=np.float64), known.var(dtype=np.float64)) if is_field else (0, 0)
    return np.array((checksum, *moments, False), _FACTS).tobytes(), masked


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
