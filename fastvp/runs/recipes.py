"""How each preset is trained."""

import math
from dataclasses import dataclass, replace

import torch

from fastvp.models.base import check_counts
from fastvp.models.presets import PRESETS
from fastvp.runtime.precision import PRECISIONS

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
SCHEDULES = ("cosine", "one-cycle", "constant")
#: Unless `val_every` is set, validation follows every epoch, or as many epochs as make this many steps.
FEWEST_STEPS_BETWEEN_VALIDATIONS = 200


@dataclass(frozen=True)
class Recipe:
    """docs/training.md describes each setting."""

    size: tuple[int, int]
    batch_size: int = 16
    accumulate: int = 1
    epochs: int = 50
    steps: int | None = None  # in place of `epochs`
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

    def __post_init__(self) -> None:
        optional = [name for name in ("steps", "val_every") if getattr(self, name) is not None]
        check_counts(self, 1, "batch_size", "accumulate", "epochs", *optional)
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2^63 - 1; got {self.seed}")
        for name in ("lr", "final_lr", "weight_decay"):
            if not 0 <= getattr(self, name) < 1e38:
                raise ValueError(f"{name} must be from 0 to 1e38; got {getattr(self, name)}")
        for name, choices in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES), ("precision", PRECISIONS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}")
        if self.accumulate > self.batch_size:
            raise ValueError(
                f"accumulate splits a batch into passes, so it can't exceed batch_size ({self.batch_size}); "
                f"got {self.accumulate}"
            )

    def epoch_steps(self, clips: int) -> int:
        return max(1, clips // self.batch_size)

    def total_steps(self, clips: int) -> int:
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


def _recipes() -> dict[str, Recipe]:
    adamw = {"optimizer": "adamw", "weight_decay": 0.01}
    ucf = adamw | {"batch_size": 3, "augment": True}
    mnist = {"schedule": "one-cycle", "epochs": 200}
    changes: dict[str, dict] = {
        "mmvp-ucf": ucf,
        "mmvp-ucf-mini": ucf,
        "mmvp-kth": adamw | {"epochs": 150},
        "mmvp-mnist": mnist,
        "siam-mnist": mnist,
        "siam-taxibj": {"lr": 5e-4},
        "siam-weather": {"lr": 5e-3},
        "siam-human": {},
    }
    return {name: replace(Recipe(preset.size), **changes[name]) for name, preset in PRESETS.items()}


RECIPES = _recipes()
