"""TIFF, through tifffile: single pictures, and stacks as arrays."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.containers.array import Array, Fetch, reading
from fastvp.data.source import Unreadable

_LABELS = {"T": "T", "Y": "H", "X": "W", "S": "C", "C": "C", "Z": "Z", "R": "N", "M": "N", "Q": "?", "I": "?"}
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # values of the photometric tag
_JPEG = (6, 7)  # values of the compression tag
#: For each value of the orientation tag: whether rows and columns swap, and the axes of (C, H, W) then mirrored.
_ORIENTATIONS = {
    2: (0, [2]),
    3: (0, [1, 2]),
    4: (0, [1]),
    5: (1, []),
    6: (1, [2]),
    7: (1, [1, 2]),
    8: (1, [1]),
}


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    from tifffile import TiffFile

    with reading(file):
        try:
            with TiffFile(file) as tiff:
                # Each file of a multi-file OME set would show the frames of them all, and so leak between splits.
                if not (tiff.is_ome and len(set(_file_names(tiff))) > 1):
                    yield tiff
                    return
            with TiffFile(file, is_ome=False) as tiff:
                yield tiff
        except struct.error as error:
            raise ValueError(error) from error


def _file_names(tiff: Any) -> list[str]:
    return [rest.partition('"')[0] for rest in tiff.pages.first.description.split('FileName="')[1:]]


def _is_stack(tiff: Any) -> bool:
    if not tiff.pages.is_multipage and not (tiff.is_imagej or tiff.is_shaped or tiff.is_stk):
        return False
    first, *others = tiff.series
    return first.size > first.keyframe.size or any(series.shape == first.shape for series in others)


def is_stack(file: Path) -> bool:
    """Whether a file holds several pictures, not counting previews."""
    with _open(file) as tiff:
        return _is_stack(tiff)


def read_picture(file: Path) -> tuple[np.ndarray, float] | None:
    """The values (C, H, W), upright, and the value of white; None for colours that Pillow must convert."""
    with _open(file) as tiff:
        if tiff.pages.is_multipage and _is_stack(tiff):
            raise Unreadable(f"{file.name} is a stack among single frames; give its own path")
        page = tiff.pages.first
        grey_or_rgb = page.photometric == _RGB or (page.photometric == _GREY and not _has_alpha(page))
        if page.bitspersample < 8 or (page.bitspersample == 8 and not grey_or_rgb):
            return None
        values = _as_shown(page, page.asarray(maxworkers=1))
        values = np.moveaxis(values, page.axes.index("S"), 0) if "S" in page.axes else values[None]
        if _has_alpha(page) or page.photometric == _RGB:
            values = values[: 3 if len(values) > 2 else 1]
        transposed, flipped = _ORIENTATIONS.get(page.tags.valueof("Orientation"), (0, []))
        return np.flip(values.swapaxes(1, 2) if transposed else values, tuple(flipped)), _white(page)


def arrays(file: Path) -> list[Array]:
    """Each series of a file. Pictures that were appended one at a time are one series."""
    with _open(file) as tiff:
        series = [series for series in tiff.series if series.keyframe.shape == tiff.series[0].keyframe.shape]
        first = series[0]
        if len(series) > 1 and all(one.size == one.keyframe.size for one in series):
            shape, axes = (len(series), *first.keyframe.shape), "I" + first.keyframe.axes
            return [_array(file, tiff, "", None, shape, axes)]
        return [
            _array(file, tiff, str(number) if len(tiff.series) > 1 else "", number, one.shape, one.axes)
            for number, one in enumerate(tiff.series)
            if number == 0 or one.size > one.keyframe.size
        ]


def _array(file: Path, tiff: Any, key: str, number: int | None, shape: tuple[int, ...], axes: str) -> Array:
    page = tiff.series[number or 0].keyframe
    decodes_to_rgb = page.photometric == _YCBCR and page.compression in _JPEG
    if page.photometric not in (_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE) and not decodes_to_rgb:
        raise ValueError(
            f"its colours are {getattr(page.photometric, 'name', 'unknown')}; save it as grey or RGB"
        )
    # In microscopy a palette only tints the measured values.
    colours = page.colormap if page.photometric == _PALETTE and not (tiff.is_imagej or tiff.is_ome) else None
    labels = "".join(_LABELS.get(axis, "Z") for axis in axes)
    opener = partial(_pages, file, number, shape, colours)
    if colours is not None:
        return Array(file, key, (*shape, 3), np.dtype(np.uint8), opener, labels + "C", white=255)
    return Array(
        file, key, shape, page.dtype, opener, labels, white=_white(page) if page.dtype.kind in "bu" else None
    )


@contextmanager
def _pages(
    file: Path, number: int | None, shape: tuple[int, ...], colours: np.ndarray | None
) -> Iterator[Fetch]:
    """Slices of series `number`, or of all the series like the first, reading only the pages that they touch."""
    with _open(file) as tiff:
        series = tiff.series[number or 0]
        page = series.keyframe
        alike = [one[0] for one in tiff.series if one.keyframe.shape == page.shape]
        pages = alike if number is None else series
        leading = next(count for count in range(len(shape)) if math.prod(shape[count:]) == page.size)
        numbers = np.arange(math.prod(shape[:leading])).reshape(shape[:leading])

        def stored(index: tuple[slice, ...]) -> np.ndarray:
            if (
                number is not None and series.dataoffset is not None
            ):  # a large ImageJ stack lists only one page
                dtype = series.dtype.newbyteorder(tiff.byteorder)
                return np.array(np.memmap(file, dtype, "r", series.dataoffset, shape)[index], series.dtype)
            wanted = numbers[index[:leading]]
            chosen = [pages[i] for i in np.ravel(wanted).tolist()]
            if any(one is None for one in chosen):
                raise ValueError("some of its pages are missing")
            values: Any = np.stack([one.asarray() for one in chosen]).reshape(
                *np.shape(wanted), *shape[leading:]
            )
            return values[..., *index[leading:]]

        def fetch(index: tuple[slice, ...]) -> np.ndarray:
            values = stored(index[: len(shape)])
            return _as_shown(page, values) if colours is None else (colours.T >> 8).astype(np.uint8)[values]

        yield fetch


def _has_alpha(page: Any) -> bool:
    return any(page.extrasamples)


def _white(page: Any) -> float:
    if page.dtype.kind == "f":
        return 1
    return min((1 << page.bitspersample) - 1, 65535)


def _as_shown(page: Any, values: np.ndarray) -> np.ndarray:
    """With black at 0, and NaN for a GeoTIFF's cells without data."""
    if "GDAL_NODATA" in page.tags and (missing := values == page.nodata).any():
        values = np.where(missing, np.float32("nan"), values)
    if page.photometric == _WHITE_IS_ZERO and page.dtype.kind in "bu":
        return _white(page) - values
    return values
