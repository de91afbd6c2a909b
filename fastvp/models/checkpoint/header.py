"""What a file of `fastvp.save` says beside its tensors, and the config.json of a Hugging Face folder."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastvp.models.checkpoint.checksum import checksum
from fastvp.models.presets import KINDS, Config, kind_of

#: Goes up when a file would mean something else to an older release. Every older version must keep opening.
FORMAT_VERSION = 2
_VERSION_1_FIELDS = {"format_version", "model", "config", "replaced_predictor"}


class Header(NamedTuple):
    """All that `load` needs beside the tensors."""

    config: Config
    replaced_predictor: str | None = None  # the name of its class
    training_size: tuple[int, int] | None = None


def _checksum(fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    return checksum(tensors, json.dumps(fields, sort_keys=True))


def _size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, list | tuple) or len(size) != 2 or any(type(n) is not int or n < 1 for n in size):
        raise ValueError(f"training_size must be (height, width) in pixels, or None; got {size!r}")
    return size[0], size[1]


def encode_header(header: Header, tensors: Mapping[str, Tensor]) -> str:
    """The header as JSON, with a checksum over it and the tensors."""
    fields = {
        "format_version": FORMAT_VERSION,
        "model": kind_of(header.config).name,
        "config": dataclasses.asdict(header.config),
        "replaced_predictor": header.replaced_predictor,
        "training_size": _size(header.training_size),
    }
    return json.dumps(fields | {"sha256": _checksum(fields, tensors)})


def decode_header(text: str, tensors: Mapping[str, Tensor]) -> Header:
    """Undo `encode_header`, for this format or any earlier one. Version 1 has no checksum and no size."""
    try:
        fields = json.loads(text)
        if fields["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format version {fields['format_version']!r}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade fastvp"
            )
        is_version_1 = fields["format_version"] == 1 and fields.keys() <= _VERSION_1_FIELDS
        if not is_version_1 and fields.pop("sha256") != _checksum(fields, tensors):
            raise ValueError("it is damaged: its checksum does not match its contents")
        config = KINDS[fields["model"]].config(**fields["config"])
        return Header(config, fields["replaced_predictor"], _size(fields.get("training_size")))
    except (KeyError, TypeError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its settings are damaged, or come from a newer fastvp ({error!r})") from None


def read_hub_config(path: Path) -> Config:
    """The config that `PyTorchModelHubMixin` wrote. It names no class, so its fields tell the kind of model."""
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} beside it can't be read ({error})") from None
    names = settings.keys() if isinstance(settings, dict) else set()
    kinds = [kind for kind in KINDS.values() if names <= {x.name for x in dataclasses.fields(kind.config)}]
    if len(kinds) != 1:
        raise ValueError(f"{path.name} beside it is not the config of a fastvp model: pass config=")
    return kinds[0].config(**settings)
