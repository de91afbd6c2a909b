"""The dates, clock times and decimals that file names hold."""

import calendar
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cache, lru_cache

Number = int | Decimal

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NAME = "|".join([*_MONTHS, "sept", *(name[:3] for name in _MONTHS)])
_DECIMAL = r"(?:(?<![^_=])-)?\d+(?:\.\d+)?(?:e[-+]\d\d?(?!\d))?"
_VARIABLE = re.compile(rf"{_DECIMAL}|(?<![a-z])(?:{_MONTH_NAME}|[ap]m)(?![a-z])")

_TO_ZEROS = str.maketrans("123456789", "0" * 9)

_JOINT = "[-_. ]?"
_YEAR, _SHORT_YEAR = r"(?P<year>(?:19|20)\d\d)", r"(?P<year>\d\d)"
_TWO_DIGITS = r"\d\d|(?<!\d)\d(?!\d)"  # or one that stands alone
_MONTH, _DAY = rf"(?P<month>{_TWO_DIGITS}|{_MONTH_NAME})", rf"(?P<day>{_TWO_DIGITS})"
_HOUR = rf"(?P<hour>{_TWO_DIGITS})"
_MINUTE = rf"{_HOUR}(?P<joint>[-_.: h]?)(?P<minute>{_TWO_DIGITS})"
_SECOND = rf"{_MINUTE}(?:(?P=joint)|m)(?P<second>{_TWO_DIGITS})"
_FRACTION = rf"{_SECOND}(?:[.,]?|[-_](?=\d{{3}}))(?P<fraction>\d+)"
_HALF_OF_DAY = r"(?:[\s_-]?(?P<half>[ap])m(?![a-z]))?"


def family_of(name: str) -> str:
    """What a name has in common with the others of its sequence: all but its numbers, months, am and pm."""
    return _without_variables(name.casefold().translate(_TO_ZEROS))


@lru_cache(maxsize=64)  # with their digits zeroed, most names in a folder are the same
def _without_variables(name: str) -> str:
    return _VARIABLE.sub("/", name)


@dataclass(frozen=True)
class Notation:
    """One way in which a name can give a time."""

    pattern: re.Pattern[str]
    value: Callable[[re.Match[str]], Number]  # raises ValueError for such as month 13
    date_order: str = ""  # "ymd", "dmy" or "mdy"
    certain: bool = False  # no counter looks like this by chance, so names that fit it are times

    @property
    def has_clock(self) -> bool:
        return "hour" in self.pattern.groupindex


DECIMALS = Notation(
    re.compile(_DECIMAL), lambda match: int(match[0]) if match[0].lstrip("-").isdigit() else Decimal(match[0])
)


@cache
def notations() -> list[Notation]:
    """Every notation of a date or a clock. Of two that share a start, the shorter comes first."""
    dates = [
        (order, year == _YEAR, _JOINT.join({"y": year, "m": _MONTH, "d": _DAY}[part] for part in order))
        for year in (_YEAR, _SHORT_YEAR)
        for order in ("ymd", "dmy", "mdy")
    ]
    dates.append(("", False, rf"{_YEAR}{_JOINT}(?P<day_of_year>\d{{3}})"))
    clocks = [
        "",
        *(rf"(?:[-_. t]{{0,3}}| at ){clock}{_HALF_OF_DAY}" for clock in (_HOUR, _MINUTE, _SECOND, _FRACTION)),
    ]
    forms = [(order, certain, day + clock) for order, certain, day in dates for clock in clocks]
    forms += [("", False, form) for form in (_YEAR + _JOINT + _MONTH, _MONTH + _JOINT + _YEAR)]
    padded = [
        clock.replace(_TWO_DIGITS, r"\d\d") for clock in (_MINUTE, _SECOND, _FRACTION)
    ]  # 1_0 is no clock
    forms += [("", False, clock + _HALF_OF_DAY) for clock in padded]
    return [
        Notation(re.compile(rf"(?<!\d){form}(?!\d)"), _seconds, order, certain)
        for order, certain, form in forms
    ]


def _seconds(match: re.Match[str]) -> Number:
    given = {name: text for name, text in match.groupdict().items() if text}
    year, month = int(given.get("year", 0)), given.get("month", "1")
    if year < 100:
        year += 1900 if year >= 69 else 2000  # as strptime does
    month_number = int(month) if month.isdigit() else [name[:3] for name in _MONTHS].index(month[:3]) + 1
    day_of_year = int(given.get("day_of_year", 1))
    hour, minute, second = (int(given.get(name, 0)) for name in ("hour", "minute", "second"))
    if "half" in given:
        hour = hour % 12 + 12 * (given["half"] == "p")
    on_the_clock = max(minute, second) < 60 and (hour, minute, second) <= (24, 0, 0)
    if not (on_the_clock and 1 <= day_of_year <= 365 + calendar.isleap(year)):
        raise ValueError(f"{match[0]} is not a time")
    days = date(year, month_number, int(given.get("day", 1))).toordinal() + day_of_year
    seconds = ((days * 24 + hour) * 60 + minute) * 60 + second
    return Decimal(f"{seconds}.{given['fraction']}") if "fraction" in given else seconds
