"""Putting frames in order by their names, and finding the gaps between them.

Names that differ only in their numbers are a family. Each notation of `stamps.py` that fits a whole family is
a reading of it, and so is taking every number as a plain count. The reading with the fewest gaps wins.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

from fastvp.data.source import Part
from fastvp.data.stamps import DECIMALS, Notation, Number, family_of, notations

Item = TypeVar("Item")

_DIGITS = re.compile(r"\d+")
# What the word before a number says that it counts.
_TIME_WORD = re.compile(r"t|tp|time(point|step)?|step|fr|frm|frame|im|img|image")
_CLIP_WORD = re.compile(r"v|vid|video|clip|seq|sequence|scene|sample|take|shot|run|trial|ep|episode|sim|traj")
_PLACE_WORD = re.compile(
    r"[bcpswxyz]|xy|ch|chan|channel|band|cam|camera|view|slice|plane|depth|layer|lev|level|pos|position|site"
    r"|tile|well|row|col|mem|member|ens"
)
_FEW = 10  # a last number with fewer values than this may well count cameras or slices


@dataclass(frozen=True)
class Series(Generic[Item]):
    """Frames in order, by their numbers or their times."""

    frames: dict[Any, Item]
    timed: bool = False

    def __len__(self) -> int:
        return len(self.frames)

    def parts(self, step: float | None = None) -> list[Part]:
        return stretches(list(self.frames), self.timed, step)


def stretches(places: Sequence[Any], timed: bool, step: float | None = None) -> list[Part]:
    """The parts between the gaps in some numbers or times. A step of time that is too short is a gap too."""
    jumps = [after - before for before, after in pairwise(places)]
    usual = step or statistics.median_low([jump for jump in jumps if jump > 0] or [1])
    gaps = [i + 1 for i, jump in enumerate(jumps) if 2 * jump > 3 * usual or (timed and 5 * jump < 3 * usual)]
    return [Part(start, stop) for start, stop in pairwise([0, *gaps, len(places)])]


def in_order(named: Iterable[tuple[str, Item]], frame_order: str | None) -> list[Series[Item]]:
    """The sequences among some named items, such as a folder's files. Those that fit none are left out."""
    families: dict[str, dict[str, Item]] = defaultdict(dict)
    for name, item in named:
        families[family_of(name)].setdefault(name.casefold(), item)
    return [
        Series({place: family[name] for place, name in series.frames.items()}, series.timed)
        for family in families.values()
        if len(family) > 1
        for series in _best_reading(list(family), frame_order or "").sequences
    ]


class _Field(NamedTuple):
    """One of the numbers that all the names of a family have."""

    position: int  # among the runs of digits, from 1
    word: str  # the letters before it
    timed: bool


class _Reading:
    """The sequences that one way of reading a family's names gives."""

    def __init__(self, sequences: list[Series[str]], names: int, doubt: str, date_order: str = "") -> None:
        self.sequences = [series for series in sequences if len(series) > 1]
        self.doubt = doubt  # why it must not be used without asking
        self.date_order = date_order
        self._left_out = names - sum(map(len, self.sequences))

    @cached_property
    def pieces(self) -> int:
        """The unbroken stretches, and the names that are left out."""
        return self._left_out + sum(len(series.parts()) for series in self.sequences)

    def coarse_pieces(self) -> int:
        """`pieces`, without the breaks at steps that are too short, which only times have."""
        return self._left_out + sum(len(stretches(list(series.frames), False)) for series in self.sequences)

    def order(self) -> list[list[str]]:
        return [list(series.frames.values()) for series in self.sequences]


