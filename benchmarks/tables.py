"""Results as Markdown: the rows that a user decides by, and every row that loses. Any subset may be present."""

import re
import statistics

from fastvp.bench.results import Row, faults, figure, is_broken, speedup, worst_first
from fastvp.bench.table import amount, ratio, time_of

Rows = dict[str, Row]
#: The README's rows. One is shown only if torch.compile was among its baselines.
HEADLINE = {
    "step/mmvp-ucf": "MMVP training step, 512x512",
    "best/mmvp-ucf": "MMVP training step, 512x512",
    "infer/mmvp-ucf/512": "MMVP inference, 512x512",
    "infer/mmvp-ucf/1080p": "MMVP inference, 1080p",
    "step/siam-mnist": "SIAM training step, Moving MNIST",
    "step/siam-human": "SIAM training step, Human3.6M",
    "compose/mmvp-kth": "Composition, KTH",
    "motion_matrices/window": "Windowed motion matrices",
    "inception/siam-human": "Inception layer, Human3.6M",
}
#: The manual's rows.
SHOWN = [
    *HEADLINE,
    "step/mmvp-ucf/batch-16",
    "stream/mmvp-ucf",
    "step/mmvp-local/1080p",
    "infer/mmvp-local/1080p",
]
HOSTS = {"esrgan": "spandrel's ESRGAN", "mednext": "MONAI's MedNeXt-S, kernel 5"}
NOTHING = "No results are recorded."
UNCOMPILED = "† `torch.compile` was not among the variants timed."
#: A row loses if tuned PyTorch takes less than this share of fastvp's time.
LOSING = 1 / 1.05


