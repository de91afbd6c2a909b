"""A run's logs: a CSV file, and TensorBoard's events."""

import csv
import io
import re
import time
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from fastvp.runtime.files import atomic_write, naming

TABLE, EVENTS = "log.csv", "tensorboard"
COLUMNS = ("step", "seconds", "loss", "lr", "psnr", "ssim", "mse", "last_frame_psnr")


def _append(path: Path, content: bytes) -> None:
    with naming(path), path.open("ab") as file:
        file.write(content)


class Logs:
    """Writes both logs at once and in the caller's thread, so that a failed write stops the run.

    Args:
        folder: the run's.
        step: where training starts. What an interrupted run logged after it is dropped.
        split: the name of the held-out clips, which heads their tags in TensorBoard.
    """

    def __init__(self, folder: Path, step: int, split: str) -> None:
        self._table, self._split = folder / TABLE, split
        self._keep_rows(step)
        (folder / EVENTS).mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._events = folder / EVENTS / f"events.out.tfevents.{seconds:010}.{nanoseconds:09}"
        restart = Event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        self._write_events([Event(file_version="brain.Event:2"), restart])

    def _keep_rows(self, last_step: int) -> None:
        lines = self._table.read_bytes().splitlines(keepends=True) if self._table.exists() else []
        if lines and COLUMNS[-1].encode() not in lines[0]:
            raise FileExistsError(f"{self._table} is not a training log; move it, or choose another --out")

        def is_kept(line: bytes) -> bool:
            step = re.match(rb"\d+", line)
            return line.endswith(b"\n") and not (step and int(step[0]) > last_step)

        with atomic_write(self._table) as path:
            path.write_bytes(
                b"".join(line for line in lines if is_kept(line)) or f"{','.join(COLUMNS)}\n".encode()
            )

    def _write_events(self, events: list[Event]) -> None:
        records = io.BytesIO()
        for event in events:
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        _append(self._events, records.getvalue())

    def add_row(self, step: int, seconds: float, values: dict[str, float]) -> None:
        """Log a step. `values` are by the names in `COLUMNS`, and the cells of the others stay empty."""
        row = io.StringIO()
        cells = {name: f"{value:.7g}" for name, value in values.items()}
        writer = csv.DictWriter(row, COLUMNS, lineterminator="\n")
        writer.writerow({"step": step, "seconds": f"{seconds:.2f}", **cells})
        _append(self._table, row.getvalue().encode())
        tags = {
            "loss": "train/loss",
            "lr": "train/lr",
            "last_frame_psnr": f"{self._split}/psnr_of_last_frame",
        }
        scalars = (summary.scalar(tags.get(name, f"{self._split}/{name}"), x) for name, x in values.items())
        self._write_events([Event(step=step, summary=scalar) for scalar in scalars])

    def add_picture(self, step: int, picture: np.ndarray) -> None:
        """Log an RGB picture (H, W, 3) of held-out targets and their predictions."""
        image = summary.image(f"{self._split}/target_and_prediction", picture, dataformats="HWC")
        self._write_events([Event(step=step, summary=image)])
