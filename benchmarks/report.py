"""Rewrite the tables in docs/benchmarks.md and README.md, and the plots, from benchmarks/results/*.json."""

import argparse
import sys
from pathlib import Path
from urllib.parse import quote

from benchmarks import tables
from benchmarks.tables import Rows
from fastvp.bench import results
from fastvp.runtime.files import atomic_write

ROOT = Path(__file__).resolve().parents[1]
CAPTIONS = {
    "speed-up": "speed-ups",
    "memory": "memory against resolution",
    "floor": "share of the floor",
    "sweep": "the sweep",
}


def _devices(root: Path) -> dict[Path, tuple[str, Rows]]:
    found = {path: results.read(path) for path in sorted(root.glob("benchmarks/results/[!.]*.json"))}
    if len({device for device, _ in found.values()}) < len(found):
        raise ValueError("two files in benchmarks/results hold the same device")
    return found


def _plotted(source: Path, rows: Rows) -> dict[str, tuple[str, Rows]]:
    """Each plot that has two rows or more: its path under docs/, and its rows."""
    presets = {
        name: row for name, row in rows.items() if not name.startswith(("sweep/", "small/", "command/"))
    }
    series = [
        (name, row)
        for name, row in tables.starting(rows, "infer/mmvp-ucf/").items()
        if "-float32" not in name and results.figure(row, "fastvp", "peak_bytes")
    ]
    chosen = {
        "speed-up": {name: row for name, row in presets.items() if results.speedup(row, "tuned")},
        "memory": dict(sorted(series, key=lambda item: item[1]["shapes"][0][-2:])),
        "floor": {name: row for name, row in presets.items() if results.speedup(row, "floor")},
        "sweep": tables.drawn(rows),
    }
    return {
        kind: (f"plots/{source.stem}-{kind}.svg", shown) for kind, shown in chosen.items() if len(shown) > 1
    }


def _between(path: Path, marker: str, content: str) -> str:
    start, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{path} needs the lines {start} and {end}")
    return f"{before}{start}\n{content}\n{end}{after}"


def pages(root: Path = ROOT) -> dict[Path, str]:
    """What each page should hold."""
    devices, parts = _devices(root), []
    for source, (device, rows) in devices.items():
        plots = {CAPTIONS[kind]: quote(path) for kind, (path, _) in _plotted(source, rows).items()}
        parts.append(tables.device_page(device, rows, source.relative_to(root).as_posix(), plots))
    page, readme = root / "docs" / "benchmarks.md", root / "README.md"
    return {
        page: _between(page, "results", "\n\n".join(parts) or tables.NOTHING),
        readme: _between(readme, "headline", tables.headline(dict(devices.values()))),
    }


def write(root: Path = ROOT) -> None:
    """Rewrite the pages and the plots."""
    from benchmarks.plots import draw  # `pages` needs no Matplotlib

    texts = pages(root)
    for source, (device, rows) in _devices(root).items():
        for kind in CAPTIONS:  # a plot may have lost its rows
            (root / "docs" / "plots" / f"{source.stem}-{kind}.svg").unlink(missing_ok=True)
        for kind, (path, shown) in _plotted(source, rows).items():
            draw(kind, device, shown, root / "docs" / path)
    for page, text in texts.items():
        with atomic_write(page) as temporary:
            temporary.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.report", description=__doc__).parse_args()
    try:
        write()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
