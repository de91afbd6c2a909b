"""MATLAB's .mat files: through SciPy, or h5py from version 7.3 on. Shapes are as MATLAB shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fastvp.data.containers import hdf5
from fastvp.data.containers.array import Array, Fetch, reopening

_CLASSES = {
    "double",
    "single",
    "logical",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


def arrays(file: Path) -> list[Array]:
    from scipy.io import matlab

    @contextmanager
    def load(name: str) -> Iterator[Fetch]:
        values = matlab.loadmat(file, variable_names=[name])[name]
        if values.dtype.kind == "c":
            raise ValueError(f"{name} holds complex numbers")
        yield values.__getitem__

    try:
        if matlab.matfile_version(file)[0] == 2:
            return [_transposed(array) for array in hdf5.arrays(file) if not array.key.startswith("#")]
        variables = matlab.whosmat(file)
    except (matlab.MatReadError, TypeError) as error:
        raise ValueError(error) from error
    return [
        Array(
            file,
            name,
            shape,
            np.dtype(kind.replace("logical", "bool")),
            partial(load, name),
            column_major=True,
        )
        for name, shape, kind in variables
        if kind in _CLASSES
    ]


def _transposed(stored: Array) -> Array:
    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        return stored[index[::-1]].T

    return replace(stored, shape=stored.shape[::-1], open=reopening(fetch), column_major=True)
