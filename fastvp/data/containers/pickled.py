"""A pickled dict of arrays in a .npy file, read without running anything that the file names.

NumPy's own constructors accept object dtypes and raw pointers, so the pickle only ever meets inert records,
from which plain numeric arrays are built afterwards.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.containers.array import reading
from fastvp.data.containers.npy import npy_header


class _Record:
    """The arguments and state that a pickle meant for an array, a scalar or a dtype."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = re.sub(r"^numpy\._?core\.", "numpy.core.", f"{module}.{name}")
        if full == "_codecs.encode":  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin-1")
        if full in (
            "numpy.ndarray",
            "numpy.dtype",
            "numpy.core.multiarray._reconstruct",
            "numpy.core.multiarray.scalar",
        ):
            return type(
                "Record", (_Record,), {}
            )  # a class of its own, since a pickle can set attributes on it
        raise ValueError(f"its pickle asks for {module}.{name}, and only plain arrays are loaded")


def load_arrays(file: Path, keys: tuple[str, ...]) -> list[np.ndarray]:
    with reading(file), open(file, "rb") as handle:
        try:
            if not npy_header(handle)[2].hasobject:
                raise TypeError
            (entries,) = _Unpickler(handle, encoding="latin-1").load().state[4]
            return [_array(*entries[key].state[1:]) for key in keys]
        except (pickle.UnpicklingError, AttributeError, TypeError, LookupError, OverflowError, MemoryError):
            raise ValueError(f"it is not a whole pickled dict of {' and '.join(keys)}") from None


def _array(shape: tuple[int, ...], dtype: _Record, fortran: bool, data: bytes | str) -> np.ndarray:
    code = dtype.state[1] + dtype.arguments[0]
    if not re.fullmatch(r"[<>|=][uif]\d", code):
        raise TypeError
    buffer = data.encode("latin-1") if isinstance(data, str) else data
    return np.frombuffer(buffer, code).reshape(shape, order="F" if fortran else "C")
