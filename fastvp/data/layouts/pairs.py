"""A .npz with each clip's inputs and targets in two arrays, as OpenSTL packs TaxiBJ."""

from contextlib import suppress
from itertools import islice

from fastvp.data.arrays import array_video, unit_range
from fastvp.data.containers import open_arrays
from fastvp.data.containers.array import Array
from fastvp.data.source import SPLITS, Frames, Part, Request, Source, Unreadable, Video
from fastvp.data.values import Convert, depth_of

_AXES = "NTCHW"
_TAXIBJ = (4, 2, 32, 32)  # frames, inflow and outflow, and the grid over Beijing


def find(request: Request) -> Source | None:
    if request.options.array_key or request.options.axes not in (None, _AXES):
        return None
    for file in request.files:
        if file.name == "dataset.npz" or (file == request.path and file.suffix.lower() == ".npz"):
            with suppress(Unreadable):  # it is then named as an array that can't be read
                if source := _source(request, open_arrays(file)):
                    return source
    return None


def _source(request: Request, arrays: dict[str, Array]) -> Source | None:
    flows = {key: a for key, a in arrays.items() if len(a.shape) == 5 and a.shape[2] in (2, request.channels)}
    pairs = {s: (flows[f"X_{s}"], flows[f"Y_{s}"]) for s in SPLITS if {f"X_{s}", f"Y_{s}"} <= flows.keys()}
    if not pairs:
        return None
    halves = [array for pair in pairs.values() for array in pair]
    file = halves[0].file
    named = file.name == "dataset.npz" or "taxi" in file.name.lower()
    on_its_grid = all(array.shape[1:] == _TAXIBJ for array in halves)
    is_taxibj = named and (on_its_grid or file.parent.name.lower() == "taxibj")
    convert = unit_range(
        [(array, _AXES) for array in halves], request.options, (-1, 1) if is_taxibj else None
    )
    videos = [_joined(split, *pair, convert) for split, pair in pairs.items()]
    return Source("TaxiBJ" if is_taxibj else "arrays", videos, in_time_order=True, takes_array_options=True)


def _joined(split: str, inputs: Array, targets: Array, convert: Convert) -> Video:
    if inputs.shape[0] != targets.shape[0]:
        raise ValueError(f"{inputs} has {inputs.shape[0]:,} clips, but {targets} has {targets.shape[0]:,}")
    clips, length = inputs.shape[0], inputs.shape[1] + targets.shape[1]

    def frames(first: int) -> Frames:
        halves = [
            (array_video("", array, _AXES, convert, Part()).read(first * array.shape[1]), array.shape[1])
            for array in (inputs, targets)
        ]
        for _ in range(first, clips):
            for half, count in halves:
                yield from islice(half, count)

    def read(start: int) -> Frames:
        return islice(frames(start // length), start % length, None)

    parts = [Part(n * length, (n + 1) * length, split, stride=None) for n in range(clips)]
    return Video(
        f"{inputs.file.name}[{split}]",
        [inputs.file],
        read,
        clips * length,
        parts,
        precut=True,
        depth=lambda: depth_of(inputs.dtype),
    )
