"""Moving MNIST: the digits to draw training clips from, and the fixed test clips."""

import gzip
import struct
from pathlib import Path

import numpy as np

from fastvp.data.arrays import array_video, choose_arrays, unit_range
from fastvp.data.containers.array import reading
from fastvp.data.digits import CANVAS
from fastvp.data.source import Part, Request, Source

_DIGITS = {f"train-images{joint}idx3-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")}


def find(request: Request) -> Source | None:
    digits = next((file for file in request.files if file.name in _DIGITS), None)
    fixed = next((file for file in request.files if file.name == "mnist_test_seq.npy"), None)
    if not digits and not fixed:
        return None
    options = request.options
    if digits and options.sets_values:
        raise ValueError(
            "Moving MNIST's clips are drawn in 0..1; drop --value-range, --standardise and --scale"
        )
    source = Source(
        "Moving MNIST", [], as_bytes=not options.sets_values, digits=_read_digits(digits) if digits else None
    )
    if fixed:
        (array,) = choose_arrays(fixed, None)
        if len(array.shape) != 4:
            raise ValueError(f"{fixed} has shape {array.shape}, not (frames, clips, height, width)")
        convert = unit_range([(array, "TNHW")], options, usual=(0, 255))
        source.videos.append(array_video(fixed.name, array, "TNHW", convert, Part(split="test", stride=None)))
    return source


def _read_digits(file: Path) -> np.ndarray:
    with reading(file):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        magic, count, height, width = struct.unpack_from(">4I", data.ljust(16))
        if magic != 2051 or count < 3 or not 0 < height == width <= CANVAS:
            raise ValueError("it is not an IDX file of three or more digits")
        return np.frombuffer(data, np.uint8, offset=16).reshape(count, height, width)
