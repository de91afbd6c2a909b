"""NetCDF, through netCDF4, which knows its fill values, valid ranges, unsigned types and packing."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.containers.array import Array, reopening
from fastvp.data.containers.dimensions import Coordinate, described

PACKING = {"scale_factor", "add_offset", "_Unsigned"}
MISSING = {"_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"}


def arrays(file: Path) -> list[Array]:
    from netCDF4 import Dataset

    def fetch(key: str, index: Any) -> np.ndarray:
        with Dataset(file) as root:
            return _values(root[key], index)

    with Dataset(file) as root:
        variables = {key: v for key, v in _variables(root) if isinstance(v.datatype, np.dtype)}
        # The library reads zeros where a classic file has been cut short.
        if root.disk_format == "NETCDF3" and file.stat().st_size < sum(
            v.size * v.dtype.itemsize for v in variables.values()
        ):
            raise ValueError("it is cut short")
        coordinates = [
            Coordinate(v.name, v.dimensions, vars(v), cache(partial(_values, v, ...)))
            for v in variables.values()
            if v.ndim < 2 and v.dtype.kind in "iuf"
        ]
        helpers = {
            name
            for v in variables.values()
            for role in ("coordinates", "bounds")
            for name in str(getattr(v, role, "")).split()
        }
        found = []
        for key, variable in variables.items():
            if variable.name not in helpers:
                packed = variable.dtype.kind in "iu" and PACKING & set(variable.ncattrs())
                array = Array(
                    file,
                    key,
                    variable.shape,
                    np.dtype(float) if packed else variable.dtype,
                    reopening(fetch, key),
                )
                found.append(
                    described(array, variable.dimensions, coordinates) if variable.ndim > 1 else array
                )
        return found


def _variables(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield from ((prefix + name, variable) for name, variable in group.variables.items())
    for name, inner in group.groups.items():
        yield from _variables(inner, f"{prefix}{name}/")


def _values(variable: Any, index: Any) -> np.ndarray:
    attributes = set(variable.ncattrs())
    if variable.dtype.itemsize == 1 and not attributes & MISSING:
        variable.set_auto_mask(False)  # by the conventions bytes have no default fill, and 255 is white
    # netCDF4 would unpack in the precision of the attributes, often single. Only it applies _Unsigned, though.
    unpack_here = bool(attributes & PACKING) and "_Unsigned" not in attributes
    variable.set_auto_scale(not unpack_here)
    found = variable[index]
    values = np.ma.getdata(found)
    if unpack_here:
        scale, offset = getattr(variable, "scale_factor", 1), getattr(variable, "add_offset", 0)
        values = values * float(scale) + float(offset)
    return np.where(found.mask, np.nan, values) if np.ma.is_masked(found) else values
