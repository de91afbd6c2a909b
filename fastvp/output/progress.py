"""Showing that a long prediction is getting on."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

Item = TypeVar("Item")
#: Seconds between reports: on a terminal, where one line is rewritten, and in a log.
ON_TERMINAL, IN_LOG = 0.25, 3.0


def with_progress(frames: Iterable[Item], total: int | None) -> Iterator[Item]:
    """Pass frames through, and report on stderr how many are done. A quick run prints nothing."""
    on_terminal, start = sys.stderr.isatty(), time.monotonic()
    reported, line = start, ""
    try:
        for done, frame in enumerate(frames, 1):
            yield frame
            now = time.monotonic()
            if now - reported < (ON_TERMINAL if on_terminal else max(IN_LOG, min(60, (now - start) / 10))):
                continue
            reported, rate = now, done / max(now - start, 1e-9)
            line = f"frame {done:,}, {rate:.1f} a second"
            if total and done <= total:
                left = timedelta(seconds=round((total - done) / rate))
                line = f"frame {done:,} of {total:,} ({done / total:.0%}), {rate:.1f} a second, {left} left"
            print(f"\r{line}\033[K" if on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
    finally:
        if on_terminal and line:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