def _best_reading(names: list[str], frame_order: str) -> _Reading:
    counted = _as_counts(names, frame_order)
    if counted.pieces == 1 and _is_even(counted.sequences[0]) and not frame_order.isalpha():
        return counted
    usable = [
        notation
        for notation in notations()
        if not frame_order.isalpha() or notation.date_order in ("", frame_order)
    ]
    readings = []
    for order in ("ymd", "dmy", "mdy"):  # a date may be followed by a clock or by a counter
        if dates := _as_times(names, [n for n in usable if n.certain and n.date_order == order], frame_order):
            readings.append(min(dates, key=_Reading.coarse_pieces))
    if not readings:
        readings = _as_times(names, [DECIMALS], frame_order)
        if not (readings and _are_decimals(names)):
            # Every mix of some videos, cameras and frames can pass for days, months and short years.
            is_grid = _is_grid(names)
            possible = [
                n for n in usable if not n.certain and (n.has_clock or not (n.date_order and is_grid))
            ]
            readings = [counted, *readings, *_as_times(names, possible, frame_order)]
    best = min(readings, key=lambda reading: reading.pieces)
    scattered = 3 * best.pieces > len(names)  # then a few gaps more or less prove nothing
    for rival in readings:
        both_dates = best.date_order and rival.date_order not in ("", best.date_order)
        if both_dates and (scattered or rival.pieces == best.pieces) and rival.order() != best.order():
            raise ValueError(
                f"the dates in names such as {names[0]} can be read in two ways; set --frame-order "
                f"{best.date_order} or {rival.date_order} (d is the day, m the month and y the year)"
            )
    if best.doubt:
        raise ValueError(best.doubt)
    return best


def _is_grid(names: list[str]) -> bool:
    """Whether several numbers vary, and the names hold every combination of them."""
    counts = [len(set(column)) for column in zip(*map(_DIGITS.findall, names), strict=False)]
    return max(counts, default=0) < len(names) == math.prod(counts)


def _is_even(series: Series[str]) -> bool:
    """Whether one number counts these names in equal steps, so that no other reading could do better."""
    first, *_, last = (_DIGITS.findall(name) for name in series.frames.values())
    changing = sum(a != b for a, b in zip(first, last, strict=True))
    return changing == 1 and len({after - before for before, after in pairwise(series.frames)}) == 1


def _are_decimals(names: list[str]) -> bool:
    """Whether the names have minus signs, or fractions of several lengths with no trailing zeros to count."""
    columns = zip(*(DECIMALS.pattern.findall(name) for name in names), strict=False)
    for column in (set(column) for column in columns):
        fractions = {number.partition(".")[2] for number in column} - {""}
        trimmed = not any(len(digits) > 1 and digits.endswith("0") for digits in fractions)
        if len(column) > 1 and (
            any("-" in n for n in column) or (trimmed and len(set(map(len, fractions))) > 1)
        ):
            return True
    return False


def _as_counts(names: list[str], frame_order: str) -> _Reading:
    """Every run of digits as a whole number. Of names with the same numbers, the first is used."""
    families: dict[str, dict[tuple[Number, ...], str]] = defaultdict(dict)
    for name in names:
        families[_DIGITS.sub("/", name)].setdefault(tuple(map(int, _DIGITS.findall(name))), name)
    sequences, doubt = [], ""
    for outline, rows in families.items():
        found, family_doubt = _index(rows, _fields(outline), frame_order)
        sequences += found
        doubt = doubt or family_doubt
    return _Reading(sequences, len(names), doubt)


def _as_times(names: list[str], candidates: list[Notation], frame_order: str) -> list[_Reading]:
    """A reading for each notation that fits all the names and tells them apart."""
    readings = []
    for notation in candidates:
        shared, _, widths = _parse(names[0], notation)
        rows = {}
        for name in names if "\0" in shared else ():
            outline, values, _ = _parse(name, notation)
            if outline != shared or values in rows:
                break
            rows[values] = name
        if len(rows) < len(names):
            continue
        fields = _fields(shared, widths)
        if notation is DECIMALS:  # whole numbers among them are still counts
            fields = [
                field._replace(timed=any(not isinstance(row[i], int) for row in rows))
                for i, field in enumerate(fields)
            ]
        if notation.certain or any(field.timed and not _CLIP_WORD.fullmatch(field.word) for field in fields):
            sequences, doubt = _index(rows, fields, frame_order)
            readings.append(_Reading(sequences, len(names), doubt, notation.date_order))
    return readings