def escape(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def starting(rows: Rows, prefix: str) -> Rows:
    """The rows whose names start with a prefix."""
    return {name: row for name, row in rows.items() if name.startswith(prefix)}


def drawn(rows: Rows) -> Rows:
    """The sweep's rows that were drawn from a seed and timed on both sides, worst first."""
    return worst_first(
        {n: row for n, row in rows.items() if row.get("seed") is not None and speedup(row, "tuned")}
    )


def _loses(row: Row) -> bool:
    return (speedup(row, "tuned") or 1) < LOSING


def shown(rows: Rows) -> Rows:
    """The rows of the main table: those in `SHOWN`, then any other outside the sweep and the hosts that loses."""
    others = [name for name in rows if not name.startswith(("sweep/", "host/")) and _loses(rows[name])]
    return {name: rows[name] for name in [*SHOWN, *others] if name in rows}


def _table(header: list[str], body: list[list[str]], text_columns: int) -> list[str]:
    """The table as a list of one paragraph, or of none if it has no rows."""
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return ["\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *body))] if body else []


def _percent(value: float | None) -> str:
    return "-" if value is None else "<1%" if 0 < value < 0.005 else f"{value:.0%}"


def _gain(row: Row, role: str) -> str:
    gain = speedup(row, role)
    if gain is None:
        return time_of(row, role) if figure(row, role) is None else "-"
    mark = "†" * (role == "tuned" and "median" not in row["contenders"].get("compiled", {}))
    return (f"**{ratio(gain)}**" if gain < LOSING else ratio(gain)) + mark


def _peaks(row: Row) -> str:
    return " / ".join(
        time_of(row, role) if figure(row, role) is None else amount(figure(row, role, "peak_bytes"), " ")
        for role in ("fastvp", "reference")
    )


def _dtype(row: Row) -> str:
    return "each side's best precision" if row.get("any_precision") else row["dtype"]


def _input(row: Row) -> str:
    return f"{row['mode']}, {'x'.join(map(str, row['shapes'][0]))}, {_dtype(row)}"


def _main_table(rows: Rows) -> list[str]:
    body = [
        [
            f"`{name}`",
            _input(row),
            time_of(row, "fastvp", " "),
            *(_gain(row, role) for role in ("reference", "tuned", "torch")),
            _percent(speedup(row, "floor")),
            _peaks(row),
        ]
        for name, row in rows.items()
    ]
    header = "Case, Input, Time, Over reference, Over tuned, Over `torch`, Share of floor, Peak memory / reference's"
    return _table(header.split(", "), body, 2)


def _host_table(rows: Rows) -> list[str]:
    body = []
    for name, row in starting(rows, "host/").items():
        timm = re.search(r"name=(\S+)", row["workload"])
        title = f"timm's `{timm[1]}`" if timm else HOSTS.get(name.removeprefix("host/"), f"`{name}`")
        ran = ", ".join(f"`{op}`" for op in row["contenders"].get("fastvp", {}).get("ran", {})) or "none"
        gains = [_gain(row, "reference"), _gain(row, "eager-channels-last")]
        body.append([title, _input(row), ran, time_of(row, "fastvp", " "), *gains, _peaks(row)])
    header = "Patched model, Input, Ops, Time, Over unpatched, Over channels-last, Peak memory / unpatched"
    return _table(header.split(", "), body, 3)


def _comparisons(rows: Rows) -> list[str]:
    """fastvp against itself."""
    lines = []
    if "stream/mmvp-ucf" in rows and (gain := speedup(rows["stream/mmvp-ucf"], "plain")):
        lines.append(f"Streaming `mmvp-ucf` is {ratio(gain)} as fast as fastvp window by window.")
    names = "infer/mmvp-ucf/1080p", "infer/mmvp-local/1080p"
    paper, local = (name in rows and figure(rows[name], "fastvp") for name in names)
    if paper and local:
        lines.append(f"At 1080p, `mmvp-local` predicts {ratio(paper / local)} as fast as `mmvp-ucf`.")
    return [" ".join(lines)] if lines else []


def _sweep_summary(rows: Rows) -> list[str]:
    if not (rows := drawn(rows)):
        return []
    gains = [speedup(row, "tuned") for row in rows.values()]
    seeds = " and ".join(map(str, sorted({row["seed"] for row in rows.values()})))
    eager = any("median" not in row["contenders"].get("compiled", {}) for row in rows.values())
    return [
        f"Over {len(gains)} shapes drawn from seed {seeds}, the speed-up over {'eager ' * eager}tuned PyTorch has a "
        f"median of {ratio(statistics.median(gains))} and runs from {ratio(min(gains))} to {ratio(max(gains))}; "
        f"more than 5% slower: {sum(map(_loses, rows.values()))}."
    ]


def _sweep(rows: Rows) -> list[str]:
    sentences = _sweep_summary(rows)
    for prefix, what in (
        ("sweep/inception/", "Inception layers"),
        ("sweep/tiny/", "tiny calls, which time dispatch,"),
    ):
        if gains := [gain for row in starting(rows, prefix).values() if (gain := speedup(row, "tuned"))]:
            sentences.append(
                f"The {len(gains)} {what} have a median of {ratio(statistics.median(gains))} "
                f"({ratio(min(gains))} to {ratio(max(gains))})."
            )
    body = [
        [f"`{name}`", f"{_input(row)}, {row['layout']}", time_of(row, "fastvp", " "), _gain(row, "tuned")]
        for name, row in drawn(rows).items()
        if _loses(row)
    ]
    losses = _table(["Losing shape", "Input", "Time", "Over tuned"], body, 2)
    return [" ".join(sentences)] * bool(sentences) + losses


def _notes(rows: Rows) -> list[str]:
    """Why contenders of the rows shown were not timed, and every failure of fastvp's."""
    grouped: dict[tuple[str, str, str], list[str]] = {}
    listed = shown(rows) | starting(rows, "host/")
    for name, row in rows.items():
        for contender, status, reason in faults(row) if name in listed or is_broken(row) else []:
            if status != "skipped":
                grouped.setdefault((name, status, reason), []).append(contender)
    lines = [
        f"- `{name}`, {', '.join(who)}: {status}: {escape(why)}"
        for (name, status, why), who in grouped.items()
    ]
    return ["\n".join(lines)] if lines else []


def device_page(device: str, rows: Rows, source: str, plots: dict[str, str]) -> str:
    """One device's part of the manual. `plots` has the address of each picture, by its caption."""
    versions = {
        ", ".join(f"{key} {value}" for key, value in row["environment"].items() if key != "device")
        for row in rows.values()
    }
    commits = {facts["commit"] or "unknown" for row in rows.values() for facts in row["contenders"].values()}
    origin = escape(f"{'; '.join(sorted(versions))}; commit {', '.join(sorted(commits))}")
    links = ", ".join(f"[{caption}]({address})" for caption, address in plots.items())
    parts = [f"### {escape(device)}", f"From `{source}`: {origin}." + f" Plots: {links}." * bool(plots)]
    parts += [
        *_main_table(shown(rows)),
        *_comparisons(rows),
        *_host_table(rows),
        *_sweep(rows),
        *_notes(rows),
    ]
    return "\n\n".join(parts + [UNCOMPILED] * any("†" in part for part in parts))


def headline(devices: dict[str, Rows]) -> str:
    """The README's table and sentence for each device."""
    parts = []
    for device, rows in devices.items():
        body = []
        for name, title in HEADLINE.items():
            if (row := rows.get(name)) and "compiled" in row["contenders"]:
                what = f"{title}, batch {row['shapes'][0][0]}, {_dtype(row)}"
                gains = [_gain(row, "reference"), _gain(row, "tuned")]
                body.append([what, time_of(row, "fastvp", " "), *gains, _peaks(row)])
        header = "Time", "Over the reference", "Over tuned PyTorch", "Peak memory / reference's"
        parts += _table([escape(device), *header], body, 1) + _sweep_summary(rows)
    return "\n\n".join(parts + [UNCOMPILED] * any("†" in part for part in parts)) or NOTHING
