"""Zarr stores: through xarray where their dimensions have names, and otherwise through zarr."""

import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastvp.data.containers.array import Array, reopening
from fastvp.data.containers.dimensions import Coordinate, described

_METADATA = {"zarr.json", ".zarray", ".zattrs", ".zmetadata"}


def arrays(folder: Path) -> list[Array]:
    import zarr

    documents = [
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in _METADATA.intersection(names)
    ]
    metadata = json.dumps([json.loads(document.read_bytes()) for document in documents])
    if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', metadata):
        raise ValueError("it holds pickled objects, which could run code")
    root = zarr.open(str(folder), mode="r")
    if isinstance(root, zarr.Group) and re.search(r'"(_ARRAY_DIMENSIONS|dimension_names)": \[', metadata):
        return list(_named(folder))
    return [Array(folder, key, node.shape, node.dtype, reopening(_fetch, node)) for key, node in _plain(root)]


def _fetch(node: Any, index: Any = ...) -> np.ndarray:
    return np.asarray(node[index])


def _plain(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if hasattr(node, "shape"):
        yield key, node
    else:
        for name in node:
            yield from _plain(node[name], f"{key}/{name}".lstrip("/"))


def _named(folder: Path) -> Iterator[Array]:
    import xarray

    groups = xarray.open_groups(
        folder,
        engine="zarr",
        consolidated=False,
        cache=False,
        decode_times=False,
        decode_timedelta=False,
        decode_coords="all",
    )
    for path, group in groups.items():
        coordinates = [
            Coordinate(str(name), tuple(map(str, v.dims)), v.attrs, partial(_fetch, v))
            for name, v in group.variables.items()
            if v.ndim < 2
        ]
        for name, data in group.data_vars.items():
            key = f"{path.strip('/')}/{name}".lstrip("/")
            array = Array(folder, key, data.shape, data.dtype, reopening(_fetch, data.variable))
            yield described(array, [*map(str, data.dims)], coordinates)
