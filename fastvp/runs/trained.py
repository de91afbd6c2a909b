"""A model as `eval` and `predict` open it, with what its run knows about the data."""

from dataclasses import dataclass
from pathlib import Path

from fastvp.data import DataOptions
from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.files import load
from fastvp.runs.folder import Record, record_of
from fastvp.runs.values import parse_size


@dataclass(frozen=True)
class Trained:
    model: VideoPredictor
    record: Record | None  # None for a bare checkpoint
    size: tuple[int, int] | None  # None for the data's own
    options: DataOptions


def open_trained(path: Path, size: str | None) -> Trained:
    model, record = load(path).eval(), record_of(path)
    chosen = record.settings.recipe.size if record else None
    if size is not None:
        chosen = None if size == "native" else parse_size(size)
    return Trained(model, record, chosen, record.data_options() if record else DataOptions())
