"""The arrays in a file, whatever its format, read a slice at a time. No file gets to run code."""

from pathlib import Path

from fastvp.data.containers import hdf5, matlab, netcdf, npy, tensors, tiff, zarr_store
from fastvp.data.containers.array import Array, reading
from fastvp.data.filetypes import NETCDFS, content_of
from fastvp.data.source import Unreadable, natural

_READERS = {
    "npy": npy.npy_arrays,
    "npz": npy.npz_arrays,
    "hdf5": hdf5.arrays,
    "netcdf": netcdf.arrays,
    "zarr": zarr_store.arrays,
    "tiff": tiff.arrays,
    "matlab": matlab.arrays,
    "torch": tensors.arrays,
}
#: For a file whose first bytes tell nothing. HDF5 may begin with a block of the user's own.
_BY_SUFFIX = {".npy": "npy", ".npz": "npz", ".pt": "torch", ".pth": "torch", ".mat": "matlab"}
_REFUSED = {
    "archive": "is an archive; unpack it, and give the path of what it holds",
    "GRIB": "is GRIB; convert it to NetCDF",
    "HDF4": "is HDF4; convert it to NetCDF",
}


def open_arrays(file: Path) -> dict[str, Array]:
    """The numeric arrays of a file by key, in natural order."""
    with reading(file):
        kind = content_of(file) or _BY_SUFFIX.get(file.suffix.lower(), "hdf5")
        if kind in _REFUSED:
            raise Unreadable(f"{file.name} {_REFUSED[kind]}")
        if kind == "hdf5" and file.suffix.lower() in NETCDFS:
            kind = "netcdf"
        found = _READERS[kind](file)
    return {a.key: a for a in sorted(found, key=lambda a: natural(a.key)) if a.dtype.kind in "buif"}
