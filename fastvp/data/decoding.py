"""Writing a store: the frames of a source in one stream, and the facts about them."""

import hashlib
import json
import math
import os
import shutil
import struct
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from rich.console import Console
from rich.progress import track

from fastvp.data.frames import Size, conform, narrow, widen
from fastvp.data.source import Gap, Request, Source, Unreadable, Video

Sizing = Size | Literal["native"] | None  # one size for all, each video's own, or the commonest

# Facts about each frame as it was before resizing. A blank frame has checksum 0; only fields have moments.
FACTS = np.dtype([("checksum", "<u8"), ("mean", "<f8"), ("variance", "<f8"), ("damaged", "?")])
_RECORD = struct.Struct("<Qdd?")  # one of them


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


def _check_room(folder: Path, source: Source, pixel_bytes: int, sizes: list[Size]) -> None:
    frames = need = 0
    for video, size in zip(source.videos, sizes, strict=True):
        with suppress(Unreadable):
            count = video.estimate() if video.estimate else video.length or 0
            frames += count
            need += count * math.prod(size) * pixel_bytes
    free = shutil.disk_usage(folder).free
    if need > free:
        height, width = max(sizes, key=math.prod)
        raise OSError(
            f"{frames:,} frames at {'up to ' * (len(set(sizes)) > 1)}{height}x{width} need {need / 1e9:,.2f} GB, "
            f"but {folder.parents[1]} has {free / 1e9:,.2f} GB free; choose another disk with --cache, or a "
            "smaller --size"
        )


class _NeedsFloats(Exception):
    """A frame does not fit a store of bytes."""


@dataclass
class _Written:
    """What decoding one video found."""

    length: int = 0
    gaps: list[int] = field(default_factory=list)
    masked: bool = False
    peak: float = 0  # the largest value, with 1 for white
    hdr: str = ""
    skipped: str | None = None


def write_store(folder: Path, request: Request, source: Source, wanted: Sizing) -> None:
    """Store bytes, unless some frame turns out to need more. Most often the first one shows it."""
    sizes = _sizes(source, wanted)
    try:
        _write_as(np.dtype(np.uint8), folder, request, source, *sizes)
    except _NeedsFloats:
        _write_as(np.dtype(np.float32), folder, request, source, *sizes)


def _write_as(
    dtype: np.dtype, folder: Path, request: Request, source: Source, commonest: Size, sizes: list[Size]
) -> None:
    _check_room(folder, source, request.channels * dtype.itemsize, sizes)
    written = []
    console = Console(stderr=True)
    videos = list(zip(source.videos, sizes, strict=True))
    with open(folder / "frames", "wb") as frames, open(folder / "facts", "w+b") as facts:
        for video, size in track(
            videos, "Decoding", console=console, transient=True, disable=not console.is_terminal
        ):
            marks = [(file, file.tell()) for file in (frames, facts)]
            try:
                written.append(_write_video(video, source, (request.channels, *size), dtype, frames, facts))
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
        "dtype": dtype.name,
        "size": commonest,
        "sizes": sizes,
        "lengths": lengths,
        "gaps": [origin + gap for video, origin in zip(written, origins, strict=False) for gap in video.gaps],
        "masked": any(video.masked for video in written),
        "skipped": [video.skipped for video in written if video.skipped],
        "peak": max((video.peak for video in written), default=0),
        "hdr": [video.hdr for video in written],
        "digest": digest,
    }
    (folder / "index.json").write_text(json.dumps(index))


def _write_video(
    video: Video,
    source: Source,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    frames: BinaryIO,
    facts: BinaryIO,
) -> _Written:
    """Append a video's frames. Damaged ones keep their places, blank."""
    written, lost, problem = _Written(), 0, Unreadable("it has no frames")
    for frame in video.read(0):
        if isinstance(frame, Gap):
            written.gaps.append(written.length)
            continue
        if isinstance(frame, Unreadable):
            frames.write(np.zeros(shape, dtype).data)
            facts.write(_RECORD.pack(0, 0, 0, True))
            problem = problem if lost else frame
            lost += 1
        else:
            if frame.itemsize > dtype.itemsize and not source.as_bytes:
                raise _NeedsFloats
            frames.write(
                conform(
                    narrow(frame) if dtype == np.uint8 else widen(frame), shape[0], shape[1:], video.name
                ).data
            )
            record, masked, peak = _facts(frame, source.is_field)
            written.peak = max(written.peak, peak)
            facts.write(record)
            written.masked |= masked
        written.length += 1
    if lost == written.length:
        raise problem
    written.hdr = video.playback().hdr
    if lost:
        written.skipped = f"{lost:,} of the {written.length:,} frames of {video.name}: {problem}"
    return written


def _facts(frame: np.ndarray, is_field: bool) -> tuple[bytes, bool, float]:
    """A frame's record, whether it has masked cells, and its largest value (1 for any frame of bytes)."""
    pixels = np.ascontiguousarray(frame.transpose(1, 2, 0))  # the order in which pictures already lie
    data, known, masked, peak = pixels.data, frame, False, 1.0
    if frame.dtype == np.uint8:
        middle = pixels[len(pixels) // 2].tobytes()  # nearly always enough to show that it is not blank
        blank = middle.count(middle[:1]) == len(middle) and pixels.min() == pixels.max()
    else:
        if masked := math.isnan(peak := float(pixels.max())):
            known = frame[~np.isnan(frame)]
            peak = float(known.max())
        blank = known.item(0) == peak and known.min() == peak
    checksum = 0 if blank else zlib.crc32(data) << 32 | zlib.adler32(data)
    moments = (0.0, 0.0)
    if is_field:
        mean = known.mean(dtype=np.float64)
        moments = mean, np.square(np.subtract(known, mean, dtype=np.float64)).mean()
    return _RECORD.pack(checksum, *moments, False), masked, peak


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
