"""How each preset is trained."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastvp.metrics.losses import Loss
from fastvp.models.base import check_counts
from fastvp.models.presets import PRESETS
from fastvp.runtime.precision import PRECISIONS

#: The PyTorch optimiser behind each name. Muon leaves it only the parameters that are no matrices.
OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": torch.optim.AdamW}
#: Stands in a recipe for a loss that `fit` was given as a function.
CUSTOM_LOSS = "custom"
SCHEDULES = ("cosine", "one-cycle", "constant")
#: Unless `val_every` is set, validation follows every epoch, or as many epochs as make this many steps.
FEWEST_STEPS_BETWEEN_VALIDATIONS = 200


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. These are the settings of `fastvp train` and `fastvp.fit`.

    Attributes:
        size: the (H, W) that frames are resized to. None, or "native", leaves each video as it is.
        batch_size: clips in a step, over all processes and passes.
        accumulate: the passes that each process's clips are split into.
        epochs: the length of the run and of its schedule.
        steps: in place of `epochs`.
        optimizer: "adam", "adamw" or "muon".
        lr: the peak rate.
        final_lr: where the cosine ends.
        schedule: "cosine", "one-cycle" or "constant".
        weight_decay: the optimiser's.
        augment: flips, and quarter turns of square frames.
        precision: "auto", "float32" or "bfloat16".
        deterministic: PyTorch's deterministic mode, in place of cuDNN's search.
        seed: of the first weights, the order, the crops and the augmentation.
        val_every: steps between validations.
        loss: a sum that `fastvp.metrics.Loss` reads, such as "l1+0.2*ssim".
        clip_norm: gradients are scaled down to at most this norm.
        average: the decay of an average of the weights, which is then what is validated and saved. 0 is none.
        rollout: the frames to predict in training. Past the model's own, its predictions are fed back in.
        crop: the (H, W) of a random window of each training clip.
        moving_crops: windows pan, skip frames, flip and play backwards at random.
        init: a checkpoint or a run whose weights the run starts from.
    """

    size: tuple[int, int] | None = None
    batch_size: int = 16
    accumulate: int = 1
    epochs: int = 50
    steps: int | None = None
    optimizer: str = "adam"
    lr: float = 1e-3
    final_lr: float = 1e-6
    schedule: str = "cosine"
    weight_decay: float = 0.0
    augment: bool = False
    precision: str = "auto"
    deterministic: bool = False
    seed: int = 0
    val_every: int | None = None
    loss: str = "mse"
    clip_norm: float | None = None
    average: float = 0.0
    rollout: int | None = None
    crop: tuple[int, int] | None = None
    moving_crops: bool = False
    init: str | None = None

    def __post_init__(self) -> None:
        optional = [name for name in ("steps", "val_every", "rollout") if getattr(self, name) is not None]
        check_counts(self, 1, "batch_size", "accumulate", "epochs", *optional)
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2^63 - 1; got {self.seed}")
        for name in ("lr", "final_lr", "weight_decay"):
            if not 0 <= getattr(self, name) < 1e38:
                raise ValueError(f"{name} must be from 0 to 1e38; got {getattr(self, name)}")
        for name, choices in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES), ("precision", PRECISIONS)):
            if getattr(self, name).lower() not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}")
            object.__setattr__(self, name, getattr(self, name).lower())
        if self.loss != CUSTOM_LOSS:
            object.__setattr__(self, "loss", str(Loss(self.loss)))
        if self.init is not None:
            object.__setattr__(self, "init", os.path.abspath(os.path.expanduser(self.init)))
        if self.clip_norm is not None and not 0 < self.clip_norm < 1e38:
            raise ValueError(f"clip_norm must be above 0, or none; got {self.clip_norm}")
        if not 0 <= self.average < 1:
            raise ValueError(f"average is a decay, from 0 to below 1, such as 0.99; got {self.average}")
        if self.accumulate > self.batch_size:
            raise ValueError(
                f"accumulate splits a batch into passes, so it can't exceed batch_size ({self.batch_size}); "
                f"got {self.accumulate}"
            )

    def epoch_steps(self, clips: int) -> int:
        """The whole batches in one shuffle of so many clips."""
        return max(1, clips // self.batch_size)

    def total_steps(self, clips: int) -> int:
        """The length of a run on so many clips."""
        return self.steps or self.epochs * self.epoch_steps(clips)

    def validation_steps(self, clips: int) -> int:
        """The steps from one validation to the next."""
        epoch = self.epoch_steps(clips)
        return self.val_every or epoch * math.ceil(FEWEST_STEPS_BETWEEN_VALIDATIONS / epoch)

    def rate(self, step: int, total: int) -> float:
        """The learning rate of a step, counted from 0, as PyTorch's scheduler of that kind gives it."""
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "cosine":
            return _ease(self.lr, min(self.final_lr, self.lr), step / total)
        peak, first = 0.3 * total - 1, self.lr / 25
        if step < peak:
            return _ease(first, self.lr, step / peak)
        return _ease(self.lr, first / 1e4, (step - peak) / (total - 1 - peak)) if total > 1 else self.lr


def _ease(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


_MUON = {"optimizer": "muon", "schedule": "cosine", "loss": "log-mse", "clip_norm": 1.0, "average": 0.99}
#: What `--fast` changes in a published recipe.
FAST: dict[str, Any] = _MUON | {"lr": 6e-3}
_ADAMW = {"optimizer": "adamw", "weight_decay": 0.01}
_UCF = _ADAMW | {"batch_size": 3, "augment": True}
_MNIST = {"schedule": "one-cycle", "epochs": 200}
_LOCAL = _MUON | {"lr": 3e-3, "size": None, "crop": (96, 96), "moving_crops": True}
_CHANGES: dict[str, dict[str, Any]] = {
    "mmvp-ucf": _UCF,
    "mmvp-ucf-mini": _UCF,
    "mmvp-kth": _ADAMW | {"epochs": 150},
    "mmvp-mnist": _MNIST,
    "mmvp-local": _LOCAL | {"batch_size": 2, "steps": 15000, "weight_decay": 0.01},
    "siam-mnist": _MNIST,
    "siam-taxibj": {"lr": 5e-4},
    "siam-weather": {"lr": 5e-3},
    "siam-human": {},
}
RECIPES = {name: replace(Recipe(preset.size), **_CHANGES[name]) for name, preset in PRESETS.items()}
