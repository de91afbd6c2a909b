"""WeatherBench: one variable's folder, a year a file."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from fastvp.data.arrays import Oriented, array_video, choose_arrays, joined_video, unit_range
from fastvp.data.axes import find_axes
from fastvp.data.containers import open_arrays
from fastvp.data.layouts.footage import by_folder
from fastvp.data.options import DataOptions
from fastvp.data.source import Part, Request, Source, Unreadable, Video, some

_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_NAME = re.compile(r".+_\d{4}_(5\.625|2\.8125|1\.40625)deg")
_GRIDS = ((32, 64), (64, 128), (128, 256))
_SPLITS = dict.fromkeys(range(2010, 2016), "train") | {2016: "val", 2017: "test", 2018: "test"}


def find(request: Request) -> Source | None:
    yearly = by_folder(f for f in request.files if f.suffix.lower() == ".nc" and _YEAR.search(f.stem))
    folders = {folder: files for folder, files in yearly.items() if _is_weatherbench(files)}
    chosen = [folder for folder in folders if folder.name.startswith("2m_temperature")] or list(folders)
    if not chosen:
        return None
    if len(chosen) > 1:
        raise ValueError(f"{request.path} holds {some([*map(request.name, chosen)])}; give the path of one")
    files = {_year(file): file for file in folders[chosen[0]]}
    options = replace(request.options, standardise=request.options.value_range is None)
    source = Source(
        "WeatherBench", [], is_field=options.is_field, in_time_order=True, takes_array_options=True
    )
    splits = _SPLITS if options.split in ("auto", "official") else {}
    if files.keys() & splits.keys():
        if unused := sorted(files.keys() - splits.keys()):
            source.notes.append(f"skipped years outside the published split: {some(unused)}")
        files = {year: file for year, file in files.items() if year in splits}
    years = {}
    for year, file in sorted(files.items()):
        try:
            array, *more = choose_arrays(file, options.array_key)
        except Unreadable as error:
            source.notes.append(f"skipped {year}: {error}")
            continue
        if more:
            raise ValueError(f"{file} holds several fields; choose with --array-key")
        unnamed = "T" not in array.labels and len(array.shape) == 3
        years[year] = array, find_axes(array, request.channels, options.axes or ("THW" if unnamed else None))
    for (split, _), group in groupby(enumerate(years), lambda item: (splits.get(item[1]), item[1] - item[0])):
        source.videos += _joined({year: years[year] for _, year in group}, split, options)
    return source


def _year(file: Path) -> int:
    return int(_YEAR.findall(file.stem)[0])


def _is_weatherbench(files: list[Path]) -> bool:
    """Whether they are a year each, with its file names or with its temperature on one of its grids."""
    if len(set(map(_year, files))) < len(files):
        return False
    if all(_NAME.fullmatch(file.stem) for file in files):
        return True
    with suppress(Unreadable, KeyError):
        return open_arrays(files[0])["t2m"].shape[1:] in _GRIDS
    return False


def _joined(years: dict[int, Oriented], split: str | None, options: DataOptions) -> list[Video]:
    """Consecutive years as one video, so that clips cross New Year; or apart, if each holds several clips."""
    convert = unit_range(list(years.values()), options)
    if any("N" in axes for _, axes in years.values()):
        return [array_video(a.file.name, a, axes, convert, Part(split=split)) for a, axes in years.values()]
    name = "-".join(map(str, sorted({min(years), max(years)})))
    return [joined_video(name, list(years.values()), convert, Part(split=split))]
