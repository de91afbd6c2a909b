"""An array in a file, and what the file says about its axes."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.source import Unreadable

Fetch = Callable[[Any], np.ndarray]  # the values at a tuple of slices, with NaN where they are missing
Opener = Callable[[], AbstractContextManager[Fetch]]


@dataclass(frozen=True, eq=False)
class Array:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Opener  # for one pass over the values
    labels: str = ""  # by the axes' names: N, T, C, H or W; Z for a depth or level; ? for any other
    times: np.ndarray | None = None  # of the frames
    dated: bool = False  # the times are seconds since 1970, and so compare between files
    white: float | None = None  # the value of white, in a format of pictures
    column_major: bool = False  # from MATLAB, whose users put time last

    def __getitem__(self, index: Any) -> np.ndarray:
        with reading(self.file), self.open() as fetch:
            return fetch(index)

    def __str__(self) -> str:
        return f"{self.file.name}[{self.key}]" if self.key else self.file.name


def reopening(fetch: Callable[..., np.ndarray], *arguments: Any) -> Opener:
    """An opener for a `fetch(*arguments, index)` that opens the file by itself."""
    return lambda: nullcontext(partial(fetch, *arguments))


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Name the file in whatever its reader raises."""
    try:
        yield
    except Unreadable:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        LookupError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise Unreadable(f"{file.name} can't be read ({error})") from error
