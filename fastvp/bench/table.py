"""Rows as text. The terminal's table is 100 columns wide, and is printed a row at a time."""

import textwrap

from fastvp.bench.results import Row, fastest, faults, figure, speedup

WIDTH = 100
_LINE = "{:<29}{:>8}{:>8}{:>10}{:>8}{:>8}{:>7}{:>7}{:>7}{:>8}"
HEADER = "\n".join(
    [
        f"{'':<29}{' time of a call ':-^42}{' speed-up ':-^14}{' peak memory ':-^15}",
        _LINE.format(
            "case", "fastvp", "torch", "reference", "tuned", "floor", "ref", "tuned", "fastvp", "tuned"
        ),
    ]
)
LEGEND = (
    "torch: fastvp's algebra without its kernels. reference: eager float32 PyTorch. tuned: its fastest\n"
    "variant in the row's dtype. floor: the least time at this device's measured rates."
)


def _scaled(value: float | None, units: dict[str, float], gap: str) -> str:
    if value is None:
        return "-"
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    value /= units[unit]
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}{gap}{unit}"


def duration(seconds: float | None, gap: str = "") -> str:
    """A time to three digits, with `gap` before its unit."""
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6}, gap)


def amount(size: float | None, gap: str = "") -> str:
    """The same for bytes."""
    return _scaled(size, {"GB": 1e9, "MB": 1e6, "kB": 1e3}, gap)


def ratio(value: float | None) -> str:
    return _scaled(value, {"x": 1}, "")


def time_of(row: Row, role: str, gap: str = "") -> str:
    """A role's median, or why it has none."""
    facts = fastest(row, role)
    if facts is None or facts["status"] == "ok":
        return duration(figure(row, role), gap)
    return {"out of memory": "OOM", "unchecked": "?"}.get(facts["status"], facts["status"])


def lines(name: str, row: Row) -> str:
    """The row, then a note for each contender that was not timed."""
    times = [time_of(row, role) for role in ("fastvp", "torch", "reference", "tuned")]
    gains = [ratio(speedup(row, role)) for role in ("reference", "tuned")]
    peaks = [amount(figure(row, role, "peak_bytes")) for role in ("fastvp", "tuned")]
    text = [_LINE.format(name, *times, duration(row.get("floor", {}).get("seconds")), *gains, *peaks)]
    if gain := speedup(row, "plain"):
        text.append(
            f"  {ratio(gain)} over fastvp without the row's last setting, which takes {time_of(row, 'plain')}"
        )
    for fault in faults(row):
        text += textwrap.wrap(": ".join(fault), WIDTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(text)
