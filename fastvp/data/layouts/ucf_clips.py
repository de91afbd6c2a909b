"""UCF Sports as MMVP's authors cut it into clips: BGR, 0..255, in pickled .npy files or in HDF5."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from fastvp.data.containers import open_arrays
from fastvp.data.containers.array import Array
from fastvp.data.containers.pickled import load_arrays
from fastvp.data.options import DataOptions
from fastvp.data.source import Frames, Part, Request, Source, Unreadable, Video
from fastvp.data.values import convert_picture

_FOLDER = re.compile(r"ucf_prediction_\d+to\d+_filter_(?:(easy|intermediate|hard)_)?(train|test)")
_HDF5 = re.compile(r"ucf_prediction_official_(train|test)\.h5")


def find(request: Request) -> Source | None:
    pickled, hdf5 = _pickled(request), [file for file in request.files if _HDF5.fullmatch(file.name)]
    if hdf5 and (not pickled or request.options.split == "official"):
        source = Source("UCF Sports (STRPM's clips)", _hdf5_clips(request, hdf5), may_leak=True)
        source.notes.append(
            "STRPM's test clips overlap its training clips; --split official keeps them even so"
        )
        return source
    if not pickled:
        return None

    @cache
    def usual_length() -> int:
        return len(_load(next(iter(pickled))))

    videos = [
        _clip(request.name(file), file, partial(_load, file), split, None, usual_length, request.options)
        for file, split in pickled.items()
    ]
    return Source("UCF Sports (MMVP's clips)", videos)


def _pickled(request: Request) -> dict[Path, str | None]:
    """The clip files and their splits. The difficulty folders only repeat clips of the test folder."""
    files = [file for file in request.files if file.suffix.lower() == ".npy"]
    matches = {file: match for file in files if (match := _FOLDER.fullmatch(file.parent.name))}
    whole_test = any(match.groups() == (None, "test") for match in matches.values())
    if files and not matches:
        with suppress(Unreadable):  # clips that were copied elsewhere
            _load(files[0])
            return dict.fromkeys(files)
    return {file: match[2] for file, match in matches.items() if not (whole_test and match[1])}


def _load(file: Path) -> np.ndarray:
    past, future = load_arrays(file, ("prev_frames", "fut_frames"))
    if past.ndim != 4 or past.shape[1:] != future.shape[1:]:
        raise Unreadable(f"{file.name} holds frames of shapes {past.shape} and {future.shape}")
    return np.concatenate([past, future])


def _hdf5_clips(request: Request, files: list[Path]) -> list[Video]:
    def clip(array: Array) -> Video:
        split = "train" if array.file.stem.endswith("train") else "test"
        name = f"{request.name(array.file)}[{array.key}]"
        return _clip(
            name,
            array.file,
            lambda: array[...],
            split,
            array.shape[0] if array.shape else 0,
            None,
            request.options,
        )

    return [clip(array) for file in files for array in open_arrays(file).values()]


def _clip(
    name: str,
    file: Path,
    load: Callable[[], np.ndarray],
    split: str | None,
    length: int | None,
    estimate: Callable[[], int] | None,
    options: DataOptions,
) -> Video:
    def read(start: int) -> Frames:
        frames = load()
        if frames.ndim != 4 or frames.shape[-1] != 3 or not frames.size:
            raise Unreadable(f"{file.name} holds shape {frames.shape}, not (T, H, W, 3)")
        if frames.dtype != np.uint8 and not (options.value_range or options.is_field):
            if not (frames.min() >= 0 and frames.max() <= 255) or 0 < frames.max() <= 1:
                raise Unreadable(
                    f"{file.name} holds values from {frames.min():g} to {frames.max():g}, not 0..255"
                )
            frames = np.rint(frames).astype(np.uint8)
        yield from convert_picture(frames[start:, ..., ::-1].transpose(0, 3, 1, 2), 255, options, file)

    return Video(name, [file], read, length, [Part(split=split, stride=None)], precut=True, estimate=estimate)
