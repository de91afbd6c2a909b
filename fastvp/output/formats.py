"""Writing frames one at a time, in constant memory, as MP4, GIF, PNG or .npy."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image
from torch import Tensor

from fastvp.output.pictures import UNIT, Limits, to_pictures
from fastvp.runtime.files import naming

FORMATS = (".mp4", ".gif", ".png", ".npy")
_BT601, _LIMITED_RANGE = 6, 1  # what FFmpeg converts RGB to; unless told, players guess from the size

#: Takes the next frame (C, H, W).
Write = Callable[[Tensor], None]


class Display(NamedTuple):
    """How frames are to be shown.

    Attributes:
        rate: Frames a second.
        limits: The values that are black and white.
        pixel_aspect: A pixel's width over its height. Only MP4 records it.
        deep: Whether PNG gets 16 bits and MP4 10, instead of 8.
    """

    rate: float = 25.0
    limits: Limits = UNIT
    pixel_aspect: Fraction = Fraction(1)
    deep: bool = False


def check_format(out: Path) -> None:
    """Require a suffix that frames can be written under."""
    if out.suffix.lower() not in FORMATS:
        raise ValueError(f"--out must end in {', '.join(FORMATS)}; got {out}")


@contextmanager
def _ffmpeg_errors(path: Path) -> Iterator[None]:
    """FFmpeg's errors, a full disk among them, as an OSError that names the file."""
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _video_frame(frame: Tensor, display: Display) -> Any:
    import av

    picture = to_pictures(frame[None], display.limits, display.deep)[0]
    return av.VideoFrame.from_ndarray(picture, format="rgb48le" if display.deep else "rgb24")


@contextmanager
def _mp4(path: Path, display: Display) -> Iterator[Write]:
    import av

    def write(frame: Tensor) -> None:
        picture = _video_frame(frame, display)
        if not stream.codec_context.is_open:
            stream.height, stream.width = picture.height, picture.width
            sampling = (
                "yuv444p" if picture.height % 2 or picture.width % 2 else "yuv420p"
            )  # 4:2:0 has no odd sizes
            stream.pix_fmt = f"{sampling}10le" if display.deep else sampling
        container.mux(stream.encode(picture))

    # Given an absolute path, FFmpeg takes no part of it for a protocol.
    with _ffmpeg_errors(path), av.open(str(path.absolute()), "w", format="mp4") as container:
        stream = container.add_stream(
            "libx264", Fraction(display.rate).limit_denominator(65535), {"crf": "14"}
        )
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601, _LIMITED_RANGE
        stream.codec_context.sample_aspect_ratio = display.pixel_aspect.limit_denominator(4096)
        yield write
        container.mux(stream.encode())


def _image(frame: Tensor, limits: Limits) -> Image.Image:
    picture = to_pictures(frame[None], limits)[0]
    return Image.fromarray(picture if len(frame) == 3 else picture[..., 0])


@contextmanager
def _gif(path: Path, display: Display) -> Iterator[Write]:
    """Pillow's `save` would hold every frame."""
    numbers = count()

    def write(frame: Tensor) -> None:
        image, number = _image(frame, display.limits).convert("RGB").quantize(), next(numbers)
        # GIF counts in 10 ms, so delays vary to keep the rate. Browsers slow a delay of one.
        start, end = (round(100 * n / display.rate) for n in (number, number + 1))
        delay = 10 * min(max(2, end - start), 65535)
        if number == 0:
            file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
        file.writelines(GifImagePlugin.getdata(image, duration=delay, include_color_table=True))

    with naming(path), path.open("wb") as file:
        yield write
        file.write(b";")


@contextmanager
def _npy(path: Path, display: Display) -> Iterator[Write]:
    """NumPy leaves room in the header for the first axis to grow, so it is written again at the end."""
    shape = [0]

    def write_header() -> None:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)}
        )

    def write(frame: Tensor) -> None:
        shape[:] = shape[0] + 1, *frame.shape
        if shape[0] == 1:
            write_header()
        file.write(frame.cpu().numpy().astype("<f4").tobytes())

    with naming(path), path.open("wb") as file:
        yield write
        file.seek(0)
        write_header()


def sequence_writer(path: Path, display: Display) -> AbstractContextManager[Write]:
    """Open one .mp4, .gif or .npy for any number of frames.

    Example:
        >>> with sequence_writer(Path("next.mp4"), Display(rate=10)) as write:
        ...     write(torch.rand(3, 64, 64))
    """
    return {".mp4": _mp4, ".gif": _gif, ".npy": _npy}[path.suffix.lower()](path, display)


def write_png(path: Path, frame: Tensor, display: Display) -> None:
    """Write one frame (C, H, W), in colour if it has three channels."""
    with naming(path):
        if not display.deep:
            _image(frame, display.limits).save(path, "PNG")
        elif len(frame) != 3:
            Image.fromarray(to_pictures(frame[None], display.limits, deep=True)[0, ..., 0]).save(path, "PNG")
        else:  # Pillow has no 16-bit colour
            import av

            picture = _video_frame(frame, display)
            codec: Any = av.CodecContext.create("png", "w")
            codec.width, codec.height, codec.pix_fmt = picture.width, picture.height, "rgb48be"
            path.write_bytes(b"".join(map(bytes, [*codec.encode(picture), *codec.encode()])))
