"""One video's frames, without a store."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastvp.data.frames import Size, conform, narrow, to_float
from fastvp.data.layouts import recognise
from fastvp.data.options import DataOptions
from fastvp.data.source import Gap, Part, Playback, Source, Unreadable, Video, some

_DEFAULT_RATE = 25.0


@dataclass(frozen=True)
class Frame:
    """One frame of a `VideoReader`.

    Attributes:
        pixels: (C, H, W), uint8 or float32, as in a batch.
        index: its place in the video, from 0.
        after_gap: whether frames before it are missing or damaged, so that it does not follow the last one.
        mask: None, or bool (C, H, W) that is True where there is no data and `pixels` holds 0.
    """

    pixels: Tensor
    index: int
    after_gap: bool
    mask: Tensor | None


class VideoReader:
    """What `open_video` returns. Iterating gives each `Frame` in turn, in constant memory.

    Attributes:
        name: the video's name, for messages.
        length: the most frames that it gives, or None where only decoding can tell.
        is_field: whether the frames are standardised physical values, rather than pictures.
    """

    def __init__(
        self, source: Source, video: Video, part: Part, channels: int, size: Size | None, options: DataOptions
    ) -> None:
        self._video, self._channels, self._size = video, channels, size
        self._start, self._stop = part.start, part.stop or video.length
        self._as_bytes = source.as_bytes
        self._stride = options.frame_stride
        self._scale = options.scale if source.is_field else None
        self.name = video.name
        self.length = None if self._stop is None else self._stop - self._start
        self.is_field = source.is_field

    @cached_property
    def _playback(self) -> Playback:
        return self._video.playback()

    @property
    def rate(self) -> float:
        """The frames that it gives for each second, taking a source of unknown rate for 25."""
        return (self._playback.rate or _DEFAULT_RATE) / self._stride

    @property
    def pixel_aspect(self) -> Fraction:
        """The width of the source's pixels over their height."""
        return self._playback.pixel_aspect

    @cached_property
    def depth(self) -> int:
        """How the source stores a value: 8 bits; 16 for deeper whole numbers; or 32 for floats and fields."""
        return 32 if self.is_field else 8 if self._as_bytes else self._video.depth()

    @cached_property
    def source_size(self) -> Size:
        """The (H, W) of the source's first frame."""
        return self._video.first_size()

    @property
    def size(self) -> Size:
        """The (H, W) of the frames that it gives."""
        return self._size or self.source_size

    def __iter__(self) -> Iterator[Frame]:
        unbroken, given = 0, False
        problem: ValueError = ValueError(f"{self.name} has no frames")
        for index, item in self._items(self._start):
            if not isinstance(item, np.ndarray):
                unbroken, problem = 0, item if isinstance(item, Unreadable) else problem
                continue
            if unbroken % self._stride == 0:
                pixels = self._pixels(item)
                mask = pixels.isnan() if pixels.is_floating_point() and pixels.isnan().any() else None
                yield Frame(pixels.nan_to_num(), index, given and not unbroken, mask)
                given = True
            unbroken += 1
        if not given:
            raise problem

    def whole(self) -> Tensor:
        """Every frame (T, C, H, W), on both sides of any gap. A damaged one is a ValueError."""
        frames = []
        for index, item in self._items(self._start):
            if isinstance(item, Unreadable):
                raise item
            if isinstance(item, np.ndarray) and index % self._stride == 0:
                frames.append(self._pixels(item))
        return self._stacked(frames)

    def last(self, count: int, at_least: int | None = None, *, fill: float = 0.0) -> Tensor:
        """The last frames (T, C, H, W), or all of a shorter video. They never cross a gap.

        Args:
            count: how many.
            at_least: how few will do if a gap leaves less than `count`. Fewer are a ValueError that names it.
            fill: the value of masked cells. 0 is a field's mean; NaN shows where they are.
        """
        if count < 1:
            raise ValueError(f"last must be positive, got {count}")
        span = (count - 1) * self._stride + 1
        kept: deque[np.ndarray] = deque(maxlen=span)
        obstacle: Gap | Unreadable | None = None
        for _, item in self._items(max(self._start, (self._stop or 0) - span)):
            if isinstance(item, np.ndarray):
                kept.append(item)
            else:
                kept.clear()
                obstacle = item
        frames = list(kept)[:: -self._stride][::-1]
        needed = max(1, min(count, at_least or count))
        if obstacle and len(frames) < needed:
            raise ValueError(
                f"{self.name} ends in {len(frames)} consecutive frames, of {needed} needed: {obstacle}"
            )
        return self._stacked([self._pixels(frame) for frame in frames], fill)

    def _stacked(self, frames: list[Tensor], fill: float = 0.0) -> Tensor:
        if not frames:
            raise ValueError(f"{self.name} has no frames")
        if len({frame.dtype for frame in frames}) > 1:
            frames = [to_float(frame) for frame in frames]
        return torch.stack(frames).nan_to_num_(fill)

    def _items(self, start: int) -> Iterator[tuple[int, np.ndarray | Unreadable | Gap]]:
        """Each frame from `start` on with its index, and a `Gap` wherever training would end a clip."""
        edges = {part.start for part in self._video.parts if part.start > start}
        index = start
        for item in self._video.read(start):
            if index in edges:
                edges.remove(index)
                yield index, Gap(f"there is a gap before {self._video.frame_name(index)}")
            yield index - self._start, item
            index += not isinstance(item, Gap)
            if index == self._stop:
                return

    def _pixels(self, frame: np.ndarray) -> Tensor:
        """A frame at the model's channels, size and scale, with NaN in its masked cells."""
        self._size = self._size or (frame.shape[1], frame.shape[2])
        conformed = conform(narrow(frame) if self._as_bytes else frame, self._channels, self._size, self.name)
        pixels = torch.from_numpy(np.require(conformed, requirements="W"))
        return (pixels - self._scale[0]) / self._scale[1] if self._scale else pixels


