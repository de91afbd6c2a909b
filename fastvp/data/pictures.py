"""Video files and numbered pictures as videos."""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.frames import as_dtype, map_range
from fastvp.data.options import DataOptions
from fastvp.data.source import Frames, Part, Playback, Unreadable, Video

VIDEOS = {".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
VIDEOS |= {".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
PICTURES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}

_THREADS = min(8, os.cpu_count() or 1)

Numbered = dict[int, Path]


def video_file(name: str, file: Path) -> Video:
    def read(start: int) -> Frames:
        return islice(_decode(file), start, None)

    return Video(
        name,
        [file],
        read,
        None,
        estimate=partial(_count_packets, file),
        playback=lambda: Playback(_frame_rate(file)),
    )


def _count_packets(file: Path) -> int:
    """About how many frames a video file has, without decoding it or trusting its header."""
    with _open_video(file) as (container, stream):
        return sum(packet.size > 0 for packet in container.demux(stream))


def _frame_rate(file: Path) -> float:
    """Frames a second, or 0 where the file does not say."""
    with _open_video(file) as (_, stream):
        return float(stream.average_rate or stream.guessed_rate or 0)


@contextmanager
def _open_video(file: Path) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        # Playlists and scripts can pose as videos, and FFmpeg would follow them to other files and hosts.
        with open(file, "rb") as handle:
            if not handle.peek(1):
                raise Unreadable(f"{file.name} is empty")
            with av.open(
                handle, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore"
            ) as container:
                stream = container.streams.best("video")
                if stream is None:
                    raise Unreadable(f"{file.name} has no video stream")
                yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"{file.name} can't be decoded ({error.strerror})") from error


def _decode(file: Path) -> Frames:
    import av

    damage = Unreadable(f"{file.name} is damaged")
    with _open_video(file) as (container, stream):
        damaged = False  # damage spreads to the frames that follow, up to the next key frame
        for packet in container.demux(stream):
            try:
                frames = None if packet.is_corrupt else packet.decode()
            except av.InvalidDataError:
                frames = None
            if frames is None:
                damaged = True
                yield damage
            for frame in frames or ():
                damaged = frame.is_corrupt or (damaged and not frame.key_frame)
                if damaged:
                    yield damage
                else:
                    upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    yield upright.transpose(2, 0, 1)


def sequences(files: Sequence[Path]) -> list[Numbered]:
    """The numbered sequences among the pictures of one folder. Pictures that fit none are left out."""
    families: dict[str, dict[tuple[int, ...], Path]] = defaultdict(dict)
    for file in files:
        if file.suffix.lower() in PICTURES:
            numbers = tuple(map(int, re.findall(r"\d+", file.stem)))
            families[re.sub(r"\d+", "/", file.stem.casefold())].setdefault(numbers, file)
    found = []
    for family in families.values():
        if len(family) < 2:
            continue
        counter = max(i for i, column in enumerate(zip(*family, strict=True)) if len(set(column)) > 1)
        groups: dict[tuple[int, ...], Numbered] = defaultdict(dict)
        for numbers in sorted(family):
            groups[numbers[:counter]][numbers[counter]] = family[numbers]
        if 2 * len(groups) > len(family):  # all the numbers move together, as an index and a time do
            found.append(dict(enumerate(family[numbers] for numbers in sorted(family))))
        else:
            found += [group for group in groups.values() if len(group) > 1]
    return found


def picture_video(name: str, numbered: Numbered, options: DataOptions, step: float | None = None) -> Video:
    """Numbered pictures in order, broken into parts where frames are missing."""
    files = list(numbered.values())
    jumps = [after - before for before, after in pairwise(numbered)]
    step = step or statistics.median_low(jumps or [1])
    edges = [0, *(i + 1 for i, jump in enumerate(jumps) if jump > 1.5 * step), len(files)]
    parts = [Part(start, stop) for start, stop in pairwise(edges)]

    def read(start: int) -> Frames:
        with ThreadPoolExecutor(_THREADS) as pool:
            for i in range(start, len(files), _THREADS):
                yield from pool.map(_read_picture, files[i : i + _THREADS], repeat(options.value_range))

    return Video(name, files, read, len(files), parts)


def _read_picture(file: Path, value_range: tuple[float, float] | None) -> np.ndarray | Unreadable:
    from PIL import Image, ImageOps

    try:
        with Image.open(file, formats=["JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP"]) as image:
            ImageOps.exif_transpose(image, in_place=True)
            plain = image.mode in ("L", "RGB", "F") or image.mode.startswith("I")
            pixels = np.asarray(image if plain else image.convert("RGBA"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return Unreadable(f"{file.name} can't be decoded ({error})")
    if pixels.dtype != np.uint8:
        low, high = value_range or (0, 1 if pixels.dtype.kind == "f" else 65535)
        if not value_range and not low <= pixels.min() <= pixels.max() <= high:
            raise ValueError(
                f"{file} holds values from {pixels.min():g} to {pixels.max():g}; set --value-range"
            )
        pixels = as_dtype(map_range(pixels, low, high), np.uint8)
    return np.atleast_3d(pixels)[..., :3].transpose(2, 0, 1)
