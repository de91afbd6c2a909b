"""Which frames train, validate and test. Nothing here sees the clip length or the frame size."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fastvp.data.options import DataOptions
from fastvp.data.source import Part, Source, Video

_ROOM = 30  # short footage is cut so that clips of up to this length fit on both sides wherever they can
SHORTEST = 5  # a shorter video gives no preset a clip, so it is never held out
_FEW = 20  # with fewer videos than this, their lengths count in choosing which to hold out
_SHARE = {"test": 10, "val": 20}  # one video in so many


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive frames of the store, within one part of a video."""

    video: Video
    part: Part
    origin: int  # where the video begins in the store
    start: int
    stop: int
    split: str | None
    unit: str

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def frames(self) -> slice:
        return slice(self.origin + self.start, self.origin + self.stop)

    def clip_spans(self, length: int) -> np.ndarray:
        """For each clip of a length, where it begins in the store and where the frames that it may use end."""
        part, last = self.part, self.stop - length
        if last < self.start or length > (part.limit or length):
            starts: Sequence[int] = []
        elif part.starts is not None:
            starts = [start for start in part.starts if self.start <= start <= last]
        else:
            starts = range(last, self.start - 1, -part.stride)[::-1] if part.stride else [self.start]
        first = np.fromiter(starts, np.int64)
        ends = np.full_like(first, self.stop) if part.starts is None else first + length
        return self.origin + np.stack([first, ends], 1)


def clip_spans(runs: Sequence[Run], length: int, breaks: np.ndarray) -> np.ndarray:
    """`Run.clip_spans` of all the runs, cut short at `breaks`: sorted frames that don't follow the one before."""
    spans = np.concatenate([np.empty((0, 2), np.int64), *(run.clip_spans(length) for run in runs)])
    next_break = np.append(breaks, np.iinfo(np.int64).max)[breaks.searchsorted(spans[:, 0], "right")]
    spans[:, 1] = np.minimum(spans[:, 1], next_break)
    return spans[spans[:, 0] + length <= spans[:, 1]]


def find_runs(source: Source, lengths: Sequence[int], damaged: np.ndarray) -> list[Run]:
    """The parts of every video, broken at its damaged frames."""
    runs = []
    origin = 0
    for video, length in zip(source.videos, lengths, strict=True):
        for part in video.parts:
            stop = length if part.stop is None else min(part.stop, length)
            unit = f"{video.name}#{part.start}" if video.precut else video.unit or video.name
            breaks = part.start + np.flatnonzero(damaged[origin + part.start : origin + stop])
            for before, end in pairwise([part.start - 1, *breaks.tolist(), stop]):
                if before + 1 < end:
                    runs.append(Run(video, part, origin, before + 1, end, part.split, unit))
        origin += length
    return runs


def assign(
    source: Source, runs: list[Run], checksums: np.ndarray, options: DataOptions
) -> tuple[list[Run], str]:
    """Give each run a split, and say how. A split that the data lacks is held out of its training frames."""
    if options.split == "official" and runs and not any(run.split for run in runs):
        raise ValueError(
            f"--split official: this {source.kind} has no split of its own, and no --lists were found"
        )
    if options.split in ("train", "test"):
        return [replace(run, split=options.split) for run in _link(runs, checksums)], f"all {options.split}"
    keep = options.split in ("auto", "official")
    if source.may_leak and options.split == "auto":
        tests = [run for run in runs if run.split == "test"]
        keep = len(_apart(tests, [run for run in runs if run.split == "train"], checksums)) == len(tests)
    given = _link([run for run in runs if keep and run.split in ("val", "test")], checksums)
    pool = [replace(run, split="train") for run in runs if not (keep and run.split in ("val", "test"))]
    how = {run.split: "as given" for run in given}
    by_time = options.split == "time" or (source.in_time_order and options.split != "video")
    if any(run.video.precut for run in pool):
        pool = _link(pool, checksums)
        by_time = by_time or 2 * max(Counter(run.unit for run in pool).values()) > max(len(pool), 2)
    for split in ("test", "val"):
        if split in how or not pool:
            continue
        if not by_time and (units := _choose_units(pool, split, options.split_seed)):
            held = [run for run in pool if run.unit in units]
            pool = [run for run in pool if run.unit not in units]
            how[split] = "by video"
        else:
            precut = len(pool) > 1 and all(run.video.precut for run in pool)
            pool, held = _last_clips(pool, split, checksums) if precut else _last_frames(pool, split)
            how[split] = "by time, after a gap" if held else "empty"
        given += [replace(run, split=split) for run in held]
    return pool + given, "; ".join(f"{split} {how[split]}" for split in ("val", "test") if split in how)


