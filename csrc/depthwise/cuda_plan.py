"""Plans a launch of depthwise.cu: writes each group's constants, and sizes the grid.

Every choice follows from the shapes, so sums keep one order. Unless it is `fitted`, the constants depend
on the channels, the frames, the layout and the filters alone, so a new frame size or batch compiles nothing.
"""

import functools
import math
from typing import NamedTuple

import torch

from fastvp.csrc.depthwise.groups import Group, Steps

_TYPES = {torch.float32: "float", torch.bfloat16: "gpu::bf16", torch.float16: "gpu::f16"}
_CHANNELS, _FRAMES, _SPACE = 1, 2, (2, 3, 4)

#: The longest row of taps that a thread holds, and the weight gradients that it accumulates.
ROW_TAPS, _SUMS = 15, 56
#: Floats of shared memory: for a block, and for its filters.
_SHARED_FLOATS, _FILTER_FLOATS = 12_288, 10_240
#: Three blocks for each multiprocessor of an H100.
_FEW_BLOCKS = 396
#: The elements from which the longest strips still fill it.
_LARGE = 1 << 22


class Kind(NamedTuple):
    """One of the two kernels, and how its work is cut up."""

    name: str
    reduces: bool
    threads: int
    #: Blocks that must fit on a multiprocessor, which bounds a thread's registers.
    resident: int
    #: The most blocks in a grid, roughly, and the fewest strips that a thread takes once the GPU is full.
    blocks: int
    strips: int
    #: Blocks first copy their inputs to shared memory, for filters of two or more axes on channels-last tensors.
    staged: bool = False
    #: Strips and strides are compiled for the tensor's size, so each size has kernels of its own.
    fitted: bool = False


FILTER = Kind("depthwise", reduces=False, threads=256, resident=2, blocks=4224, strips=2)
REDUCE = Kind("depthwise_reduce", reduces=True, threads=128, resident=3, blocks=1584, strips=4)


class Extent(NamedTuple):
    """A tensor's sizes and strides, in the order (B, C, T, H, W)."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def innermost(self) -> int:
        """The axis that is closest in memory."""
        axes = [axis for axis in (_CHANNELS, *_SPACE) if self.sizes[axis] > 1]
        return min(axes, key=self.strides.__getitem__, default=_CHANNELS)


class Operands(NamedTuple):
    """All that a plan needs to know of the two tensors of a launch, which `gpu::Call` describes."""

    dtype: torch.dtype
    source: Extent
    centre: Extent
    #: The most channels that one load can take from both, by their strides and addresses.
    vector: int


class Plan(NamedTuple):
    """A kernel's source, its blocks, and the parts into which they cut each group's strips."""

    source: str
    blocks: int
    parts: int


class _Axis(NamedTuple):
    """One of T, H and W under one group's filter."""

    dim: int
    outputs: int
    taps: int
    #: The distance between its taps in the weight.
    step: int
    dilation: int
    up: int
    down: int


class _Cut(NamedTuple):
    """How one group is cut up."""

    #: Its structure G in depthwise.cu.
    constants: dict[str, int]
    #: The blocks that a tile of its channels would fill, at one strip a thread.
    blocks: int
    shared_floats: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _axes(centre: Extent, group: Group, steps: Steps) -> tuple[_Axis, _Axis, _Axis]:
    """(A, B, S). Strips run along S, the filter's longest axis that is not innermost in memory.

    Threads run along B: the innermost axis or, if that is the channels', the filter's next longest.
    """
    taps = [max(1, size) for size in (group.frames, group.height, group.width)]
    axes = [
        _Axis(
            index,
            centre.sizes[index],
            size,
            math.prod(taps[index - 1 :]),
            steps.dilation if size > 1 else 1,
            up,
            down,
        )
        for index, size, up, down in zip(_SPACE, taps, steps.up, steps.down, strict=True)
    ]

    def length(axis: _Axis) -> tuple[int, ...]:
        short = axis.dim == _FRAMES or axis.outputs == 1
        return min(axis.taps, axis.outputs) if short else axis.taps, not short, -centre.strides[axis.dim]

    s = max((axis for axis in axes if axis.dim != centre.innermost), key=length)
    axes.remove(s)
    a, b = sorted(axes, key=lambda axis: (axis.dim == centre.innermost, axis.outputs > 1, *length(axis)))
    return a, b, s


