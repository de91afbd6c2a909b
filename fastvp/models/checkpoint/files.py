"""Saving and loading models."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint import published
from fastvp.models.checkpoint.pickled import read_pickled
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.models.presets import Config, build
from fastvp.models.siam.config import SIAMConfig
from fastvp.runtime.files import atomic_write

#: Goes up when a file would mean something else to an older release. Every older version must keep opening.
FORMAT_VERSION = 1
_CONFIGS: dict[str, type[Config]] = {"mmvp": MMVPConfig, "siam": SIAMConfig}


def _unwrapped(model: Any) -> Any:
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):  # torch.compile's wrapper
            model = model._orig_mod
        else:
            return model


def _state(model: nn.Module) -> dict[str, Tensor]:
    """The model's live tensors, under the names that they have when no part is compiled."""
    return {name.replace("_orig_mod.", ""): x for name, x in model.state_dict().items()}


def _build(config: Config, predictor: nn.Module | None, device: str) -> VideoPredictor:
    """A model to load into. The random state is left alone."""
    with torch.random.fork_rng(devices=[]), torch.device(device):
        if predictor is None:
            return build(config)
        if not isinstance(config, MMVPConfig):
            raise ValueError("predictor= is for MMVP, and this is a SIAM")
        return MMVP(config, predictor)


def _differences(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str:
    """How a set of tensors differs from a model's, or nothing."""
    faults = [f"{name} is missing" for name in wanted if name not in found]
    for name, x in found.items():
        if name not in wanted:
            faults.append(f"{name!r} is unexpected")
        elif x.shape != wanted[name].shape:
            faults.append(f"{name} has shape {tuple(x.shape)}, not {tuple(wanted[name].shape)}")
        elif x.is_floating_point() != wanted[name].is_floating_point():
            faults.append(f"{name} has dtype {x.dtype}, not {wanted[name].dtype}")
    return "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write an MMVP or SIAM, with its settings, as one safetensors file. A crash leaves the old file whole.

    The model may be on any device, compiled, or in `DataParallel` or `DistributedDataParallel`.
    """
    model = _unwrapped(model)
    config: Any = getattr(model, "config", None)
    kinds = [name for name, kind in _CONFIGS.items() if isinstance(config, kind)]
    if not kinds or not isinstance(model, VideoPredictor):
        raise TypeError(f"model must be a fastvp MMVP or SIAM; got {type(model).__name__}")
    stock, replaced = _build(config, None, "meta"), None
    if isinstance(model, MMVP) and isinstance(stock, MMVP):
        predictor = _unwrapped(model.predictor)
        same_kind = type(predictor) is type(stock.predictor)
        if not same_kind or _differences(_state(predictor), _state(stock.predictor)):
            stock.predictor, replaced = predictor, type(predictor).__name__
    tensors = _state(model)
    if faults := _differences(tensors, _state(stock)):
        raise ValueError(
            f"the model no longer matches its config, so it could not be loaded again: {faults}. "
            "Save its state_dict() with torch.save instead"
        )
    header = {
        "format_version": FORMAT_VERSION,
        "model": kinds[0],
        "config": dataclasses.asdict(config),
        "replaced_predictor": replaced,
    }
    copies = {
        name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()
    }
    with atomic_write(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(copies, {"fastvp": json.dumps(header)}))


def _config(text: str, tensors: int, predictor: nn.Module | None) -> Config:
    try:
        header = json.loads(text)
        if header["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format version {header['format_version']!r}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade fastvp"
            )
        config = _CONFIGS[header["model"]](**header["config"])
        replaced = header["replaced_predictor"]
    except (KeyError, TypeError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its settings are damaged, or come from a newer fastvp ({error!r})") from None
    if replaced is not None and predictor is None:
        raise ValueError(
            f"its predictor was replaced by a {replaced!r}: use fastvp.load(path, predictor=...)"
        )
    for name, count in vars(config).items():  # even an empty model takes time for each layer
        if name.endswith(("blocks", "halvings")) and count > tensors:
            raise ValueError(f"its settings ask for {name}={count}, and it holds only {tensors} tensors")
    return config


def _read(path: Path, predictor: nn.Module | None) -> tuple[Config, dict[str, Tensor]]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        return published.convert(read_pickled(path))
    try:
        with safetensors.safe_open(path, "pt") as opened:
            header, names = (opened.metadata() or {}).get("fastvp"), opened.keys()
            tensors = {name: opened.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged or incomplete ({error})") from None
    return (
        published.convert(tensors) if header is None else (_config(header, len(tensors), predictor), tensors)
    )


def _find(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in ("best.safetensors", "last.safetensors"):
        if (path / name).exists():
            return path / name
    raise FileNotFoundError(
        f"{path} holds neither best.safetensors nor last.safetensors: name a checkpoint file"
    )


def load(path: str | os.PathLike[str], predictor: nn.Module | None = None) -> VideoPredictor:
    """Open a run folder, a file of `save`, the MMVP authors' .pth or OpenSTL's .ckpt. No pickled code is run.

    The model is on the CPU, in float32 and in eval mode. For an MMVP that was saved with a replaced
    predictor, pass a new instance of it as `predictor`, and its weights are filled in.
    """
    file = _find(Path(path))
    try:
        config, tensors = _read(file, predictor)
        try:  # nothing is allocated until the tensors are known to fill it
            wanted = _state(_build(config, predictor, "meta"))
        except (RuntimeError, TypeError, OverflowError):
            raise ValueError(f"no model can be built from {config}") from None
        if faults := _differences(tensors, wanted):
            raise ValueError(f"its tensors do not fit the model: {faults}")
    except ValueError as error:
        raise ValueError(f"can't load {file}: {error}") from None
    model = _build(config, predictor, "cpu")
    names = dict(zip(_state(model), model.state_dict(), strict=True))
    model.load_state_dict({names[name]: x for name, x in tensors.items()})
    return model.eval()
