"""Plans and launches depthwise.cu. Every choice follows from the shapes, so sums keep one order."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastvp.csrc.depthwise.groups import Group, sizes, strides
from fastvp.csrc.runtime import cuda
from fastvp.runtime.launches import submit

_TYPES = {torch.float32: "float", torch.bfloat16: "gpu::bf16", torch.float16: "gpu::f16"}
_SPACE = (2, 3, 4)

#: The longest row of taps that a thread holds, and the weight gradients that it accumulates.
_ROW_TAPS, _SUMS = 15, 56
#: Floats of shared memory for a block's filters.
_FILTER_FLOATS = 10_240
#: Three blocks for each multiprocessor of an H100.
_FEW_BLOCKS = 396
#: The elements from which the longest strips still fill it.
_LARGE = 1 << 22


class _Pass(NamedTuple):
    name: str
    threads: int
    #: Blocks that must fit on a multiprocessor, which bounds a thread's registers.
    resident: int
    #: The most blocks in a grid, roughly, and the fewest strips that a thread takes once the GPU is full.
    blocks: int
    strips: int


_FILTER = _Pass("depthwise", threads=256, resident=2, blocks=4224, strips=2)
_REDUCE = _Pass("depthwise_reduce", threads=128, resident=3, blocks=1584, strips=4)


class _Tensors(NamedTuple):
    """All that a plan needs to know of the two tensors of a launch."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    source: tuple[int, ...]
    centre: tuple[int, ...]
    #: The most channels that one load can take from both, by their strides and addresses.
    vector: int


class _Tiling(NamedTuple):
    """How one group is cut up."""

    #: Its structure in depthwise.cu.
    constants: dict[str, int]
    #: The blocks that a tile of its channels would fill, at one strip a thread.
    chunks: int
    #: Floats of shared memory.
    shared: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _innermost(shape: tuple[int, ...], steps: tuple[int, ...]) -> int:
    """The axis that is closest in memory."""
    return min((axis for axis in (1, *_SPACE) if shape[axis] > 1), key=steps.__getitem__, default=1)


def _describe(source: Tensor, centre: Tensor) -> _Tensors:
    shape, vector = sizes(source), 16 // source.element_size()
    for x in (source, centre):
        steps = strides(x)
        offsets = [
            x.data_ptr() // x.element_size(),
            *(steps[axis] for axis in (0, *_SPACE) if shape[axis] > 1),
        ]
        vector = math.gcd(vector, *offsets) if steps[1] == 1 else 1
    return _Tensors(source.dtype, shape, strides(source), strides(centre), vector)


def _axes(tensors: _Tensors, taps: dict[int, int], inner: int) -> tuple[int, int, int]:
    """(A, B, S). Strips run along S, the filter's longest axis that is not innermost in memory.

    Threads run along B: the innermost axis or, if that is the channels', the filter's next longest.
    """
    size, steps = tensors.sizes, tensors.centre
    free = [axis for axis in _SPACE if axis != inner]
    s = max(free, key=lambda axis: (min(taps[axis], size[axis]), min(size[axis], 16), -steps[axis]))
    rest = [axis for axis in _SPACE if axis != s]
    a, b = sorted(rest, key=lambda axis: (axis == inner, size[axis] > 1, taps[axis], -steps[axis]))
    return a, b, s


def _lanes(group: Group, vector: int) -> int:
    """The threads across a block's channels: up to a warp, if the group is as wide and its filters fit."""
    lanes = 1
    while lanes < 32 and lanes * vector < group.channels:
        if (2 * lanes + 1) * vector * (group.taps + 1) > _FILTER_FLOATS:
            break
        lanes *= 2
    return lanes


