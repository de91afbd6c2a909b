"""Keeping the frames that shaped a model out of the clips that it is scored on."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fastvp.data import DataOptions, Dataset, open_dataset
from fastvp.runs.folder import NO_PATH, Record, RunFolder, record_of, run_folder_of
from fastvp.runs.trained import Trained


@dataclass(frozen=True)
class Entry:
    """One of the models to score.

    Attributes:
        path: as the user gave it.
        trained: the model, with its run's record.
        options: how its data is read.
    """

    path: Path
    trained: Trained
    options: DataOptions


def common_data(entries: list[Entry]) -> Path:
    """The data that the runs were trained on, if they name one and the same."""
    records = []
    for entry in entries:
        record = entry.trained.record
        if record and record.path != NO_PATH:
            records.append(record)
    if not records:
        raise ValueError(f"{entries[0].path} is not a run on a path, so it names no data; pass --data PATH")
    first = records[0]
    for record in records:
        if record.path != first.path and record.fingerprint != first.fingerprint:
            raise ValueError(f"the runs were trained on {first.path} and {record.path}; pass --data PATH")
    return Path(first.path)


def _recover_frame_ids(record: Record) -> dict[str, Tensor] | None:
    """Runs of format 1 don't list their frames, but their data does, if it is still as it was."""
    model = record.settings.model
    try:
        data = open_dataset(
            record.path,
            in_frames=model.in_frames,
            out_frames=model.out_frames,
            channels=model.channels,
            size=record.settings.recipe.size or "native",
            options=record.data_options(),
        )
    except (ValueError, OSError):
        return None
    return (
        {name: data.frame_ids(name) for name in ("train", "val")}
        if data.fingerprint == record.fingerprint
        else None
    )


def inherited_frame_ids(checkpoint: Path) -> Tensor | None:
    """The identities of all the frames that shaped a checkpoint, if its run can tell."""
    record = record_of(checkpoint)
    ids = record and (RunFolder(run_folder_of(checkpoint)).frame_ids() or _recover_frame_ids(record))
    return torch.cat(list(ids.values())).unique() if ids else None


def _seen_frames(entry: Entry, data: Dataset, splits: tuple[str, ...]) -> tuple[list[Tensor], list[Tensor]]:
    """The identities of the frames in those `splits` of a model's run, and of those that its first weights saw.

    They come in two lists: those that the split of `data` already keeps apart, and those that may be anywhere.
    """
    record = entry.trained.record
    if record is None:
        return [], []
    ids = RunFolder(run_folder_of(entry.path)).frame_ids()
    inherited = [ids["inherited"]] if "inherited" in ids else []
    if record.fingerprint == data.fingerprint:
        return [data.frame_ids(*splits)], inherited
    if not ids and record.path != NO_PATH:
        ids = _recover_frame_ids(record) or {}
        if not ids and data.options.split not in ("test", "official"):
            raise ValueError(
                f"{entry.path} does not list its training frames, and {record.path} is gone or has changed, so "
                "they might be scored. Restore that data; or, if none of this data was trained on, add --split test"
            )
    return [], inherited + [ids[name] for name in splits if name in ids]


def open_unseen(entries: list[Entry], path: Path, horizon: int, on: str) -> list[Dataset]:
    """The data for each model, all with the first one's split.

    Args:
        entries: the models.
        path: the data.
        horizon: the frames to predict.
        on: the split that will be scored. "test" loses the clips with a frame that any of the models was
            trained or validated on, and "val" is refused if it has a training frame.
    """
    lead = next((entry for entry in entries if entry.trained.record), entries[0]).options
    split = {name: getattr(lead, name) for name in ("split", "split_seed", "lists", "scene_cuts")}
    datasets = []
    for entry in entries:
        config = entry.trained.model.config
        datasets.append(
            open_dataset(
                path,
                in_frames=config.in_frames,
                out_frames=horizon,
                channels=config.channels,
                size=entry.trained.size or "native",
                options=replace(entry.options, **split),
            )
        )
    if on == "train":
        return datasets
    apart: list[Tensor] = []
    anywhere: list[Tensor] = []
    for entry, data in zip(entries, datasets, strict=True):
        first, second = _seen_frames(entry, data, ("train", "val") if on == "test" else ("train",))
        apart, anywhere = apart + first, anywhere + second
    if not anywhere or not any(
        torch.isin(data.frame_ids(on), torch.cat(anywhere)).any() for data in datasets
    ):
        return datasets
    if on == "val":
        raise ValueError("the val split of this data holds frames that were trained on; score --on test")
    return [data.excluding(torch.cat(apart + anywhere)) for data in datasets]
