"""Models by name."""

import dataclasses
from typing import Any, NamedTuple

from fastvp.models.base import VideoPredictor
from fastvp.models.mmvp import config as mmvp
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.models.siam import config as siam
from fastvp.models.siam.config import SIAMConfig
from fastvp.models.siam.model import SIAM

Config = MMVPConfig | SIAMConfig


class Preset(NamedTuple):
    config: Config
    size: tuple[int, int]  # the frame size of its data set; the model takes any


PRESETS = {name: Preset(*entry) for family in (mmvp, siam) for name, entry in family.PRESETS.items()}


def configure(preset: str, **overrides: Any) -> Config:
    """A preset's config with some settings changed."""
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    config = PRESETS[preset].config
    settings = [field.name for field in dataclasses.fields(config)]
    if unknown := [name for name in overrides if name not in settings]:
        raise ValueError(f"{preset} has no setting {unknown[0]!r}; it has {', '.join(settings)}")
    return dataclasses.replace(config, **overrides)


def build(config: Config) -> VideoPredictor:
    return MMVP(config) if isinstance(config, MMVPConfig) else SIAM(config)


def create_model(preset: str, **overrides: Any) -> VideoPredictor:
    """A new, untrained model. `overrides` are settings of `MMVPConfig` or `SIAMConfig`."""
    return build(configure(preset, **overrides))