def _parse(name: str, notation: Notation) -> tuple[str, tuple[Number, ...], list[int]]:
    """The name with NUL for each time and / for each other number, their values, and their runs of digits."""
    outline, values, widths, at = "", [], [], 0

    def add_counts(text: str) -> str:
        for digits in _DIGITS.findall(text):
            values.append(int(digits))
            widths.append(1)
        return _DIGITS.sub("/", text)

    start = 0
    while match := notation.pattern.search(name, start):
        try:
            value: Any = notation.value(match)
        except ValueError:
            start = match.start() + 1
            continue
        outline += add_counts(name[at : match.start()]) + "\0"
        values.append(value)
        widths.append(len(_DIGITS.findall(match[0])))
        at = start = match.end()
    return outline + add_counts(name[at:]), tuple(values), widths


def _fields(outline: str, widths: Sequence[int] = ()) -> list[_Field]:
    marks = re.findall(r"([a-z]*)[-_.= ]*([/\0])", outline)
    return [
        _Field(1 + (sum(widths[:i]) if widths else i), word, mark == "\0")
        for i, (word, mark) in enumerate(marks)
    ]


def _index(
    rows: Mapping[tuple[Number, ...], str], fields: list[_Field], frame_order: str
) -> tuple[list[Series[str]], str]:
    """Sequences in which one field counts the frames, and a doubt about which one does, if there is any."""
    if len(rows) < 2:
        return [], ""
    ordered = sorted(rows)
    distinct = {
        i: count for i, column in enumerate(zip(*rows, strict=True)) if (count := len(set(column))) > 1
    }
    # The first fields that tell all the names apart. Later ones only go along, as a score or an end time does.
    last = next(i for i in distinct if len({row[: i + 1] for row in rows}) == len(rows))
    keys = {i: count for i, count in distinct.items() if i <= last}
    chosen = [i for i in distinct if frame_order.isdigit() and fields[i].position == int(frame_order)]
    clocks = [i for i, count in distinct.items() if fields[i].timed and count == len(rows)]
    counter = chosen[0] if chosen else _counter(keys, fields)
    if not chosen and len(keys) == 1 and clocks and _rises([row[clocks[0]] for row in ordered]):
        counter = clocks[0]  # an index beside a time: the time shows the gaps
    doubt = ""
    if counter is None:
        counter = last
        doubt = (
            f"it is unclear which number counts the frames in names such as {rows[ordered[0]]} to "
            f"{rows[ordered[-1]]}; set --frame-order {' or '.join(str(fields[i].position) for i in keys)}"
        )
    groups: dict[tuple[Number, ...], dict[Number, str]] = defaultdict(dict)
    for row in sorted(ordered, key=lambda row: [*(row[i] for i in keys if i != counter), row[counter]]):
        groups[tuple(row[i] for i in keys if i != counter)][row[counter]] = rows[row]
    if 2 * len(groups) <= len(rows):
        return [Series(group, fields[counter].timed) for group in groups.values()], doubt
    if distinct[counter] == len(rows):  # the other numbers move with it
        return [Series(dict(sorted((row[counter], rows[row]) for row in rows)), fields[counter].timed)], ""
    return [Series(group, fields[counter].timed) for group in groups.values()], ""


def _rises(values: list[Number]) -> bool:
    return values == sorted(values)


def _counter(keys: dict[int, int], fields: list[_Field]) -> int | None:
    """Which of several fields, given with their numbers of values, counts the frames; None if it is unclear."""
    *earlier, last = keys

    def named(words: re.Pattern[str], among: list[int]) -> list[int]:
        return [i for i in among if words.fullmatch(fields[i].word)]

    rivals = [i for i in earlier if not named(_CLIP_WORD, [i]) and not named(_PLACE_WORD, [i])]
    if not rivals or named(_TIME_WORD, [last]):
        return last
    longest = keys[last] >= max(keys[i] for i in rivals)
    times = named(_TIME_WORD, rivals)
    if named(_PLACE_WORD, [last]):
        candidates = times or [i for i in rivals if fields[i].timed] or ([] if longest else rivals)
        return candidates[0] if len(candidates) == 1 else None
    if longest or fields[last].timed or (keys[last] >= _FEW and not times):
        return last
    return times[0] if len(times) == 1 and fields[times[0]].word not in ("im", "img", "image") else None
