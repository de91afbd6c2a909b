"""Runs commands one after another, each within a time limit and whatever became of the one before."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
#: Seconds between interrupting a stage and killing it.
GRACE = 5


class Stage(NamedTuple):
    """A command, and the log that it appends to.

    Attributes:
        reserved: Under a total limit, the seconds that the stages before this one must leave for it.
        environment: Variables to set.
    """

    command: list[str]
    log: str
    reserved: int = 0
    environment: tuple[tuple[str, str], ...] = ()


def _stop(process: subprocess.Popen) -> None:
    """End a stage and its children. The interrupt comes first, so that pytest prints its failures."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(name: str, stage: Stage, out: Path, limit: float) -> str:
    """Run a stage into its log. Returns "passed", or what happened instead."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **dict(stage.environment)}
    with (out / stage.log).open("a") as log:
        print(f"\n== {name}: {' '.join(stage.command)}", file=log, flush=True)
        try:
            process = subprocess.Popen(
                stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return f"FAILED: can't start {stage.command[0]} ({error.strerror})"
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            return f"FAILED: stopped at its limit of {limit:.0f} s"
        finally:
            _stop(process)
    return f"FAILED: exit status {status}" if status else "passed"


def note(out: Path, line: str) -> None:
    """Print a line, and add it to the summary."""
    print(line, flush=True)
    out.mkdir(parents=True, exist_ok=True)
    with (out / "summary.txt").open("a") as summary:
        print(line, file=summary)


def run_all(stages: dict[str, Stage], out: Path, total: float = 1e9, each: float = 1e9) -> bool:
    """Run the stages within `total` seconds, and each within `each`. Returns whether all passed."""
    out.mkdir(parents=True, exist_ok=True)
    previous = signal.signal(
        signal.SIGTERM, lambda *_: sys.exit("terminated")
    )  # so that the stage is stopped
    deadline, passed = time.monotonic() + total, True
    reserved = sum(stage.reserved for stage in stages.values())
    for name, stage in stages.items():
        start, reserved = time.monotonic(), reserved - stage.reserved
        limit = min(each, deadline - start - reserved - GRACE)
        verdict = run(name, stage, out, limit) if limit > 0 else "FAILED: no time was left"
        note(out, f"{name:<15}{time.monotonic() - start:>4.0f} s  {stage.log:<14} {verdict}")
        passed &= verdict == "passed"
    signal.signal(signal.SIGTERM, previous)
    return passed
