"""NumPy's .npy and .npz files. Nothing is unpickled."""

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastvp.data.containers.array import Array, reopening


def npy_header(handle: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Shape, Fortran order and dtype; leaves the handle at the data."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(handle) == (1, 0) else npy.read_array_header_2_0
    return read(handle)


def npy_arrays(file: Path) -> list[Array]:
    with open(file, "rb") as handle:
        array = _array(file, "", handle, lambda: file)
    if array.dtype.hasobject:
        raise ValueError("it holds pickled objects, not an array of numbers")
    return [array]


def npz_arrays(file: Path) -> list[Array]:
    def extract(member: str) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the array's reader
        weakref.finalize(extract, copy.close)
        with zipfile.ZipFile(file) as archive, archive.open(member) as handle:
            shutil.copyfileobj(handle, copy)
        copy.flush()
        return copy

    found = []
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as handle:
                    found.append(
                        _array(file, member.removesuffix(".npy"), handle, cache(partial(extract, member)))
                    )
    return found


def _array(file: Path, key: str, handle: IO[bytes], locate: Callable[[], Any]) -> Array:
    shape, fortran, dtype = npy_header(handle)
    offset = handle.tell()

    def fetch(index: Any) -> np.ndarray:  # mapped anew each time, so that no page stays resident
        return np.array(np.memmap(locate(), dtype, "r", offset, shape, "F" if fortran else "C")[index])

    return Array(file, key, shape, dtype, reopening(fetch))
