"""Rows of results: where they were measured, what they add up to, and the file that holds them."""

import datetime
import functools
import json
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fastvp.bench.contenders import is_ours
from fastvp.runtime.files import atomic_write

FORMAT = "fastvp-bench-1"
Row = dict[str, Any]
#: A new row keeps an old row's other contenders only if these are equal.
_IDENTITY = ("workload", "shapes", "mode", "dtype", "layout", "environment")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = None
    with suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = found[1].strip() if found else platform.processor() or platform.machine()
    threads = torch.get_num_threads()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)})"


@functools.cache
def environment(device: torch.device) -> dict[str, Any]:
    found = dict(device=device_name(device), python=platform.python_version(), torch=str(torch.__version__))
    if device.type == "cuda":
        found.update(cuda=str(torch.version.cuda), cudnn=str(torch.backends.cudnn.version()))
        with suppress(metadata.PackageNotFoundError):
            found["triton"] = metadata.version("triton")
    return found


@functools.cache
def _commit() -> str | None:
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    with suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "--no-optional-locks", "-C", str(root)]
        commit = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True)
        changes = subprocess.check_output([*git, "status", "--porcelain", "fastvp", "kernels", "csrc"])
        return commit.strip() + "-dirty" * bool(changes)
    return None


def stamp() -> dict[str, Any]:
    """Which code was measured, and when."""
    return dict(commit=_commit(), date=datetime.datetime.now(datetime.UTC).date().isoformat())


def fastest(row: Row, role: str) -> dict[str, Any] | None:
    """The record, with its name, of a role's fastest contender: "tuned", or the start of a name.

    Tuned PyTorch is any baseline in the row's dtype, or in any dtype if the row allows that. A role that was never
    timed gives its first failure.
    """

    def plays(name: str, facts: dict[str, Any]) -> bool:
        if role == "tuned":
            return not is_ours(name) and (row.get("any_precision") or facts["dtype"] == row["dtype"])
        return name.startswith(role)

    found = [facts | {"name": name} for name, facts in row["contenders"].items() if plays(name, facts)]
    return min(found, key=lambda facts: facts.get("median", float("inf")), default=None)


def figure(row: Row, role: str, key: str = "median") -> float | None:
    """One figure of a role's fastest contender, if it has it."""
    return (fastest(row, role) or {}).get(key)


def speedup(row: Row, role: str) -> float | None:
    """The role's time over fastvp's. For "floor" this is the share of the floor that fastvp reaches."""
    theirs = row.get("floor", {}).get("seconds") if role == "floor" else figure(row, role)
    ours = figure(row, "fastvp")
    return None if theirs is None or ours is None else theirs / ours


def faults(row: Row) -> list[tuple[str, str, str]]:
    """(contender, status, reason) for each that was not timed."""
    return [(name, f["status"], f["reason"]) for name, f in row["contenders"].items() if f["status"] != "ok"]


def is_broken(row: Row) -> bool:
    """Whether one of our own contenders crashed, was wrong or could not be checked."""
    ours = [status for name, status, _ in faults(row) if is_ours(name)]
    return any(status in ("failed", "wrong", "unchecked") for status in ours)


def worst_first(rows: dict[str, Row]) -> dict[str, Row]:
    """Broken rows, then by the speed-up over tuned PyTorch."""
    order = sorted(rows, key=lambda name: (not is_broken(rows[name]), speedup(rows[name], "tuned") or 1e9))
    return {name: rows[name] for name in order}


def read(path: Path) -> tuple[str, dict[str, Row]]:
    """A results file's device, and its rows by case."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a file of fastvp bench results: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of fastvp bench results")
    return content["device"], content["rows"]


def existing(path: Path, device: str) -> dict[str, Row]:
    """The rows that `merge` would add to. A file of another kind, or of another device, is refused."""
    if not path.exists() or (not path.is_dir() and path.stat().st_size == 0):
        return {}
    owner, rows = read(path)
    if owner != device:
        raise ValueError(f"{path} holds results for {owner}, and this is {device}; name another file")
    return rows


def merge(path: Path, name: str, row: Row) -> Row:
    """Write one row into the device's file, and return it with the contenders that the file already had."""
    device = row["environment"]["device"]
    rows = existing(path, device)
    old = rows.get(name)
    if old is not None and all(old[key] == row[key] for key in _IDENTITY):
        row = row | {"contenders": old["contenders"] | row["contenders"]}
    rows[name] = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(rows[key])}" for key in sorted(rows))
    with atomic_write(path) as temporary:
        temporary.write_text(
            f'{{"format": "{FORMAT}", "device": {json.dumps(device)}, "rows": {{\n{lines}\n}}}}\n'
        )
    return rows[name]
