"""What kind of file a suffix, or a file's first bytes, stands for."""

import zipfile
from pathlib import Path

VIDEOS = {".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
VIDEOS |= {".dv", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
TIFFS = {".tif", ".tiff"}
PICTURES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".webp"} | TIFFS
NETCDFS = {".nc", ".nc3", ".nc4", ".cdf", ".netcdf"}
ARRAYS = {".npy", ".npz", ".h5", ".hdf5", ".hdf", ".he5", ".hkl", ".zarr"} | NETCDFS
#: Beside other footage these are mostly weights and labels, so they are read only where there is none.
SIDE_ARRAYS = {".pt", ".pth", ".mat"}
MEDIA = VIDEOS | PICTURES | ARRAYS | SIDE_ARRAYS

_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_SIGNATURES = {
    "npy": (b"\x93NUMPY",),
    "hdf5": (b"\x89HDF\r\n",),
    "netcdf": (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    "matlab": (b"MATLAB ",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "torch": (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",),  # before PyTorch 1.6
    "GRIB": (b"GRIB",),
    "HDF4": (b"\x0e\x03\x13\x01",),
    "archive": (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd"),
}


def is_zarr(names: list[str]) -> bool:
    """Whether a folder with these files is a Zarr store."""
    return any(mark in names for mark in _ZARR_MARKS)


def content_of(file: Path) -> str | None:
    """The format that a file's first bytes show: a key of `_SIGNATURES`, "npz" or "zarr"; or None."""
    if file.is_dir():
        return "zarr"
    if not file.is_file():
        return None
    with open(file, "rb") as handle:
        start = handle.read(262)
    if start.startswith(b"PK") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            return "torch"
        return "npz" if file.suffix.lower() == ".npz" else "archive"
    tar = "archive" if start[257:] == b"ustar" else None
    return next((kind for kind, signatures in _SIGNATURES.items() if start.startswith(signatures)), tar)
