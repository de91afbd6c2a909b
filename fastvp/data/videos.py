"""Video files, through PyAV."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.options import DataOptions
from fastvp.data.source import Frames, Gap, Playback, Unreadable, Video
from fastvp.data.values import convert_picture, depth_of

_HDR = {16: "PQ", 18: "HLG"}  # by FFmpeg's number for the transfer function
_GAP = 1.75  # times the usual step: above the 1.5 of film shown at 60 Hz, and below one dropped frame
_RECENT = 9  # steps from which the usual one is judged, since phones change their rate with the light


def video_file(name: str, file: Path, options: DataOptions) -> Video:
    """A video file. Nothing is opened until it is needed."""

    def read(start: int) -> Frames:
        index = 0
        for item in decode(file):
            if index >= start + isinstance(item, Gap):
                yield convert_picture(*item, options, file) if isinstance(item, tuple) else item
            index += not isinstance(item, Gap)

    def depth() -> int:
        return next((depth_of(item[0].dtype) for item in decode(file) if isinstance(item, tuple)), 8)

    survey = cache(partial(_survey, file))
    return Video(
        name, [file], read, None, estimate=lambda: survey()[0], playback=lambda: survey()[1], depth=depth
    )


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
                if stream is None or stream.codec_context is None:
                    raise Unreadable(f"{file.name} has no video stream that can be decoded")
                yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"{file.name} can't be decoded ({error.strerror})") from error


def _survey(file: Path) -> tuple[int, Playback]:
    """About how many frames a video has, and how it plays: from its packets, since headers lie."""
    with _open_video(file) as (container, stream):
        times = [_timestamp(packet, container) for packet in container.demux(stream) if packet.size]
        rate, hdr = _rate(stream, _steps(times)), _HDR.get(stream.codec_context.color_trc, "")
        aspect = Fraction(stream.sample_aspect_ratio or 1)
    if aspect != 1:
        with _open_video(file) as (container, stream):
            if any(_orientation(frame)[0] for frame in islice(container.decode(stream), 1)):
                aspect = 1 / aspect
    return len(times), Playback(rate, aspect, hdr)


def _timestamp(item: Any, container: Any) -> int | None:
    """Of a packet or a frame. AVI stores only decoding times, and guesses at the others are out of order."""
    return item.dts if container.format.name == "avi" else item.pts


def _steps(times: Sequence[int | None]) -> list[int]:
    return [
        after - before for before, after in pairwise(sorted({time for time in times if time is not None}))
    ]


def _rate(stream: Any, steps: list[int]) -> float:
    """Frames a second between the gaps: the header's exact figure if it agrees, and 0 if nothing tells."""
    stated = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    if not steps:
        return stated[-1] if stated else 0
    longest = _GAP * statistics.median_low(steps)
    regular = [step for step in steps if step <= longest]
    measured = float(len(regular) / (sum(regular) * stream.time_base))
    rounding = 0.002 + (min(regular) < max(regular)) / sum(regular)
    return next((rate for rate in stated if abs(rate / measured - 1) <= rounding), measured)


class _Clock:
    """Tells which frames follow a gap in the timestamps."""

    def __init__(self, first_steps: list[int]) -> None:
        self._steps = deque([statistics.median_low(first_steps)] * _RECENT if first_steps else [], _RECENT)
        self._time: int | None = None
        self._behind = 0

    def jumps_to(self, time: int | None) -> bool:
        before, self._time = self._time, time
        if before is None or time is None or time == before or not self._steps:
            return False
        step, usual = time - before, statistics.median_low(self._steps)
        if (
            -_RECENT * usual < step < 0
        ):  # FFmpeg guesses most times in an MPEG file, and makes up for slips later
            self._behind += usual - step
            return False
        made_up = max(0, min(self._behind, step - usual))
        self._behind -= made_up
        self._steps.append(abs(step - made_up))
        return self._steps[-1] > _GAP * usual


def decode(file: Path) -> Iterator[tuple[np.ndarray, int] | Unreadable | Gap]:
    """Each frame's stored values (C, H, W), upright, with the value of white."""
    import av
    from av.video.reformatter import VideoReformatter

    damage = Unreadable(f"{file.name} is damaged")
    with _open_video(file) as (container, stream):
        packets = container.demux(stream)
        head = list(islice(packets, 4 * _RECENT))
        clock = _Clock(_steps([_timestamp(packet, container) for packet in head]))
        reformatter = VideoReformatter()
        orientations: dict[
            int, tuple[bool, tuple[int, ...]]
        ] = {}  # by rotation, which is far cheaper to read
        damaged = False  # damage spreads to the frames that follow, up to the next key frame
        for packet in chain(head, packets):
            try:
                frames = None if packet.is_corrupt else packet.decode()
            except av.InvalidDataError:
                frames = None
            if frames is None:
                damaged = True
                yield damage
            for frame in frames or ():
                if clock.jumps_to(_timestamp(frame, container)):
                    yield Gap(f"the timestamps of {file.name} jump to {frame.time or 0:.2f} s")
                damaged = frame.is_corrupt or (damaged and not frame.key_frame)
                if damaged:
                    yield damage
                    continue
                pixels, white = _pixels(frame, reformatter)
                if (rotation := frame.rotation) not in orientations:
                    orientations[rotation] = _orientation(frame)
                transposed, flipped = orientations[rotation]
                pixels = pixels.transpose((2, 1, 0) if transposed else (2, 0, 1))
                yield np.flip(pixels, flipped) if flipped else pixels, white


def _pixels(frame: Any, reformatter: Any) -> tuple[np.ndarray, int]:
    """(H, W, C) at the video's own depth, and the value of white."""
    components = frame.format.components
    bits = next((bits for bits in (8, 9, 10, 12, 14) if components[0].bits <= bits), 16)
    layout = "rgb24" if bits == 8 else f"gray{bits}le" if len(components) < 3 else f"gbrp{bits}le"
    # One thread: a forked process that inherited a threaded scaler would wait forever to free it.
    converted = reformatter.reformat(frame, format=layout, threads=1)
    return np.atleast_3d(converted.to_ndarray()), (1 << bits) - 1


def _orientation(frame: Any) -> tuple[bool, tuple[int, ...]]:
    """Whether the display matrix swaps rows with columns, and the axes of (C, H, W) that it then mirrors."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, ()
    (x_to_x, x_to_y, _), (y_to_x, y_to_y, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    transposed = abs(x_to_y) > abs(x_to_x)
    signs = (x_to_y, y_to_x) if transposed else (y_to_y, x_to_x)
    return transposed, tuple(axis for axis, sign in zip((1, 2), signs, strict=True) if sign < 0)
