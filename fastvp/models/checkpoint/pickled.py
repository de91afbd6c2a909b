"""Reading the tensors of a `torch.save` file without running its code."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

#: The names in a pickled NumPy 1 or 2 scalar or array. A file from before PyTorch 1.6 can't list its own.
_NUMPY = {"numpy.dtype", "numpy.ndarray"} | {
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")
}


class _Ignored:
    """Stands in for a NumPy value."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Record:
    """Stands in for any other class or function. Its instances only hold the items and attributes given."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def read_pickled(path: Path) -> Any:
    """The file's containers and tensors, on the CPU.

    Training scripts save scores, schedulers and settings beside the weights. PyTorch's restricted unpickler
    is given an inert stand-in for each class and function that these name, so none is imported or called.
    """
    try:
        zipped = zipfile.is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else _NUMPY
        stand_ins: list[Any] = [(_Ignored if name.startswith("numpy.") else _Record, name) for name in names]
        with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle raises nearly anything
        # PyTorch's outer message advises turning the protection off.
        cause = str(error.__context__ or error).strip().partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"it is damaged, is no checkpoint, or can't be read without running pickled code ({cause})"
        ) from None