def _strip_length(kind: Kind, s: _Axis, group: Group, elements: int) -> tuple[int, bool]:
    """A strip's outputs, and whether that is known to be all of a phase."""
    longest = 8
    if kind.fitted:  # shorter strips give a small tensor more threads
        longest = 16 if elements >= _LARGE and group.taps else 8 if 4 * elements >= _LARGE else 4
    elif s.dim != _FRAMES:
        return longest, False
    phase = _ceil_div(s.outputs, s.dilation * s.up)
    return _ceil_div(phase, _ceil_div(phase, longest)), phase <= longest


def _lanes(group: Group, vector: int) -> int:
    """The threads across a block's channels: up to a warp, if the group is as wide and its filters fit."""
    lanes = 1
    while lanes < 32 and lanes * vector < group.channels:
        if (2 * lanes + 1) * vector * (group.taps + 1) > _FILTER_FLOATS:
            break
        lanes *= 2
    return lanes


def _filter_floats(group: Group, lanes: int, vector: int) -> int:
    return vector * (group.taps + 1) * (lanes | 1)


def _halo(
    kind: Kind, group: Group, axes: tuple[_Axis, ...], length: int, vector: int, itemsize: int
) -> dict[str, int]:
    """The constants of the widest `gpu::Halo` that fits in shared memory, or none."""
    (a, b, s), lanes = axes, _lanes(group, vector)
    while lanes >= 8:
        rows = min(8, kind.threads // lanes)
        strips = kind.threads // lanes // rows
        cells = a.taps * (rows + b.taps - 1) * ((strips * length + s.taps - 1) | 1)
        floats = cells * lanes * vector * itemsize // 4
        if floats + _filter_floats(group, lanes, vector) <= _SHARED_FLOATS:
            return {"LANES": lanes, "TILE_B": rows, "TILE_S": strips, "HALO_FLOATS": floats}
        lanes //= 2
    return {}


def _fixed_stride(kind: Kind, operands: Operands, axis: int) -> int:
    """The stride along an axis that may be compiled in, or 0."""
    centre = operands.centre
    stride = centre.strides[axis]
    if kind.fitted:
        steady = math.prod(centre.sizes) >= _LARGE
    else:  # it spans no rows or pixels, so it is the same at every frame size
        steady = all(centre.strides[other] > stride for other in _SPACE[1:] if other != axis)
    shared = centre.innermost == _CHANNELS and stride == operands.source.strides[axis] < 1 << 24
    return stride if steady and shared else 0


def _cut(kind: Kind, operands: Operands, group: Group, steps: Steps) -> _Cut:
    centre = operands.centre
    elements, channels_last = math.prod(centre.sizes), centre.innermost == _CHANNELS
    axes = a, b, s = _axes(centre, group, steps)
    length, whole = _strip_length(kind, s, group, elements)

    # See gpu::Filter for the rows of taps.
    if (stride := s.up * s.down) > 1:
        row_taps, segments = _ceil_div(s.taps, stride), min(stride, s.taps)
    else:
        row_taps = max(n for n in range(1, ROW_TAPS + 1) if s.taps % n == 0)
        segments = s.taps // row_taps
    rows = all_rows = a.taps * b.taps * segments

    staged = kind.staged and channels_last and not steps.strided and b.taps > 1 and s.taps > 1
    # Four channels a thread, where the registers allow it and the threads would still fill the GPU.
    wide = length <= 8 and (all_rows if kind.reduces else 1) * row_taps <= 11 and not staged
    wide = wide and _filter_floats(group, 1, 4) <= _FILTER_FLOATS and (elements >= _LARGE or not kind.fitted)
    widest = math.gcd(operands.vector, group.first, group.channels)
    vector = math.gcd(widest, 8 if not group.taps else 4 if wide else 2)
    if kind.reduces:
        rows = _ceil_div(all_rows, _ceil_div(all_rows, _SUMS // (row_taps * vector)))

    constants = {
        "FIRST": group.first,
        "CHANNELS": group.channels,
        "WEIGHT": group.weight,  # offsets into the parameters
        "BIAS": group.bias,
        "THREADS": kind.threads,
        "LANES": _lanes(group, vector) if channels_last else 1,  # threads across a block's channels
        "V": vector,  # a thread's channels
        "K": row_taps,
        "R": length,
        "HALO": int(not whole or segments > 1 or stride > 1),  # whether a strip reads beyond its ends
        "ROWS": rows,  # the rows of taps whose gradients a block sums
        "SPACING_B": b.dilation if channels_last else 1,  # between the rows of neighbouring threads
        "STRIDE": _fixed_stride(kind, operands, s.dim),  # along S, or 0 to read it from the call
        "TILE_B": 0,  # a staged box's rows and strips, or 0
        "TILE_S": 0,
        "HALO_FLOATS": 0,
    }
    if staged:
        constants |= _halo(kind, group, axes, length, vector, operands.dtype.itemsize)
    lanes, halo = constants["LANES"], constants["HALO_FLOATS"]
    constants["CHUNK"] = math.gcd(widest, lanes * vector)  # the channels of one load into a halo
    constants["SLOTS"] = _ceil_div(group.channels, lanes * vector) * _ceil_div(
        all_rows, rows
    )  # blocks a part
    for name, axis in zip("ABS", axes, strict=True):
        fields = {
            "TAPS": axis.taps,
            "STEP": axis.step,
            "DILATION": axis.dilation,
            "UP": axis.up,
            "DOWN": axis.down,
        }
        constants |= {name: axis.dim} | {f"{field}_{name}": value for field, value in fields.items()}

    # See gpu::Boxes.
    boxes = centre.sizes[0] * a.outputs
    for axis, spacing, size in (
        (b, constants["SPACING_B"], constants["TILE_B"] or 1),
        (s, s.dilation * s.up, length * (constants["TILE_S"] or 1)),
    ):
        boxes *= min(spacing, axis.outputs) * _ceil_div(axis.outputs, spacing * size)
    shared = halo + _filter_floats(group, lanes, vector)
    if kind.reduces:
        shared = max(halo, vector * (rows * row_taps + 1) * (kind.threads + 1))
    return _Cut(constants, boxes if halo else _ceil_div(boxes, kind.threads // lanes), shared)


def _index_type(operands: Operands, groups: tuple[Group, ...], steps: Steps) -> str:
    """32 bits, unless an offset needs more, counting the padding and a last box's overhang."""
    taps = max(max(group.frames, group.height, group.width) for group in groups)
    reach = max(steps.dilation, *steps.up, *steps.down) * (32 + taps)
    largest = max(
        sum(
            (size + reach * (axis in _SPACE)) * stride
            for axis, (size, stride) in enumerate(zip(*x, strict=True))
        )
        for x in (operands.source, operands.centre)
    )
    return "int" if largest < 2**31 else "long long"


@functools.lru_cache(4096)
def plan(kind: Kind, operands: Operands, groups: tuple[Group, ...], steps: Steps) -> Plan:
    """The one launch that covers all the groups."""
    structures, blocks, shared = zip(*(_cut(kind, operands, g, steps) for g in groups), strict=True)
    slots = sum(constants["SLOTS"] for constants in structures)
    fewest = min(blocks)
    parts = max(_ceil_div(_FEW_BLOCKS, slots), min(fewest // kind.strips, kind.blocks // slots))
    parts = _ceil_div(fewest, _ceil_div(fewest, parts))  # drops those that rounding leaves empty

    lines = ['#include "depthwise/depthwise.cu"']
    for number, constants in enumerate(structures):
        fields = ", ".join(f"{name} = {value}" for name, value in constants.items())
        lines.append(f"struct G{number} {{ static constexpr int {fields}; }};")
    types = [_TYPES[operands.dtype], _index_type(operands, groups, steps)]
    types += [f"G{number}" for number in range(len(groups))]
    lines += [
        f'extern "C" __global__ void __launch_bounds__({kind.threads}, {kind.resident})',
        f"{kind.name}(const gpu::Call call) {{",
        f"  __shared__ gpu::Vec<4> shared[{_ceil_div(max(shared), 4)}];",
        f"  gpu::run<{int(kind.reduces)}, {', '.join(types)}>(call, reinterpret_cast<float*>(shared));",
        "}",
    ]
    return Plan("\n".join(lines), parts * slots, parts)
