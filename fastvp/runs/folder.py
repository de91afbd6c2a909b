"""A run's folder: its settings, its checkpoints and the state that it resumes from."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yaml
from filelock import FileLock, Timeout
from torch import Tensor, nn

from fastvp.data import DataOptions, would_read
from fastvp.models.checkpoint.edits import state_of, unwrapped
from fastvp.models.checkpoint.files import save
from fastvp.runs.settings import Settings, flatten
from fastvp.runs.state import (
    FORMAT,
    Status,
    check_format,
    read_state,
    read_tensors,
    write_state,
    write_tensors,
)
from fastvp.runs.values import read_yaml
from fastvp.runtime.files import atomic_write

RECORD, STATE, BEST, LAST = "run.yaml", "resume.safetensors", "best.safetensors", "last.safetensors"
FRAME_IDS = "frames.safetensors"
#: A record's `path` when the data was a torch Dataset.
NO_PATH = "(a torch Dataset)"
#: Settings that may change when a run resumes: they say where files are, or how to suit the machine.
FREE = ("accumulate", "precision", "model.recompute", "data.cache", "data.lists")
#: These may change too, as long as the run gets no shorter.
LENGTH = ("steps", "epochs")


@dataclass(frozen=True)
class Record:
    """What a run was asked to do, and on which data.

    Attributes:
        settings: all of them.
        path: the data's, or `NO_PATH`.
        fingerprint: of the data's frames and their split.
        scale: a physical field's mean and standard deviation.
        class_name: the model's class, if the preset can't build the same function.
    """

    settings: Settings
    path: str
    fingerprint: str
    scale: tuple[float, float] | None
    class_name: str | None = None

    def data_options(self) -> DataOptions:
        """The options that read data as training read it."""
        options = self.settings.data
        cache = options.cache if options.cache and Path(options.cache).is_dir() else None
        return replace(options, scale=self.scale, standardise=bool(self.scale), cache=cache)

    def _refuse_changes(self, settings: Settings, free: tuple[str, ...]) -> None:
        saved, given = self.settings.flat(), settings.flat()
        if conflicts := [name for name in saved if name not in free and saved[name] != given.get(name)]:
            listed = "; ".join(f"{n} is {saved[n]} in the run, and {given.get(n)} here" for n in conflicts)
            raise ValueError(
                f"can't resume with other settings: {listed}. Drop them, or choose another --out, where "
                "--init can start from this run's weights"
            )

    def check_settings(self, settings: Settings) -> None:
        """Refuse to resume with settings that make it another run. This needs no data to be read."""
        self._refuse_changes(settings, FREE + LENGTH)

    def check_data_and_length(self, wanted: "Record", clips: int) -> None:
        """Refuse to resume as `wanted`, with so many training clips, on other data or for fewer steps."""
        if wanted.fingerprint != self.fingerprint:
            raise ValueError(
                f"the data in {wanted.path} is not the run's, which was {self.path}: the frames or their split differ"
            )
        if wanted.settings.recipe.total_steps(clips) < self.settings.recipe.total_steps(clips):
            self._refuse_changes(wanted.settings, FREE)


def read_record(folder: Path) -> Record | None:
    """The record of the run in a folder, if there is one."""
    path = folder / RECORD
    if not path.is_file():
        return None
    content = read_yaml(path)
    check_format(content.get("format"), path)
    try:
        source = content["source"]
        scale = DataOptions(scale=source.get("scale")).scale
        settings = Settings.of(content["preset"]).override(flatten(content))
        return Record(settings, source["path"], source["fingerprint"], scale, source.get("class"))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def run_folder_of(checkpoint: Path) -> Path:
    """A run's folder, given that or one of its two checkpoints."""
    return checkpoint.parent if checkpoint.name in (BEST, LAST) else checkpoint


def record_of(checkpoint: Path) -> Record | None:
    """The record of a run, given its folder or one of its two checkpoints."""
    return read_record(run_folder_of(checkpoint))


