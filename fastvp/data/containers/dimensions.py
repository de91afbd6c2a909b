"""What the named dimensions and the time axis of NetCDF and Zarr say about an array."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np

from fastvp.data.containers.array import Array

_NAMES = {
    "T": r"t|nt|(.*_)?times?(_?\d+|_counter)?|timestamp|date(time)?|frames?|days?|months?|years?",
    "H": r"[nr]?y[ct0]?|.*lat(itude)?s?(_?\d+)?|rows?|south_north.*|northing",
    "W": r"[nr]?x[ct0]?|.*lon(gitude)?s?(_?\d+)?|col(umn)?s?|west_east.*|easting|width",
    "C": r"c|channels?|bands?|rgba?|colou?rs?|var(iable)?s?|components?",
    "N": r"number|members?|ens(emble)?(_member)?|reali[sz]ation|samples?|batch|clips?|events?|trajectory",
    "Z": r"n?z|.*lev(el)?s?|depth.*|height.*|alt(itude)?|pressure|isobaric.*|bottom_top.*|layers?|elevation",
}
_DURATION = r"s|h|(nano|micro|milli)?seconds?|minutes?|hours?|days?"  # the units of a forecast's steps
_CF_AXES = {"T": "T", "Y": "H", "X": "W", "Z": "Z"}


@dataclass(frozen=True)
class Coordinate:
    """A variable of at most one dimension."""

    name: str
    dimensions: tuple[str, ...]
    attributes: Mapping[str, Any]
    values: Callable[[], np.ndarray]  # as numbers, with NaN where they are missing

    def text(self, attribute: str) -> str:
        return str(self.attributes.get(attribute, ""))

    @property
    def is_dated(self) -> bool:
        return " since " in self.text("units")


def described(array: Array, dimensions: Sequence[str], coordinates: Sequence[Coordinate]) -> Array:
    """The array with the labels and times that its dimensions give."""
    along = {name: [c for c in coordinates if c.dimensions == (name,)] for name in dimensions}
    labels = "".join(_label(name, along[name]) if dimensions.count(name) == 1 else "?" for name in dimensions)
    if "height" in dimensions and "width" in dimensions:
        labels = "".join(
            "H" if name == "height" else label for name, label in zip(dimensions, labels, strict=True)
        )
    array = replace(array, labels=labels)
    axes = [name for name, label in zip(dimensions, labels, strict=True) if label == "T"]
    if len(axes) > 1:
        return array
    candidates = along[axes[0]] if axes else [c for c in coordinates if not c.dimensions and c.is_dated]
    candidates = [c for c in candidates if c.is_dated or c.name in axes or _named(c.name) == "T"]
    if not candidates:
        return array
    # A forecast's time of issue is not the time that it shows.
    clock = min(candidates, key=lambda c: (c.name not in axes, "ref" in c.name, "valid" not in c.name))
    times = np.atleast_1d(clock.values())
    if times.dtype.kind not in "iuf" or np.isnan(times).all():
        return array
    seconds = _seconds(clock, times) if clock.is_dated else _written_out(times)
    return replace(
        array, times=times.astype(float) if seconds is None else seconds, dated=seconds is not None
    )


@cache
def _named(name: str) -> str:
    return next((label for label, words in _NAMES.items() if re.fullmatch(words, name.lower())), "?")


def _label(dimension: str, coordinates: list[Coordinate]) -> str:
    own = next((c for c in coordinates if c.name == dimension), None)
    if own and own.text("axis").upper() in _CF_AXES:
        return _CF_AXES[own.text("axis").upper()]
    if own and (own.is_dated or own.text("units").startswith("degree")):
        return (
            "T"
            if own.is_dated
            else {"north": "H", "east": "W"}.get(own.text("units").rpartition("_")[2], _named(dimension))
        )
    if own and re.fullmatch(_DURATION, own.text("units")):
        return "T"
    label = _named(dimension)
    return "T" if label == "?" and any(c.is_dated for c in coordinates) else label


def _written_out(times: np.ndarray) -> np.ndarray | None:
    """Dates that are stored as numbers, such as 20210630 or 20210630.5, in seconds since 1970; or None."""
    digits = len(f"{times[0]:.0f}")
    form = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}.get(digits)
    if form is None or not 1800 <= times[0] / 10 ** (digits - 4) < 2200:
        return None
    try:
        dates = [datetime.strptime(f"{time:.0f}", form).replace(tzinfo=UTC) for time in times // 1]
    except ValueError:
        return None
    return np.array([date.timestamp() for date in dates]) + times % 1 * 86400


def _seconds(clock: Coordinate, times: np.ndarray) -> np.ndarray | None:
    """The times as seconds since 1970, or None if their units don't say."""
    import cftime

    calendar = clock.text("calendar") or "standard"
    try:
        dates = cftime.num2date([0, 1], clock.text("units"), calendar)
        origin, after_one = cftime.date2num(dates, "seconds since 1970-01-01", calendar).astype(float)
    except (ValueError, OverflowError):
        return None
    return origin + times.astype(float) * (after_one - origin)