def open_video(
    path: str | os.PathLike[str],
    *,
    channels: int,
    size: Size | None = None,
    options: DataOptions | None = None,
    clip: int | None = None,
    needed: int = 0,
) -> VideoReader:
    """Open a video, a folder of frames or an array, to read it a frame at a time.

    Args:
        path: the file or folder.
        channels: of the frames to give. Grey and colour convert to each other.
        size: their (H, W), or None for the video's own.
        options: how to read it. A field is standardised by `options.scale`.
        clip: the number of one video or clip, from 0, where `path` holds several.
        needed: the frames that the caller needs. Shorter sequences, such as stray pictures, are passed over.

    Example:
        for frame in open_video("walk.mp4", channels=3):
            print(frame.index, frame.pixels.shape)
    """
    options = options or DataOptions()
    _, source = recognise(Path(path), channels, needed, options)
    choices = [
        (video, part) for video in source.videos for part in (video.parts if video.precut else [Part()])
    ]
    if clip is None:
        choices = [(video, part) for video, part in choices if (video.length or needed) >= needed] or choices
    if not choices:
        raise ValueError(f"{path} holds no video. {some(source.notes)}".strip())
    if (clip is None and len(choices) > 1) or not 0 <= (clip or 0) < len(choices):
        names = some([video.name for video in source.videos], 3)
        raise ValueError(
            f"{path} holds {len(choices):,} clips ({names}); choose with --clip, 0 to {len(choices) - 1}"
        )
    if source.is_field and options.scale is None:
        raise ValueError(
            f"{path} is a physical field; set --scale MEAN,STD to those that the model was trained with"
        )
    return VideoReader(source, *choices[clip or 0], channels, size and (size[0], size[1]), options)


def read_frames(
    path: str | os.PathLike[str],
    *,
    channels: int,
    size: Size | None = None,
    last: int | None = None,
    options: DataOptions | None = None,
    clip: int | None = None,
) -> tuple[Tensor, float]:
    """The frames (T, C, H, W) of a video, a folder of frames or an array, and their rate (25 if unknown).

    They are uint8 or float32, as in a batch. A damaged frame among them is a ValueError.

    Args:
        path, channels, size, options, clip: as for `open_video`.
        last: keep only so many frames from the end. A gap among them is a ValueError.
    """
    video = open_video(path, channels=channels, size=size, options=options, clip=clip, needed=last or 0)
    return (video.whole() if last is None else video.last(last)), video.rate
