"""Models by name."""

import dataclasses
from typing import Any, NamedTuple

from fastvp.models.base import VideoPredictor
from fastvp.models.local import config as local
from fastvp.models.local.config import LocalMMVPConfig
from fastvp.models.local.model import LocalMMVP
from fastvp.models.mmvp import config as mmvp
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.models.settings import overridden
from fastvp.models.siam import config as siam
from fastvp.models.siam.config import SIAMConfig
from fastvp.models.siam.model import SIAM

Config = MMVPConfig | LocalMMVPConfig | SIAMConfig


class Kind(NamedTuple):
    """A family of models: its name in checkpoints, its config class and its model class."""

    name: str
    config: type[Config]
    model: type[VideoPredictor]


class Preset(NamedTuple):
    """A named config, and the frame size of its data set. The model itself takes any size."""

    config: Config
    size: tuple[int, int]


KINDS = {
    kind.name: kind
    for kind in (
        Kind("mmvp", MMVPConfig, MMVP),
        Kind("mmvp-local", LocalMMVPConfig, LocalMMVP),
        Kind("siam", SIAMConfig, SIAM),
    )
}
PRESETS = {name: Preset(*entry) for family in (mmvp, local, siam) for name, entry in family.PRESETS.items()}


def list_models() -> list[str]:
    """The names that `create_model` and `fastvp train` accept."""
    return list(PRESETS)


def kind_of(config: object) -> Kind:
    """The family that a config belongs to. Raises TypeError for anything else."""
    for kind in KINDS.values():
        if isinstance(config, kind.config):
            return kind
    names = ", ".join(kind.config.__name__ for kind in KINDS.values())
    raise TypeError(f"config must be one of {names}; got {type(config).__name__}")


def configure(preset: str, **overrides: Any) -> Config:
    """A preset's config with some settings changed."""
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    config = PRESETS[preset].config
    settings = [field.name for field in dataclasses.fields(config)]
    if unknown := [name for name in overrides if name not in settings]:
        raise ValueError(f"{preset} has no setting {unknown[0]!r}; it has {', '.join(settings)}")
    return overridden(config, **overrides)


def build(config: Config) -> VideoPredictor:
    """A new, untrained model with these settings."""
    return kind_of(config).model(config)


def create_model(preset: str, **overrides: Any) -> VideoPredictor:
    """A new, untrained model.

    Args:
        preset: One of `list_models()`.
        **overrides: Settings of the preset's config to change, such as `channels=1`.

    Example:
        >>> model = fastvp.create_model("mmvp-ucf-mini", in_frames=4)
    """
    return build(configure(preset, **overrides))
