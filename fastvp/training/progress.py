"""Progress: a bar on a terminal, and a line now and then anywhere else."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 15


class Display:
    """Shows a fraction done. Text is never read as markup.

    Args:
        shown: if false, nothing is printed.
        done: the fraction to start from.
        brief: for a job that is usually over at once. Lines then come only by the clock, not at each tenth.
    """

    def __init__(self, shown: bool, done: float = 0.0, brief: bool = False) -> None:
        self.console = Console(quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.bar = Progress(
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
        )
        self.task = self.bar.add_task("starting", total=1, completed=0)
        self.live = shown and self.console.is_interactive
        self.first: tuple[float, float] | None = None  # the first report bears the start-up, so rates skip it
        self.printed = (
            (time.monotonic(), 1.0) if brief else (-float("inf"), done)
        )  # the last line's time and fraction

    def __enter__(self) -> "Display":
        if self.live:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.bar.stop()

    def say(self, text: str) -> None:
        """Print a line, above the bar if there is one."""
        self.console.print(text)

    def update(self, done: float, text: str, clips: int | None = None) -> None:
        """Show the fraction `done` and `text`, with the speed. `clips` is how many the whole job has, if any."""
        now = time.monotonic()
        began, start = self.first = self.first or (now, done)
        if done > start and now > began:
            speed = (done - start) / (now - began)
            text += f"  {speed * clips:,.1f} clips/s" if clips else ""
            text += f"  {timedelta(seconds=round((1 - done) / speed))} left"
        if self.live:
            self.bar.update(self.task, completed=done, description=text)
        elif now - self.printed[0] > SECONDS_BETWEEN_LINES or int(10 * done) > int(10 * self.printed[1]):
            self.say(text)
            self.printed = (now, done)
