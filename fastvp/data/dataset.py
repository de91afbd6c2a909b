"""From a path to the clips of each split."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastvp.data.clips import Clips, StoredClips
from fastvp.data.cuts import find_cuts
from fastvp.data.decoding import Sizing
from fastvp.data.digits import CANVAS, drawn_splits
from fastvp.data.frames import Scale, Size
from fastvp.data.layouts import recognise
from fastvp.data.options import DataOptions
from fastvp.data.source import SPLITS, Source, some
from fastvp.data.splits import Run, assign, clip_spans, find_runs
from fastvp.data.store import Store, open_store
from fastvp.data.summary import breaks_line, shortage, split_line, too_short, value_lines


@dataclass(frozen=True)
class Dataset:
    """What `open_dataset` found.

    Attributes:
        train, val, test: the clips of each split, which may be none.
        kind: the layout that was recognised, such as "footage" or "KTH".
        size: the (H, W) of the frames; with `size="native"`, the commonest.
        scale: a field's mean and standard deviation, or None for pictures.
        fingerprint: of the frames and their split. It survives a copy or a move of the files.
        options: as given, plus a field's scale: what a run saves for `eval` and `predict`.
    """

    train: Clips
    val: Clips
    test: Clips
    kind: str
    size: Size
    scale: Scale | None
    fingerprint: str
    options: DataOptions
    _summary: str
    _shortages: dict[str, str]
    _stored: "_Stored"

    def describe(self) -> str:
        """The videos, clips and split found, and what was skipped and why, as plain text."""
        return self._summary

    def require(self, split: str) -> Clips:
        """The clips of a split; if there are none, a ValueError that says why.

        Args:
            split: "train", "val" or "test".
        """
        if split in self._shortages:
            raise ValueError(self._shortages[split])
        return getattr(self, split)

    def frame_ids(self, *splits: str) -> Tensor:
        """Sorted int64 hashes of the frames' contents, which no file name, size or channel count changes.

        Args:
            splits: such as "train" and "val". Blank frames, which any video may have, are left out.
        """
        used = np.zeros(len(self._stored.ids), bool)
        for split in splits:
            for run in self._stored.runs[split]:
                used[run.frames] = True
        return torch.from_numpy(np.setdiff1d(self._stored.ids[used], [0]))

    def excluding(self, ids: Tensor) -> "Dataset":
        """This data, with no frame that a model has trained on in its test clips.

        Renaming, adding or removing files can move training videos into the test split. If any did move, the
        test clips become all the clips, of any split, that hold none of those frames.

        Args:
            ids: the `frame_ids` of the data that the model was trained on.
        """
        stored = self._stored
        seen_before = np.cumsum(np.append(0, np.isin(stored.ids, ids.numpy())))

        def unseen(spans: np.ndarray) -> np.ndarray:
            return spans[seen_before[spans[:, 0] + stored.span] == seen_before[spans[:, 0]]]

        if len(unseen(stored.spans["test"])) == len(stored.spans["test"]):
            return self
        test = stored.clips(unseen(np.concatenate(list(stored.spans.values()))))
        lead = "the test split holds frames that the model was trained on"
        summary = (
            f"{self._summary}\n  {lead}, so the {len(test):,} clips without any are the test clips instead"
        )
        shortages = self._shortages | ({} if test else {"test": f"{lead}, and so does every other clip"})
        return replace(self, test=test, _summary=summary, _shortages=shortages)


@dataclass(frozen=True, eq=False)
class _Stored:
    """Where each split lies in the store."""

    runs: dict[str, list[Run]]
    spans: dict[str, np.ndarray]  # as `StoredClips` takes them
    span: int  # from a clip's first frame to its last
    ids: np.ndarray  # the checksum of each frame
    clips: Callable[[np.ndarray], Clips]  # of some spans


def open_dataset(
    path: str | os.PathLike[str],
    *,
    in_frames: int,
    out_frames: int,
    channels: int,
    size: Sizing = None,
    options: DataOptions | None = None,
) -> Dataset:
    """Recognise the data at `path`, decode it unless it is cached, and split it.

    The split depends on the data and `options` alone, so clips of another length or size never test on
    training frames.

    Args:
        path: a video, a folder of videos or frames, arrays, or a published data set.
        in_frames: the observed frames of a clip.
        out_frames: the frames that follow them.
        channels: of the frames to give. Grey and colour convert to each other.
        size: the (H, W) to stretch frames to; "native" for each video's own; or None for the commonest.
        options: how to read and split it.

    Example:
        data = open_dataset("videos", in_frames=4, out_frames=1, channels=3, size="native")
        batch = data.train.crops((96, 96), moving=True).batch([0, 1])  # (2, 5, 3, 96, 96)
    """
    options = options or DataOptions()
    if isinstance(size, str) and size != "native":
        raise ValueError(f'size is (H, W), "native" or None; got {size!r}')
    fixed = None if size is None or isinstance(size, str) else (size[0], size[1])
    if min(in_frames, out_frames, channels, *(fixed or ())) < 1:
        raise ValueError(
            f"frames, channels and size must be positive; got {in_frames}, {out_frames}, {channels}, {size}"
        )
    length = in_frames + out_frames
    span = (length - 1) * options.frame_stride + 1
    request, source = recognise(Path(path), channels, span, options)
    store = open_store(request, source, fixed or (size if source.digits is None else (CANVAS, CANVAS)))
    facts = store.facts()
    found = find_runs(source, store.lengths, facts["damaged"])
    assigned, how = assign(source, found, facts["checksum"], options)
    runs = {split: [run for run in assigned if run.split == split] for split in SPLITS}
    skipped = store.skipped + too_short(found, span)
    if not found and source.digits is None:
        raise ValueError(f"nothing in {path} could be used: {some(skipped + source.notes)}")

    scale = _scale(source, runs["train"], facts, options)
    gaps = np.array(store.gaps, np.int64)
    cuts = _scene_cuts(store, found) if options.scene_cuts and found else gaps[:0]
    spans = {split: clip_spans(runs[split], span, np.union1d(gaps, cuts)) for split in SPLITS}
    clips_of = partial(StoredClips, store, length=length, stride=options.frame_stride, scale=scale)
    clips: dict[str, Clips] = {split: clips_of(spans[split]) for split in SPLITS}
    digest = hashlib.sha256(repr([store.digest, scale, [_identity(run) for run in assigned]]).encode())
    if source.digits is not None:
        clips |= drawn_splits(source.digits, (length, channels, *store.size), options, not runs["test"])
        digest.update(source.digits.data)
        digest.update(str(options.split_seed).encode())
        how = "val by digit; test " + ("as given" if runs["test"] else "by digit")

    shortages = {
        split: shortage(path, split, runs[split], found, span, options.split)
        for split in SPLITS
        if not clips[split]
    }
    if len(shortages) == len(SPLITS):
        reason = shortages["train" if runs["train"] else "test"]
        raise ValueError(reason + (f". Skipped {some(store.skipped)}" if store.skipped else ""))
    sizes = some([f"{height}x{width}" for height, width in dict.fromkeys([store.size, *store.sizes])], 3)
    apart = f", {options.frame_stride} apart," if options.frame_stride > 1 else ""
    lines = [
        f"{source.kind} at {path}: clips of {in_frames} + {out_frames} frames{apart} at {sizes}",
        f"split: {how}",
        *(split_line(split, runs[split], len(clips[split]), "by time" in how) for split in SPLITS),
        *(
            [f"standardised with mean {scale.mean:.6g} and standard deviation {scale.std:.6g}"]
            if scale
            else []
        ),
        *value_lines(store, source, options),
        *breaks_line("timestamp gap", gaps, store, source.videos),
        *breaks_line("scene cut", cuts, store, source.videos),
        *(f"skipped {reason}" for reason in skipped),
        *source.notes,
    ]
    summary = "\n  ".join(lines).encode(errors="replace").decode()  # file names need not be valid Unicode
    return Dataset(
        clips["train"],
        clips["val"],
        clips["test"],
        source.kind,
        store.size,
        scale,
        digest.hexdigest()[:16],
        replace(options, scale=scale),
        summary,
        shortages,
        _Stored(runs, spans, span, facts["checksum"].astype(np.int64), clips_of),
    )


def _scene_cuts(store: Store, runs: list[Run]) -> np.ndarray:
    """The frames that begin a new scene within a run. Where runs meet, clips end anyway."""
    inside = np.zeros(sum(store.lengths), bool)
    for run in runs:
        inside[run.frames][1:] = True
    return np.flatnonzero(find_cuts(store) & inside)


def _identity(run: Run) -> tuple[object, ...]:
    return run.split, run.frames, run.part.stride, run.part.starts


def _scale(source: Source, training: list[Run], facts: np.ndarray, options: DataOptions) -> Scale | None:
    if not source.is_field:
        return None
    if options.scale:
        return Scale(*options.scale)
    if not training:
        raise ValueError(f"this {source.kind} has no training frames to standardise by; set --scale MEAN,STD")
    frames = np.concatenate([facts[run.frames] for run in training])
    std = float(np.sqrt(frames["variance"].mean() + frames["mean"].var()))
    return Scale(float(frames["mean"].mean()), std or 1.0)
