"""HDF5 files, through h5py; or through netCDF4 where they follow its conventions."""

from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.containers import netcdf
from fastvp.data.containers.array import Array, reopening

_NETCDF_ATTRIBUTES = {"DIMENSION_LIST", "_Netcdf4Dimid", *netcdf.PACKING, *netcdf.MISSING}


def arrays(file: Path) -> list[Array]:
    import h5py

    def fetch(key: str, index: Any) -> np.ndarray:
        with h5py.File(file, "r", locking=False) as root:
            return np.asarray(root[key][index])

    def visit(key: str, node: Any) -> bool | None:
        if not isinstance(node, h5py.Dataset) or node.shape is None or key.startswith("hickle_types"):
            return None
        found.append(Array(file, key, node.shape, node.dtype, reopening(fetch, key)))
        return None if _NETCDF_ATTRIBUTES.isdisjoint(node.attrs) else True  # which ends the visit

    found: list[Array] = []
    with h5py.File(file, "r", locking=False) as root:
        is_netcdf = root.visititems(visit)
    return netcdf.arrays(file) if is_netcdf else found
