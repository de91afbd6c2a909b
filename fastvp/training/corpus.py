"""The clips that a run trains and validates on, from a path or from torch Datasets."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from fastvp.data import Clips, DataOptions, Scale, open_dataset
from fastvp.runs.folder import NO_PATH
from fastvp.runs.recipes import RECIPES, Recipe
from fastvp.runs.settings import Settings
from fastvp.training.datasets import DatasetClips


@dataclass(frozen=True)
class Corpus:
    """A run's data.

    Attributes:
        whole: the training clips, before any crop.
        held_out: the clips that are scored, if there are any.
        split: their name. Those of "val" choose the best checkpoint; those of "test" are scored once, at the end.
        scale: a physical field's, or None for pictures.
        path: the data's, or `NO_PATH`.
        fingerprint: what must stay the same when the run resumes.
        summary: for the user.
        frame_ids: the identities of the "train" and "val" frames.
        workers: the processes that load batches, or None for threads.
    """

    whole: Clips
    held_out: Clips | None
    split: str
    scale: Scale | None
    path: str
    fingerprint: str
    summary: str
    frame_ids: dict[str, Tensor] = field(default_factory=dict)
    workers: int | None = None

    def training_clips(self, settings: Settings) -> Clips:
        """Crops if the recipe asks for them, or if they are the only way to batch videos of several sizes."""
        recipe, whole = settings.recipe, self.whole
        if not (recipe.crop or recipe.moving_crops or len(whole.sizes) > 1):
            return whole
        height, width = recipe.crop or whole.smallest
        if recipe.crop == RECIPES.get(settings.preset, Recipe()).crop:  # a preset's own crop shrinks to fit
            height, width = min(height, whole.smallest[0]), min(width, whole.smallest[1])
        return whole.crops((height, width), seed=recipe.seed, moving=recipe.moving_crops)


def from_path(path: Path, settings: Settings) -> Corpus:
    """Read and split any data that `open_dataset` knows."""
    model = settings.model
    data = open_dataset(
        path,
        in_frames=model.in_frames,
        out_frames=settings.horizon,
        channels=model.channels,
        size=settings.recipe.size or "native",
        options=settings.data,
    )
    split = "val" if data.val else "test"
    return Corpus(
        data.require("train"),
        getattr(data, split) or None,
        split,
        data.scale,
        str(path.absolute()),
        data.fingerprint,
        data.describe(),
        {name: data.frame_ids(name) for name in ("train", "val")},
    )


def from_datasets(train: DatasetClips, val: DatasetClips | None, settings: Settings, workers: int) -> Corpus:
    """Take clips as they are. None is held out of `train`, where neighbours may share their frames."""
    if settings.data != DataOptions() or settings.recipe.size not in (None, train.size(0)):
        raise ValueError("size and the data options apply to a path; a Dataset's clips are used as they are")
    model, lines = settings.model, []
    for name, clips in {"train": train, **({"val": val} if val else {})}.items():
        frames, channels, height, width = clips.shape
        wanted = model.in_frames + settings.horizon, model.channels, model.in_frames
        if (frames, channels, clips.observed or model.in_frames) != wanted:
            found = f"{clips.observed} + {frames - clips.observed}" if clips.observed else frames
            raise ValueError(
                f"training needs {model.in_frames} + {settings.horizon} frames of {model.channels} channels, as "
                f"(T, C, H, W), and the {name} Dataset gives {found} frames of {channels} channels"
            )
        lines.append(f"{name}: {len(clips):,} clips of {frames} frames at {height}x{width}")
    sample = val.batch(range(0, len(val), max(1, len(val) // 8))) if val else None
    is_field = sample is not None and bool(((sample - 0.5).abs() > 0.501).any())
    notes = ["values pass 0..1, so they are scored unclipped, on their own range"] * is_field
    summary = "\n  ".join(["a torch Dataset", *lines, *notes])
    scale = Scale(0.0, 1.0) if is_field else None
    return Corpus(train, val, "val", scale, NO_PATH, "; ".join(lines), summary, workers=workers)
