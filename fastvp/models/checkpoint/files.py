"""Saving and loading models."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint import edits, published
from fastvp.models.checkpoint.header import Header, decode_header, encode_header, read_hub_config
from fastvp.models.checkpoint.image_range import IMAGE_RANGES, infer_image_range
from fastvp.models.checkpoint.pickled import read_pickled
from fastvp.models.checkpoint.state_dicts import find_weights
from fastvp.models.mmvp.model import MMVP
from fastvp.models.presets import Config, configure, kind_of
from fastvp.runtime.files import atomic_write

_IN_A_FOLDER = ("best.safetensors", "last.safetensors", "model.safetensors")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model, its settings, its `training_size` and a checksum as one safetensors file.

    A crash leaves the old file whole.

    Args:
        model: A model of fastvp. It may be on any device, compiled, patched, or inside `DataParallel`,
            `DistributedDataParallel` or `AveragedModel`.
        path: The file to write.

    Raises:
        ValueError: If `load` would bring back another function: for a subclass that overrides a method, a
            forward hook, or a layer that was swapped or edited. An MMVP's replaced predictor is allowed.
    """
    model = edits.unwrapped(model)
    if not isinstance(model, VideoPredictor):
        raise TypeError(
            f"model must be a model of fastvp, such as an MMVP or SIAM; got {type(model).__name__}"
        )
    if fault := edits.why_not_saved(model):
        raise ValueError(
            f"the model no longer matches its config, so it would not come back as it is: {fault}. "
            "Undo that, or save its state_dict() with torch.save and load that into your own model"
        )
    replaced = edits.replaced_predictor(model)
    name = None if replaced is None else type(edits.unwrapped(replaced)).__name__
    tensors = _copied_state(model)
    header = encode_header(Header(model.config, name, model.training_size), tensors)
    _write(path, tensors, {"fastvp": header})


