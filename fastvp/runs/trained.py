"""A model as `eval` and `predict` open it, with what its run knows about the data."""

from dataclasses import dataclass
from pathlib import Path

from fastvp.data import DataOptions
from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.files import load
from fastvp.runs.folder import Record, record_of
from fastvp.runs.values import parse_size

#: The longest rollout that a command takes on: over an hour of video.
MOST_FRAMES = 100_000


@dataclass(frozen=True)
class Trained:
    """A trained model, and how to read frames for it.

    Attributes:
        model: In eval mode, on the CPU.
        record: Its run's record, or None for a bare checkpoint.
        size: The (H, W) to resize frames to, or None for the data's own.
        options: The data options that training used.
    """

    model: VideoPredictor
    record: Record | None
    size: tuple[int, int] | None
    options: DataOptions


def check_horizon(frames: int | None) -> None:
    """Refuse a `--frames` that could only be a slip."""
    if frames is not None and frames > MOST_FRAMES:
        raise ValueError(f"--frames is at most {MOST_FRAMES:,}; got {frames:,}")


def open_trained(path: Path, size: str | None) -> Trained:
    """Open a run folder or a checkpoint.

    Args:
        path: Anything that `fastvp.load` opens.
        size: "HxW" or "native". None means the size that the model was trained at, where that is known and
            matters to the model, and otherwise the data's own.
    """
    model, record = load(path), record_of(path)
    if size is not None:
        chosen = None if size.strip().lower() == "native" else parse_size(size)
    elif record:
        chosen = record.settings.recipe.size
    else:
        chosen = None if model.any_size else model.training_size
    return Trained(model, record, chosen, record.data_options() if record else DataOptions())