def _share(count: int, split: str) -> int:
    return min(count - 1, max(1, int(count / _SHARE[split] + 0.5)))


def _choose_units(pool: list[Run], split: str, seed: int) -> set[str]:
    """A share of each stratum, by a hash of the names."""
    lengths: dict[str, int] = defaultdict(int)
    for run in pool:
        lengths[run.unit] = max(lengths[run.unit], len(run))
    ranked = sorted(lengths.values(), reverse=True)
    shortest = SHORTEST if ranked[0] >= SHORTEST else 0
    order = sorted(
        (unit for unit, length in lengths.items() if length >= shortest),
        key=lambda unit: hashlib.sha256(f"{seed}/{unit}".encode(errors="replace")).digest(),
    )
    if 1 < len(order) < _FEW:  # training keeps the longest, and the held-out videos are not the stubs
        longest = max(reversed(order), key=lengths.__getitem__)
        order.sort(key=lambda unit: (unit == longest, -min(lengths[unit], _ROOM)))
    stratum_of = {run.unit: run.video.stratum for run in pool}
    strata = defaultdict(list)
    for unit in order:
        strata[stratum_of[unit]].append(unit)
    chosen = {unit for units in strata.values() for unit in units[: _share(len(units), split)]}
    return chosen or set(order[: _share(len(order), split)])


def frames_needed(length: int) -> int:
    """How long a single video must be for `_last_frames` to leave a training clip and a test clip."""
    return 2 * max(length, SHORTEST) + 1 if length <= _ROOM else 10 * length


def _last_frames(pool: list[Run], split: str) -> tuple[list[Run], list[Run]]:
    """Hold out the end of each video, after a gap."""
    videos = defaultdict(list)
    for run in pool:
        videos[run.origin].append(run)
    kept, held = [], []
    for runs in videos.values():
        start, stop = min(run.start for run in runs), max(run.stop for run in runs)
        gap = min(max(1, (stop - start) // 50), 250)
        rest = stop - start - gap
        count = min(
            max(_ROOM, (stop - start) // 10), rest // 2 if split == "test" else min(rest // 3, rest - _ROOM)
        )
        if count < SHORTEST:
            kept += runs
            continue
        edge = stop - count
        kept += [replace(run, stop=min(run.stop, edge - gap)) for run in runs if run.start < edge - gap]
        held += [replace(run, start=max(run.start, edge)) for run in runs if run.stop > edge]
    return kept, held


def _last_clips(pool: list[Run], split: str, checksums: np.ndarray) -> tuple[list[Run], list[Run]]:
    """Hold out the last clips, and drop the others that share a frame with them."""
    count = _share(len(pool), split)
    kept = _apart(pool[:-count], pool[-count:], checksums)
    return (kept, pool[-count:]) if kept else (pool, [])


def _apart(runs: list[Run], others: list[Run], checksums: np.ndarray) -> list[Run]:
    """The runs that share no frame with the others."""
    taken = np.zeros(len(checksums), bool)
    for run in others:
        taken[run.frames] = True
    shared = np.isin(checksums, checksums[taken]) & (checksums != 0)
    return [run for run in runs if not shared[run.frames].any()]


def _link(pool: list[Run], checksums: np.ndarray) -> list[Run]:
    """Put clips that share a frame, and so were cut from one video, into one unit."""
    if not any(run.video.precut for run in pool):
        return pool
    parents = list(range(len(pool)))

    def root(i: int) -> int:
        while parents[i] != i:
            parents[i] = parents[parents[i]]
            i = parents[i]
        return i

    _, inverse, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    repeated = (counts[inverse] > 1) & (checksums != 0)
    owners: dict[int, int] = {}
    for i, run in enumerate(pool):
        if run.video.precut:
            for checksum in checksums[run.frames][repeated[run.frames]].tolist():
                low, high = sorted((root(i), root(owners.setdefault(checksum, i))))
                parents[high] = low
    return [replace(run, unit=pool[root(i)].unit) for i, run in enumerate(pool)]