def _tiling(kind: _Pass, tensors: _Tensors, group: Group, dilation: int) -> _Tiling:
    size, elements = tensors.sizes, math.prod(tensors.sizes)
    taps = {2: max(1, group.frames), 3: max(1, group.height), 4: max(1, group.width)}
    step = {2: taps[3] * taps[4], 3: taps[4], 4: 1}
    spacing = {axis: min(dilation, size[axis]) if taps[axis] > 1 else 1 for axis in _SPACE}
    inner = _innermost(size, tensors.centre)
    a, b, s = _axes(tensors, taps, inner)

    # Shorter strips give a small tensor more threads. Where a large one's must be short, they get wider.
    large = elements >= _LARGE
    phase = _ceil_div(size[s], spacing[s])
    pieces = _ceil_div(phase, 16 if large and group.taps else 8 if 4 * elements >= _LARGE else 4)
    length = _ceil_div(phase, pieces)
    k = max(n for n in range(1, _ROW_TAPS + 1) if taps[s] % n == 0)
    wide = large and length <= 8 and 4 * (group.taps if kind.name == _REDUCE.name else k) <= 44
    vector = math.gcd(tensors.vector, group.first, group.channels, 8 if not group.taps else 4 if wide else 2)
    lanes, order = (_lanes(group, vector), spacing[b]) if inner == 1 else (1, 1)
    strips = size[0] * size[a] * spacing[s] * pieces * order * _ceil_div(size[b], order)
    # A fixed stride costs a compilation whenever it changes, which it does with every width of a planar image.
    fixed = large and inner == 1 and tensors.source[s] == tensors.centre[s] < 1 << 24

    all_rows = max(1, group.taps // k)
    rows = all_rows
    shared = vector * (group.taps + 1) * (lanes | 1)
    if kind.name == _REDUCE.name:
        rows = _ceil_div(all_rows, _ceil_div(all_rows, _SUMS // (k * vector)))
        shared = vector * (rows * k + 1) * (kind.threads + 1)
    constants = {
        "FIRST": group.first,
        "CHANNELS": group.channels,
        "WEIGHT": group.weight,
        "BIAS": group.bias,
        "THREADS": kind.threads,
        "SLOTS": _ceil_div(group.channels, lanes * vector) * _ceil_div(all_rows, rows),
        "LANES": lanes,
        "V": vector,
        "K": k,
        "R": length,
        "HALO": int(pieces > 1 or k < taps[s]),
        "ROWS": rows,
        "ORDER": order,
        "STRIDE": tensors.centre[s] * fixed,
    }
    for name, axis in zip("ABS", (a, b, s), strict=True):
        constants |= {name: axis, f"TAPS_{name}": taps[axis], f"STEP_{name}": step[axis]}
        constants[f"DILATION_{name}"] = spacing[axis]
    return _Tiling(constants, _ceil_div(strips, kind.threads // lanes), shared)


def _index_type(tensors: _Tensors, groups: tuple[Group, ...], dilation: int) -> str:
    """32 bits, unless an offset needs more, counting the padding and a last strip's overhang."""
    reach = dilation * (16 + max(max(group.frames, group.height, group.width) for group in groups))
    extent = [n + reach * (axis in _SPACE) for axis, n in enumerate(tensors.sizes)]
    largest = max(sum(map(operator.mul, extent, steps)) for steps in (tensors.source, tensors.centre))
    return "int" if largest < 2**31 else "long long"


@functools.lru_cache(4096)
def _plan(
    kind: _Pass, tensors: _Tensors, groups: tuple[Group, ...], dilation: int
) -> tuple[cuda.Kernel, int, int]:
    """The kernel, its blocks, and the parts into which it cuts each group's strips."""
    structures, chunks, shared = zip(*(_tiling(kind, tensors, g, dilation) for g in groups), strict=True)
    slots = sum(constants["SLOTS"] for constants in structures)
    fewest = min(chunks)
    parts = max(_ceil_div(_FEW_BLOCKS, slots), min(fewest // kind.strips, kind.blocks // slots))
    parts = _ceil_div(fewest, _ceil_div(fewest, parts))  # drops those that rounding leaves empty

    lines = ['#include "depthwise/depthwise.cu"']
    for number, constants in enumerate(structures):
        fields = ", ".join(f"{name} = {value}" for name, value in constants.items())
        lines.append(f"struct G{number} {{ static constexpr int {fields}; }};")
    types = [_TYPES[tensors.dtype], _index_type(tensors, groups, dilation)]
    types += [f"G{number}" for number in range(len(groups))]
    lines += [
        f'extern "C" __global__ void __launch_bounds__({kind.threads}, {kind.resident})',
        f"{kind.name}(const gpu::Call call) {{",
        f"  __shared__ gpu::Vec<4> shared[{_ceil_div(max(shared), 4)}];",
        f"  gpu::run<{int(kind.name == _REDUCE.name)}, {', '.join(types)}>(call, reinterpret_cast<float*>(shared));",
        "}",
    ]
    return cuda.Kernel(kind.name, "depthwise/depthwise.cu", "\n".join(lines)), parts * slots, parts


def _launch(
    kind: _Pass,
    source: Tensor,
    centre: Tensor,
    parameters: Tensor,
    groups: tuple[Group, ...],
    dilation: int,
    reverse: bool = False,
) -> Tensor:
    """Returns the parameters that the kernel was given: for a reduction, a new row of gradients a part."""
    tensors, count = _describe(source, centre), parameters.numel()
    kernel, blocks, parts = _plan(kind, tensors, groups, dilation)
    if kind.name == _REDUCE.name:
        parameters = parameters.new_empty(parts, count)
    call = source, centre, parameters, reverse, parts, count, *tensors.sizes, *tensors.source, *tensors.centre
    submit(cuda.CudaLaunch(kernel, blocks, kind.threads, source.device.index, call))
    return parameters


@dataclass(frozen=True)
class Tiles:
    """The stencil, with the blocks of its two passes."""

    filtering: _Pass = _FILTER
    reducing: _Pass = _REDUCE

    def forward(
        self, x: Tensor, y: Tensor, parameters: Tensor, groups: tuple[Group, ...], dilation: int
    ) -> None:
        """Fill `y`."""
        _launch(self.filtering, x, y, parameters, groups, dilation)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        grad_x: Tensor | None,
        parameters: Tensor,
        grad_parameters: Tensor | None,
        groups: tuple[Group, ...],
        dilation: int,
    ) -> None:
        """Fill the gradients that are not None."""
        inner = _innermost(sizes(x), strides(x))
        if (
            strides(grad)[inner] != strides(x)[inner]
        ):  # one copy costs less than a scattered read for every tap
            grad = torch.empty_like(x).copy_(grad)
        if grad_x is not None:
            _launch(self.filtering, grad, grad_x, parameters, groups, dilation, reverse=True)
        if grad_parameters is not None:
            filtered = tuple(group for group in groups if group.taps)
            torch.sum(
                _launch(self.reducing, x, grad, parameters, filtered, dilation), dim=0, out=grad_parameters
            )


def candidates(architecture: int) -> tuple[Tiles, ...]:
    """The default, then what `fastvp tune` tries and what replaces a faulty kernel."""
    return Tiles(), Tiles(_FILTER._replace(threads=128, resident=4), _REDUCE._replace(threads=64, resident=6))
