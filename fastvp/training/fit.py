"""`fastvp.fit`: a whole training run, from Python. `fastvp train` calls it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from fastvp.runs.folder import Record, RunFolder
from fastvp.runs.recipes import CUSTOM_LOSS
from fastvp.runs.settings import Settings, dotted_names, gather
from fastvp.runs.state import Status
from fastvp.runtime.devices import algorithms
from fastvp.runtime.memory import memory_advice
from fastvp.training.corpus import Corpus, from_datasets, from_path
from fastvp.training.datasets import DatasetClips
from fastvp.training.loop import Training
from fastvp.training.processes import launch
from fastvp.training.starting import GivenModule, NamedPreset, Origin
from fastvp.training.unseen import inherited_frame_ids

PathLike = str | os.PathLike[str]


def _settings_and_data(
    origin: Origin,
    previous: Record | None,
    changes: dict[str, Any],
    data: PathLike | Dataset,
    val_data: Dataset | None,
    workers: int,
) -> tuple[Settings, Corpus]:
    """Settings say how a path is read. With a Dataset it is the other way round: its clips give some settings."""
    defaults = previous.settings if previous else origin.defaults(changes.get("init"))

    def settle(defaults: Settings, changes: dict[str, Any]) -> Settings:
        settings = origin.apply(defaults, changes, is_new=not previous)
        if previous:
            previous.check_settings(settings)
        return settings

    if isinstance(data, str | os.PathLike):
        settings = settle(defaults, changes)
        return settings, from_path(Path(data).expanduser(), settings)
    seed = defaults.override({"seed": changes.get("seed", defaults.recipe.seed)}).recipe.seed
    train, val = DatasetClips(data, seed), None if val_data is None else DatasetClips(val_data, seed)
    settings = settle(defaults, changes) if previous else settle(*origin.suit_to(train, defaults, changes))
    return settings, from_datasets(train, val, settings, workers)


def fit(
    model: nn.Module | str,
    data: PathLike | Dataset,
    *,
    out: PathLike,
    val_data: Dataset | None = None,
    resume: bool = False,
    fast: bool = False,
    config: PathLike | None = None,
    device: str | torch.device = "auto",
    graphs: bool = True,
    save_every: int | None = None,
    workers: int = 0,
    **settings: Any,
) -> Status:
    """Train a model, with validation, checkpoints, logs and exact resuming. It also runs under `torchrun`.

    A module is trained in place. It ends on the device, in eval mode, with the weights of last.safetensors.

    Args:
        model: a preset's name, or any module from frames (B, T, C, H, W) to the next ones (B, T', C, H, W).
            fastvp's own models follow the recipe of the preset that is nearest to their config.
        data: a path that `fastvp train` can read, or a Dataset whose items are clips (T + T', C, H, W) or
            pairs (observed, targets), as floats or uint8.
        out: the run's folder.
        val_data: held-out clips, to go with a Dataset. A path supplies its own.
        resume: continue the run in `out`, if it has one. More `steps` or `epochs` extend it.
        fast: use the faster recipe in place of the published one.
        config: a YAML file of settings, which `settings` override.
        device: "auto", "cpu", "cuda" or "cuda:N".
        graphs: replay the step as CUDA graphs on a GPU.
        save_every: steps between saves. By default they go by the clock.
        workers: the processes that read a Dataset. With 0, this one does.
        **settings: fields of `Recipe` and of `DataOptions`, such as `steps=1000`, `loss="l1"` or
            `split="time"`. `loss` may also be a function of (predicted, targets). A module with no `config`
            needs `in_frames`, and with a path also `out_frames` and `channels`, unless they are 1 and 3.

    Returns:
        The run's `Status`, with its held-out `psnr` and the last frame's `baseline`.

    Example:
        >>> model = fastvp.create_model("mmvp-ucf-mini")
        >>> fastvp.fit(model, "videos", out="runs/first", size=(128, 128), steps=1000, fast=True)
    """
    if isinstance(data, str | os.PathLike) and (val_data is not None or workers):
        raise ValueError("val_data and workers go with a Dataset; a path is split and read by fastvp")
    if save_every is not None and save_every < 1:
        raise ValueError(f"save_every must be at least 1; got {save_every}")
    loss: Callable | None = settings["loss"] if callable(settings.get("loss")) else None
    origin = NamedPreset(model) if isinstance(model, str) else GivenModule(model)
    typed = dotted_names(settings | ({"loss": CUSTOM_LOSS} if loss else {}))
    changes = gather(Path(config) if config else None, typed, origin.preset if fast else None)
    folder = RunFolder(Path(out).expanduser())

    with launch(str(device)) as processes, ExitStack() as stack:

        def claim() -> Record | None:
            if isinstance(data, str | os.PathLike):
                folder.check_apart_from(Path(data))
            stack.enter_context(folder.lock())
            return folder.previous(resume)

        previous = processes.on_first(claim)
        if previous:
            origin.check_resumes(previous, folder.path)
        chosen, corpus = _settings_and_data(origin, previous, changes, data, val_data, workers)
        if chosen.recipe.loss == CUSTOM_LOSS and loss is None:
            raise ValueError("this run's loss is a function: pass it again, as fit(..., loss=function)")
        if processes.is_first:
            print(corpus.summary, flush=True)
        record = Record(chosen, corpus.path, corpus.fingerprint, corpus.scale, origin.class_name)
        if previous:
            previous.check_data_and_length(record, len(corpus.whole))
        if record.fingerprint != processes.on_first(lambda: record.fingerprint):
            raise ValueError(
                f"the data in {record.path} is not the first process's: the frames or their split differ"
            )

        stack.enter_context(torch.random.fork_rng([processes.device] * (processes.device.type == "cuda")))
        stack.enter_context(algorithms(chosen.recipe.deterministic))
        stack.enter_context(memory_advice(processes.device, chosen.memory_advice()))
        network = origin.model(chosen, is_new=not previous)
        training = Training(processes, folder, chosen, network, corpus, previous, loss=loss, graphs=graphs)

        def note_frames() -> None:
            if not (previous and folder.frame_ids()):
                init = None if previous else chosen.recipe.init
                folder.save_frame_ids(corpus.frame_ids, inherited_frame_ids(Path(init)) if init else None)

        processes.on_first(lambda: folder.begin(record))
        processes.on_first(note_frames)
        return training.run(save_every)