def save_any(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """`save`, or for a module that it refuses, the bare weights under a mark that makes `load` refuse them."""
    if edits.why_not_saved(model) is None:
        save(model, path)
    else:
        model = edits.unwrapped(model)
        _write(path, _copied_state(model), {"fastvp_module": type(model).__name__})


def _copied_state(model: nn.Module) -> dict[str, Tensor]:
    state = edits.state_of(model)
    return {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in state.items()}


def _write(path: str | os.PathLike[str], tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic_write(path) as temporary:  # safetensors' own writer would not raise an OSError
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def find_checkpoint(path: Path) -> Path:
    """The file that `load` opens for a path, which may be a folder."""
    if not path.is_dir():
        return path
    for name in _IN_A_FOLDER:
        if (path / name).exists():
            return path / name
    raise FileNotFoundError(f"{path} holds neither {' nor '.join(_IN_A_FOLDER)}: name a checkpoint file")


def _read(path: Path) -> tuple[Any, dict[str, str]]:
    """What a safetensors file or a pickle holds, and its metadata."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        return read_pickled(path), {}
    try:
        with safetensors.safe_open(path, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}, opened.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged or incomplete ({error})") from None


def _filled(header: Header, tensors: dict[str, Tensor], predictor: nn.Module | None) -> VideoPredictor:
    """The model that a header describes. Nothing is allocated until the tensors are known to fill it."""
    config = header.config
    if header.replaced_predictor is not None and predictor is None:
        raise ValueError(
            f"its predictor was replaced by a {header.replaced_predictor!r}: use fastvp.load(path, predictor=...)"
        )
    for name, count in vars(config).items():  # even an empty model takes time for each layer
        if (
            name.endswith(("blocks", "halvings", "levels"))
            and isinstance(count, int)
            and count > len(tensors)
        ):
            raise ValueError(f"its settings ask for {name}={count}, and it holds only {len(tensors)} tensors")
    try:
        wanted = edits.state_of(edits.stock_model(config, predictor))
    except (RuntimeError, TypeError, OverflowError):
        raise ValueError(f"no model can be built from {config}") from None
    if faults := edits.tensor_differences(tensors, wanted):
        raise ValueError(f"its tensors do not fit the model: {faults}")
    model = edits.stock_model(config, predictor, "cpu")
    names = dict(zip(edits.state_of(model), model.state_dict(), strict=True))
    model.load_state_dict({names[name]: x for name, x in tensors.items()})
    model.training_size = header.training_size
    return model.eval()


def _refuse(what: str, **options: Any) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"it is {what}, so {name} does not apply")


def _load(
    file: Path, predictor: nn.Module | None, config: Config | None, ema: bool, img_range: int | None
) -> VideoPredictor:
    saved, metadata = _read(file)
    if "fastvp" in metadata:
        header = decode_header(metadata["fastvp"], saved)
        _refuse(
            "a file of fastvp.save", config=config not in (None, header.config), ema=ema, img_range=img_range
        )
        return _filled(header, saved, predictor)
    if "fastvp_module" in metadata:
        raise ValueError(
            f"it holds the weights of a {metadata['fastvp_module']!r}, which only your code can build: build it, "
            "and call its load_state_dict(safetensors.torch.load_file(path))"
        )
    weights = find_weights(saved, ema)
    source = published.source_of(weights)
    if source is None:
        _refuse("no checkpoint of the MMVP authors' code", img_range=img_range)
        beside = file.with_name("config.json")
        if config is None and not (file.name == "model.safetensors" and beside.is_file()):
            raise ValueError(
                "it is not an MMVP from the authors' code or OpenSTL, nor a file of fastvp.save (its first tensor "
                f"is {next(iter(weights))!r}). For a fastvp model's state dict, name the model: "
                "fastvp.load(path, config=PRESET), or `fastvp export FILE --preset PRESET --to fastvp`"
            )
        return _filled(Header(config or read_hub_config(beside)), weights, predictor)
    _refuse(f"an MMVP of {source}", config=config, img_range=source == published.OPENSTL and img_range)
    inferred, tensors = published.convert(weights)
    model = _filled(Header(inferred), tensors, predictor)
    if source == published.AUTHORS and isinstance(model, MMVP):
        offset, gain = IMAGE_RANGES[img_range or infer_image_range(model, saved)]
        model.config = dataclasses.replace(inferred, offset=offset, gain=gain)
    return model


def load(
    path: str | os.PathLike[str],
    predictor: nn.Module | None = None,
    *,
    config: Config | str | None = None,
    ema: bool = False,
    img_range: int | None = None,
) -> VideoPredictor:
    """Open a checkpoint. No code from the file is run.

    Args:
        path: A run folder, a folder that holds model.safetensors, a file of `save`, the MMVP authors' .pth,
            OpenSTL's .ckpt, or a state dict.
        predictor: For an MMVP that was saved with a replaced predictor, a new instance of it. Its weights are
            filled in.
        config: For a fastvp model's bare state dict, which holds no settings: a config, or a preset's name.
        ema: Take the moving average of the weights, from a training checkpoint that holds both.
        img_range: The authors' `--img_range`, 1 or 255, for a file whose statistics don't show it.

    Returns:
        The model, on the CPU, in float32 and in eval mode. It takes frames on 0..1.

    Example:
        >>> fastvp.save(fastvp.create_model("mmvp-ucf-mini"), "model.safetensors")
        >>> fastvp.load("model.safetensors").config.width
        16
    """
    if img_range not in (None, *IMAGE_RANGES):
        raise ValueError(f"img_range must be 1 or 255; got {img_range!r}")
    if isinstance(config, str):
        config = configure(config)
    elif config is not None:
        kind_of(config)
    file = find_checkpoint(Path(path))
    try:
        return _load(file, predictor, config, ema, img_range)
    except ValueError as error:
        raise ValueError(f"can't load {file}: {error}") from None