class RunFolder:
    """The files of one run. Each is replaced atomically."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def check_apart_from(self, data: Path) -> None:
        """A run's folder is never read as footage, so it must hold none of the run's own."""
        root, own = data.expanduser().resolve(), self.path.resolve()
        if root == own or (root in own.parents and any(would_read(root, file) for file in own.rglob("*"))):
            raise ValueError(f"--out {self.path} holds the training data; give the run a folder of its own")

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
        """Write the record, before the first step."""
        for leftover in self.path.glob(".partial-*"):  # of a save that was killed
            leftover.unlink()
        source: dict[str, object] = {"path": record.path, "fingerprint": record.fingerprint}
        if record.scale:
            source["scale"] = list(record.scale)
        if record.class_name:
            source["class"] = record.class_name
        content = {"format": FORMAT, **record.settings.nested(), "source": source}
        with atomic_write(self.path / RECORD) as path:
            path.write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "utf-8")

    def save_frame_ids(self, ids: dict[str, Tensor], inherited: Tensor | None) -> None:
        """List the frames that shape the model, so that no test on any data can score them.

        Args:
            ids: of the "train" and "val" frames. With none, as for a torch Dataset, only `inherited` is kept.
            inherited: of the frames that shaped the first weights.
        """
        if inherited is not None:
            own = torch.cat([inherited[:0], *ids.values()])
            ids = ids | {"inherited": inherited[~torch.isin(inherited, own)]}
        write_tensors(self.path / FRAME_IDS, ids)

    def frame_ids(self) -> dict[str, Tensor]:
        """What `save_frame_ids` stored. Runs of format 1 have nothing."""
        path = self.path / FRAME_IDS
        try:
            return read_tensors(path)[0] if path.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{error}. Delete it, and the list is made again from the run's data") from None

    def save(self, state: dict[str, Tensor], status: Status) -> None:
        """Store what resuming needs."""
        write_state(self.path / STATE, state, status)

    def publish(self, status: Status, model: nn.Module, is_standard: bool) -> None:
        """Write the last checkpoint, and the best if this is it.

        Args:
            status: the run's.
            model: with the weights to keep.
            is_standard: whether `fastvp.save` takes the model. If not, the files hold its plain state dict.
        """
        inner = unwrapped(model)
        for name in (LAST, BEST) if status.best_step == status.step else (LAST,):
            if is_standard:
                save(model, self.path / name)
            else:
                write_tensors(self.path / name, state_of(inner), fastvp_module=type(inner).__name__)

    def load(self) -> tuple[dict[str, Tensor], Status]:
        """What `save` stored. A damaged file is refused, before anything is written."""
        try:
            state, status, verified = read_state(self.path / STATE)
            if not verified:
                self._compare_with_last(state)
        except ValueError as error:
            raise ValueError(
                f"{error}. The checkpoints are untouched: go on from them with --init {self.path} and another --out"
            ) from None
        return state, status

    def _compare_with_last(self, state: dict[str, Tensor]) -> None:
        """Check a state of format 1, which has no checksum, by the copy of its weights in the last checkpoint.

        They are equal unless a kill came between the two files, and then nearly all differ. That can't be told
        from damage to nearly all, so the checkpoints are copied before they are replaced.
        """
        try:
            last, _ = read_tensors(self.path / LAST, ours=False)
        except (ValueError, FileNotFoundError):
            return
        changed = [
            name for name, x in last.items() if not torch.equal(x, state.get(f"model.{name}", x[None]))
        ]
        if changed and 2 * len(changed) < len(last):
            raise ValueError(f"{self.path / STATE} is damaged, or {LAST} is: they differ in {changed[0]}")
        for file in (self.path / LAST, self.path / BEST) if changed else ():
            copy = file.with_stem(f"earlier-{file.stem}")
            if file.exists() and not copy.exists():
                with atomic_write(copy) as path:
                    shutil.copyfile(file, path)
