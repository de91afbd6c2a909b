"""Checking and changing the fields of a model's config."""

import dataclasses
from typing import Any, TypeVar

AnyConfig = TypeVar("AnyConfig")


def check_counts(config: object, least: int, *names: str) -> None:
    """Require that the named settings are whole numbers of at least `least`."""
    for name in names:
        value = getattr(config, name)
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")


def check_flags(config: object, *names: str) -> None:
    """Require that the named settings are true or false."""
    for name in names:
        if not isinstance(getattr(config, name), bool):
            raise ValueError(f"{name} must be true or false; got {getattr(config, name)!r}")


def overridden(preset: AnyConfig, **overrides: Any) -> AnyConfig:
    """A preset's config with some settings changed.

    Where `out_frames` defaults to `in_frames`, as in SIAM, it follows a new `in_frames` unless it is given too.
    """
    config: Any = preset
    if "in_frames" in overrides and getattr(type(config), "out_frames", 0) is None:
        overrides.setdefault("out_frames", None)
    return dataclasses.replace(config, **overrides)
