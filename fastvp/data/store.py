"""Decoded frames on disk: written once, in a stream, and read through short-lived memory maps."""

import hashlib
import json
import math
import mmap
import os
import platform
import shutil
import stat
import weakref
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fastvp.data.decoding import FACTS, Sizing, write_store
from fastvp.data.filetypes import MEDIA
from fastvp.data.frames import Size
from fastvp.data.options import DataOptions
from fastvp.data.source import Request, Source

_VERSION = 3  # raise it when the same source would decode differently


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
        self.peak: float = index["peak"]  # the largest value, with 1 for white
        self.hdr: list[str] = index["hdr"]  # for each video, as in `Playback`
        self.skipped: list[str] = index["skipped"]
        self.digest: str = index["digest"]
        self.origins = [0, *accumulate(self.lengths)]  # the first frame of each video, and then the total
        self._frame_bytes = [self.channels * math.prod(size) * self.dtype.itemsize for size in self.sizes]
        self._offsets = [0, *accumulate(map(mul, self.lengths, self._frame_bytes))]
        self._file = os.open(folder / "frames", os.O_RDONLY)  # held, so that a run outlives its removal
        weakref.finalize(self, os.close, self._file)
        found = os.fstat(self._file).st_size, (folder / "facts").stat().st_size
        if found != (self._offsets[-1], sum(self.lengths) * FACTS.itemsize):
            raise ValueError(f"the store {folder} is incomplete")

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)

    def facts(self) -> np.ndarray:
        """A record of `FACTS` for each frame."""
        return np.fromfile(self.folder / "facts", FACTS)

    def video_of(self, frame: int) -> int:
        """The number of the video that holds a frame."""
        return bisect_right(self.origins, frame) - 1

    def frames(self, first: int, count: int) -> np.ndarray:
        """Frames (count, C, H, W) of one video, mapped while the array lives, so no page stays resident."""
        video = self.video_of(first)
        frame_bytes = self._frame_bytes[video]
        offset = self._offsets[video] + (first - self.origins[video]) * frame_bytes
        lead = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._file, lead + count * frame_bytes, access=mmap.ACCESS_READ, offset=offset - lead
        )
        return np.ndarray((count, self.channels, *self.sizes[video]), self.dtype, pages, lead)


def open_store(request: Request, source: Source, size: Sizing) -> Store:
    """A source's store, decoded now if it is missing or stale. Processes that ask at once decode once."""
    options = request.options
    settings: list[object] = [request.channels, size, source.is_field]
    settings += [options.value_range, options.axes, options.array_key, options.mask_missing]
    videos = [
        (video.name, video.length, _digest([*map(request.name, video.files)])) for video in source.videos
    ]
    variant = _digest([settings, videos])
    used = {file for video in source.videos for file in video.files}
    media = [file for file in request.files if file.suffix.lower() in MEDIA or file in used]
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
            write_store(partial, request, source, size)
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
    if stat.S_ISDIR(status.st_mode):  # a Zarr store
        return tuple(_stamp(request, inner) for inner in sorted(file.iterdir()))
    return request.name(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
