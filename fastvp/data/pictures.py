"""Sequences of picture files, and animated pictures, as videos."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.containers import tiff
from fastvp.data.filetypes import PICTURES, TIFFS
from fastvp.data.options import DataOptions
from fastvp.data.ordering import Series, in_order
from fastvp.data.source import Frames, Unreadable, Video
from fastvp.data.values import convert_picture, depth_of
from fastvp.data.videos import decode

_THREADS = min(8, os.cpu_count() or 1)
_FORMATS = ["JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP"]


def sequences(files: Sequence[Path], options: DataOptions) -> list[Series[Path]]:
    """The sequences among the pictures of one folder. Pictures that fit none are left out."""
    return in_order(
        ((file.stem, file) for file in files if file.suffix.lower() in PICTURES), options.frame_order
    )


def picture_video(name: str, series: Series[Path], options: DataOptions, step: float | None = None) -> Video:
    """Pictures in order, broken into parts where frames are missing."""
    files = list(series.frames.values())

    def read(start: int) -> Frames:
        with ThreadPoolExecutor(_THREADS) as pool:
            for i in range(start, len(files), _THREADS):
                yield from pool.map(_read_picture, files[i : i + _THREADS], repeat(options))

    def depth() -> int:
        readable = (stored for stored in map(_stored, files) if not isinstance(stored, Unreadable))
        return next((depth_of(values.dtype) for values, _ in readable), 8)

    return Video(name, files, read, len(files), series.parts(step), depth=depth)


def holds_several(file: Path) -> bool:
    """Whether a picture file is a TIFF stack or an animation. False if it can't be read."""
    from PIL import Image

    try:
        if file.suffix.lower() in TIFFS:
            return tiff.is_stack(file)
        if file.suffix.lower() in (".png", ".webp"):
            with Image.open(file, formats=_FORMATS) as image:
                return _is_animated(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        pass
    return False


def animation(name: str, file: Path, options: DataOptions) -> Video:
    """An animated PNG or WebP."""
    from PIL import Image

    def read(start: int) -> Frames:
        try:
            with Image.open(file, formats=_FORMATS) as image:
                for index in range(start, length):
                    image.seek(index)
                    pixels = np.asarray(image.convert("RGBA"))[..., :3].transpose(2, 0, 1)
                    yield convert_picture(pixels, 255, options, file)
        except (OSError, SyntaxError, EOFError) as error:
            raise Unreadable(f"{file.name} can't be decoded ({error})") from error

    with Image.open(file, formats=_FORMATS) as image:
        length = getattr(image, "n_frames", 1)
    return Video(name, [file], read, length)


def _is_animated(image: Any) -> bool:
    return image.format in ("PNG", "WEBP") and image.is_animated  # a JPEG's further pictures are previews


def _read_picture(file: Path, options: DataOptions) -> np.ndarray | Unreadable:
    stored = _stored(file)
    return stored if isinstance(stored, Unreadable) else convert_picture(*stored, options, file)


def _stored(file: Path) -> tuple[np.ndarray, float] | Unreadable:
    """The stored values (C, H, W), upright, and the value of white."""
    from PIL import Image

    try:
        return (tiff.read_picture(file) if file.suffix.lower() in TIFFS else None) or _with_pillow(file)
    except Unreadable as error:
        return error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return Unreadable(f"{file.name} can't be decoded ({error})")


def _with_pillow(file: Path) -> tuple[np.ndarray, float]:
    from PIL import Image, ImageOps

    with Image.open(file, formats=_FORMATS) as image:
        if _is_animated(image):
            raise Unreadable(f"{file.name} is an animation among single frames; give its own path")
        white = _deep_white(image)
        if white and not image.mode.startswith("I"):  # Pillow would keep only 8 bits of a colour
            decoded = next(decode(file), None)
            if not isinstance(decoded, tuple):
                raise Unreadable(f"{file.name} is damaged")
            pixels = decoded[0]
        else:
            ImageOps.exif_transpose(image, in_place=True)
            plain = image.mode in ("L", "RGB", "F") or image.mode.startswith("I")
            pixels = np.atleast_3d(np.asarray(image if plain else image.convert("RGBA")))[..., :3]
            pixels = pixels.transpose(2, 0, 1)
    if white and white < 65535:  # both decoders stretch a PPM's values to 16 bits
        return np.rint(pixels * (white / 65535)).astype(np.uint16), white
    return pixels, 255 if pixels.dtype == np.uint8 else 1 if pixels.dtype.kind == "f" else 65535


def _deep_white(image: Any) -> int:
    """The value of white in a PNG or PPM of more than 8 bits, and otherwise 0."""
    if image.format not in ("PNG", "PPM") or not image.tile:
        return 0
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm") and isinstance(arguments, tuple):
        return arguments[-1] if arguments[-1] > 255 else 0
    return 65535 if ";16" in str(arguments) else 0
