"""Where a run's model and default settings come from: a preset's name, or a module of the caller's."""

from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastvp.data import DataOptions
from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.edits import state_of, tensor_differences, unwrapped, why_not_saved
from fastvp.models.checkpoint.files import find_checkpoint, load
from fastvp.models.checkpoint.header import decode_header
from fastvp.models.presets import PRESETS, build, configure, kind_of
from fastvp.runs.folder import Record, record_of
from fastvp.runs.settings import CUSTOM, ClipShape, Settings
from fastvp.runs.state import read_tensors
from fastvp.training.datasets import DatasetClips


def _weights_of(checkpoint: Path, model: nn.Module) -> dict[str, Tensor]:
    """The tensors of anything that `load` opens, or of a module that `fit` stored."""
    file = find_checkpoint(checkpoint)
    if file.suffix == ".safetensors":
        tensors, metadata = read_tensors(file, ours=False)
        if "fastvp_module" in metadata:
            return read_tensors(file)[0]
        if "fastvp" not in metadata and tensors.keys() == state_of(model).keys():
            return tensors
        if "fastvp" in metadata and decode_header(metadata["fastvp"], tensors).replaced_predictor:
            return state_of(load(file, getattr(model, "predictor", None)))
    return state_of(load(file))


class Origin(ABC):
    """What `fit` was given as its model.

    Attributes:
        preset: the preset whose recipe is the default, or `CUSTOM`.
        class_name: the module's class, if a preset can't build the same function.
    """

    preset: str
    class_name: str | None = None

    @abstractmethod
    def defaults(self, init: Any) -> Settings:
        """A new run's settings, before the user's. `init` is the checkpoint that it starts from, if any."""

    @abstractmethod
    def _module(self, settings: Settings) -> nn.Module: ...

    def apply(self, defaults: Settings, changes: dict[str, Any], is_new: bool) -> Settings:
        """The run's settings."""
        return defaults.override(changes)

    def check_resumes(self, previous: Record, folder: Path) -> None:
        """Refuse to continue another kind of model's run."""
        if previous.class_name != self.class_name:
            trained, given = (name or "stock model" for name in (previous.class_name, self.class_name))
            raise ValueError(f"can't resume {folder} with a {given}: it trains a {trained}")

    def suit_to(
        self, clips: DatasetClips, defaults: Settings, changes: dict[str, Any]
    ) -> tuple[Settings, dict[str, Any]]:
        """The defaults and changes for a Dataset, whose clips have their size and their length already."""
        defaults = replace(defaults, recipe=replace(defaults.recipe, size=None), data=DataOptions())
        length, channels = clips.shape[:2]
        if clips.observed and isinstance(defaults.model, ClipShape):
            changes = {"model.in_frames": clips.observed} | changes
        model = self.apply(defaults, changes, is_new=True).model
        targets = max(1, length - model.in_frames)
        if isinstance(model, ClipShape):
            return defaults, {"model.channels": channels, "model.out_frames": targets} | changes
        return defaults, changes if targets == model.out_frames else {"rollout": targets} | changes

    def model(self, settings: Settings, is_new: bool) -> nn.Module:
        """The module to train. A new run's has the weights of `init`, if that is set."""
        model, init = self._module(settings), settings.recipe.init
        if is_new and init:
            inner = unwrapped(model)
            weights, live = _weights_of(Path(init), inner), state_of(inner)
            if faults := tensor_differences(weights, live):
                raise ValueError(f"--init {init} does not fit the model: {faults}")
            for name, tensor in live.items():
                tensor.copy_(weights[name])
        return model


class NamedPreset(Origin):
    """A preset, from which the model is built with the run's seed."""

    def __init__(self, name: str) -> None:
        self.preset = name.lower()
        self._config = configure(self.preset)

    def defaults(self, init: Any) -> Settings:
        settings = Settings.of(self.preset)
        checkpoint = settings.override({"init": init}).recipe.init
        if checkpoint is None:
            return settings
        model, record = load(checkpoint), record_of(Path(checkpoint))
        if type(model.config) is not type(self._config):
            found, wanted = (kind_of(config).model.__name__ for config in (model.config, self._config))
            raise ValueError(f"--init {init} holds a {found}, and {self.preset} is a {wanted}")
        size = record.settings.recipe.size if record else model.training_size or settings.recipe.size
        return replace(settings, recipe=replace(settings.recipe, size=size), model=model.config)

    def check_resumes(self, previous: Record, folder: Path) -> None:
        super().check_resumes(previous, folder)
        if previous.settings.preset != self.preset:
            raise ValueError(
                f"can't resume {folder} as {self.preset}: its preset is {previous.settings.preset}"
            )

    def _module(self, settings: Settings) -> nn.Module:
        assert not isinstance(settings.model, ClipShape)
        torch.default_generator.manual_seed(settings.recipe.seed)
        return build(settings.model)


class GivenModule(Origin):
    """A module that is already built. If it has one of fastvp's configs, the nearest preset gives its recipe."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch module or a preset's name; got a {type(model).__name__}")
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module  # the step sums the processes' gradients itself
        self._model, inner = model, unwrapped(model)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError(
                "the model has lazy layers: call it once on a batch, so that they get their weights"
            )
        if extras := [name for name, x in state_of(inner).items() if not isinstance(x, Tensor)]:
            raise ValueError(
                f"a run stores only tensors, and the model's state has {extras[0]}, which is none"
            )
        self._config: Any = getattr(inner, "config", None)
        self.preset = self._nearest_preset() if isinstance(inner, VideoPredictor) else CUSTOM
        if why_not_saved(model):
            is_stock_class = self.preset != CUSTOM and type(inner) is kind_of(self._config).model
            self.class_name = "modified " * is_stock_class + type(inner).__name__

    def _nearest_preset(self) -> str:
        distances = {
            name: sum(getattr(self._config, field) != value for field, value in asdict(preset.config).items())
            for name, preset in PRESETS.items()
            if type(preset.config) is type(self._config)
        }
        return min(distances, key=distances.__getitem__, default=CUSTOM)

    def _own_shape(self) -> dict[str, int]:
        """What a config of the module's own says about its clips."""
        found = {name: getattr(self._config, name, None) for name in asdict(ClipShape())}
        return {name: value for name, value in found.items() if isinstance(value, int)}

    def defaults(self, init: Any) -> Settings:
        model = ClipShape(**self._own_shape()) if self.preset == CUSTOM else self._config
        return replace(Settings.of(self.preset), model=model)

    def apply(self, defaults: Settings, changes: dict[str, Any], is_new: bool) -> Settings:
        if self.preset == CUSTOM:
            if is_new and "model.in_frames" not in changes and "in_frames" not in self._own_shape():
                raise ValueError(f"say how many frames the {self.class_name} observes: fit(..., in_frames=N)")
            return defaults.override(changes)
        settings = replace(defaults, model=self._config).override(changes)
        if settings.model != self._config:
            names = ", ".join(name for name in changes if name.startswith("model."))
            raise ValueError(f"the module is already built, so its config can't change; got {names}")
        return settings

    def _module(self, settings: Settings) -> nn.Module:
        return self._model
