"""A run's folder: its settings, its checkpoints and the state that it resumes from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes
from torch import Tensor

from fastvp.data import DataOptions
from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.files import save
from fastvp.runs.settings import Settings, flatten
from fastvp.runs.values import read_yaml
from fastvp.runtime.files import atomic_write

#: Of the record and the state. Every release reads all earlier formats.
FORMAT = 1
RECORD, STATE, BEST, LAST = "run.yaml", "resume.safetensors", "best.safetensors", "last.safetensors"
#: Settings that may change when a run resumes: they say where files are, or how to fit in memory.
FREE = ("accumulate", "model.recompute", "data.cache", "data.lists")


@dataclass(frozen=True)
class Record:
    """What a run was asked to do, and on which data."""

    settings: Settings
    path: str
    fingerprint: str
    scale: tuple[float, float] | None

    def data_options(self) -> DataOptions:
        """The options that read data as training read it."""
        options = self.settings.data
        cache = options.cache if options.cache and Path(options.cache).is_dir() else None
        return replace(options, scale=self.scale, standardise=bool(self.scale), cache=cache)

    def check_resumes(self, settings: Settings) -> None:
        saved, given = self.settings.flat(), settings.flat()
        conflicts = [name for name in saved if name not in FREE and saved[name] != given[name]]
        if conflicts:
            listed = "; ".join(f"{n} is {saved[n]} in the run, and {given[n]} here" for n in conflicts)
            raise ValueError(
                f"can't resume with other settings: {listed}. Drop them, or choose another --out"
            )


@dataclass
class Standing:
    """How far a run has come."""

    step: int = 0
    psnr: float | None = None  # at the latest validation
    baseline: float | None = None  # of repeating the last frame
    best_psnr: float | None = None
    best_step: int | None = None


def _check_format(found: object, path: Path) -> None:
    if not str(found).isdecimal():
        raise ValueError(f"{path} was not written by fastvp train")
    if int(str(found)) > FORMAT:
        raise ValueError(f"{path} has format {found}, and this fastvp reads up to {FORMAT}; upgrade fastvp")


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    content = read_yaml(path)
    _check_format(content.get("format"), path)
    try:
        source = content["source"]
        scale = DataOptions(scale=source.get("scale")).scale
        settings = Settings.of(content["preset"]).override(flatten(content))
        return Record(settings, source["path"], source["fingerprint"], scale)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def record_of(checkpoint: Path) -> Record | None:
    """The record of a run, given its folder or one of its two checkpoints."""
    return read_record(checkpoint.parent if checkpoint.name in (BEST, LAST) else checkpoint)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other trainings out. The system lifts the lock however the process ends."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"--out takes a folder, and {self.path} is a file")
        new, file = not self.path.exists(), self.path / ".lock"
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(file).acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(f"another training is using {self.path}") from None
        with held:
            try:
                yield
            finally:
                if new and not (self.path / RECORD).exists():
                    with suppress(OSError):
                        file.unlink()
                        self.path.rmdir()

    def previous(self, resume: bool) -> Record | None:
        """The run to continue, if any. One that stopped before its first checkpoint holds nothing to lose."""
        found = [name for name in (STATE, BEST, LAST) if (self.path / name).exists()]
        if found and not resume:
            raise FileExistsError(f"{self.path} already holds a run; add --resume, or choose another --out")
        record = read_record(self.path)
        if found and (record is None or STATE not in found):
            raise FileNotFoundError(
                f"can't resume {self.path}: its {STATE if record else RECORD} is missing; choose another --out"
            )
        return record if found else None

    def begin(self, record: Record) -> None:
        for leftover in self.path.glob(".partial-*.safetensors"):  # of a save that was killed
            leftover.unlink()
        source: dict[str, object] = {"path": record.path, "fingerprint": record.fingerprint}
        if record.scale:
            source["scale"] = list(record.scale)
        content = {"format": FORMAT, **record.settings.nested(), "source": source}
        with atomic_write(self.path / RECORD) as path:
            path.write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "utf-8")

    def save(self, state: dict[str, Tensor], standing: Standing, model: VideoPredictor) -> None:
        """The state goes first: whatever a kill then leaves unwritten, resuming publishes again."""
        state = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise FloatingPointError(f"{name} is not finite after step {standing.step}")
        with atomic_write(self.path / STATE) as path:
            path.write_bytes(
                to_bytes(state, {"format": str(FORMAT), "standing": json.dumps(asdict(standing))})
            )
        self.publish(standing, model)

    def publish(self, standing: Standing, model: VideoPredictor) -> None:
        save(model, self.path / LAST)
        if standing.best_step == standing.step:
            save(model, self.path / BEST)

    def load(self) -> tuple[dict[str, Tensor], Standing]:
        path = self.path / STATE
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                _check_format(metadata.get("format"), path)
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return state, Standing(**json.loads(metadata["standing"]))
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
