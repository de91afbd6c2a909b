"""The file that a run resumes from: every tensor that a step changes, and how far the run has come."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes
from torch import Tensor

from fastvp.models.checkpoint.checksum import checksum
from fastvp.runtime.files import atomic_write

#: Of a run's folder. Every release reads all earlier formats. Format 1 has no checksums, lacks the last three
#: fields of `Status`, and lacks the settings whose defaults give its behaviour.
FORMAT = 2


@dataclass
class Status:
    """How far a run has come.

    Attributes:
        step: the steps taken.
        psnr: on held-out clips, at the latest validation.
        baseline: the PSNR of repeating the last frame, on the same clips.
        best_psnr: the highest validation PSNR.
        best_step: the step that gave it, whose weights are in best.safetensors.
        seconds: spent in the training loop, over all resumptions.
        precision: what "auto" came to when the run began.
        scored_clips: how many held-out clips a validation scores.
    """

    step: int = 0
    psnr: float | None = None
    baseline: float | None = None
    best_psnr: float | None = None
    best_step: int | None = None
    seconds: float = 0.0
    precision: str | None = None
    scored_clips: int | None = None


def check_format(found: object, path: Path) -> int:
    """The format version that a file states, if this release can read it."""
    if not str(found).isdecimal():
        raise ValueError(f"{path} was not written by fastvp train")
    if int(str(found)) > FORMAT:
        raise ValueError(f"{path} has format {found}, and this fastvp reads up to {FORMAT}; upgrade fastvp")
    return int(str(found))


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "", **metadata: str) -> None:
    """Write a safetensors file atomically, with a checksum that also covers `note`."""
    copies = {
        name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()
    }
    metadata |= {"format": str(FORMAT), "note": note, "checksum": checksum(copies, note)}
    with atomic_write(path) as temporary:
        temporary.write_bytes(to_bytes(copies, metadata))


def read_tensors(path: Path, ours: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata. If it is `ours`, from `write_tensors`, they are verified."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    has_checksum = ours and (check_format(metadata.get("format"), path) > 1 or "checksum" in metadata)
    if has_checksum and metadata.get("checksum") != checksum(tensors, metadata.get("note", "")):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return tensors, metadata


def write_state(path: Path, state: Mapping[str, Tensor], status: Status) -> None:
    """Store what `TrainStep.state` gave."""
    write_tensors(path, state, json.dumps(asdict(status)))


def read_state(path: Path) -> tuple[dict[str, Tensor], Status, bool]:
    """The tensors, the status, and whether a checksum vouches for them."""
    state, metadata = read_tensors(path)
    verified = "checksum" in metadata
    try:
        return state, Status(**json.loads(metadata["note" if verified else "standing"])), verified
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
