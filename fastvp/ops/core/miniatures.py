"""Small seeded arguments for an operator that launch the very binaries that a real call does.

A family's `samples.py` sets `MINIATURES`: for each operator with a GPU backend, a function from a `Draw` and
the real call's arguments (without the path) to the small ones. For example:

    MINIATURES = {"blur": lambda draw, x, weight, radius: (draw(x, "b.ss"), draw(weight, scale=1 / 4), radius)}

The function may also change settings that are not compiled in, so that an error would show more clearly.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fastvp.ops.core.plans import aligned_like, signature, span, tensors_in
from fastvp.ops.core.samples import sample_files

#: The sizes that batch axes and spatial axes are cut to. Larger ones are tried until the binaries match.
_BATCHES, _SIDES = (2, 16, 256, math.inf), (64, 256, 1024, math.inf)
_INTERPRETED_SIDE = 16


class Draw:
    """Makes seeded tensors that lie in memory as given ones do, with some axes cut short.

    Args:
        device: Of the tensors.
        batch: About the most that a batch axis keeps.
        side: The same for a spatial axis.
        sizes: "ragged" cuts to odd sizes, which try the tiles' edges. "alike" keeps each size's remainder by 16,
            which a kernel may be compiled for. "exact" also keeps the strides.
    """

    def __init__(
        self,
        device: torch.device,
        batch: float,
        side: float,
        sizes: Literal["ragged", "alike", "exact"] = "alike",
    ) -> None:
        self.generator = torch.Generator(device).manual_seed(0)
        self.limits, self.sizes = {"b": batch, "s": side, ".": math.inf}, sizes

    def size(self, size: int, kind: str) -> int:
        """What an axis of kind "b" (batch) or "s" (space) is cut to."""
        limit = self.limits[kind]
        if size <= limit:
            return size
        return int(limit + (1 if self.sizes == "ragged" else size % min(limit, 16)))

    def __call__(
        self,
        like: Tensor | None,
        axes: str = "",
        scale: float = 1.0,
        positive: bool = False,
        shape: Sequence[int] = (),
    ) -> Any:
        """Normal values of deviation `scale`, or None for None.

        Args:
            like: Gives the dtype, the order in memory and the alignment.
            axes: A letter for each leading axis: "b" or "s" to cut it, and "." to keep it.
            scale: Rounded to a power of two. Values are multiples of a sixteenth of it, so every dtype holds
                them exactly, and none lies so near a ReLU's corner that rounding decides its side.
            positive: Whether to give magnitudes plus `scale / 2`, as for a variance.
            shape: The sizes of the leading axes, where they follow from another tensor's.
        """
        if like is None:
            return None
        sizes = [self.size(n, kind) for n, kind in zip(like.shape, axes.ljust(like.dim(), "."), strict=False)]
        shape = [*shape, *sizes[len(shape) :]]
        strides = like.stride() if self.sizes == "exact" else _strides(like, shape)
        values = aligned_like(like, span(shape, strides)).normal_(generator=self.generator)
        values = values.abs_().add_(0.5) if positive else values
        return values.mul_(16).round_().mul_(2 ** round(math.log2(scale)) / 16).as_strided(shape, strides)


def _strides(like: Tensor, shape: Sequence[int]) -> list[int]:
    """Strides in the order of `like`. Those outside a cut axis shrink, and a gap keeps its remainder by 16."""
    strides, old, new, cut = list(like.stride()), 1, 1, False
    for axis in sorted(range(like.dim()), key=lambda axis: (like.stride(axis), like.shape[axis])):
        if cut and like.stride(axis) >= old:
            gap = like.stride(axis) - old
            strides[axis] = new + (gap and 16 + gap % 16)
        if like.stride(axis) and like.shape[axis] > 1:
            old, new = like.stride(axis) * like.shape[axis], strides[axis] * shape[axis]
            cut = cut or shape[axis] < like.shape[axis]
    return strides


@functools.cache
def makers() -> dict[str, Callable[..., Sequence[Any]]]:
    """Every family's `MINIATURES`, by operator."""
    return {name: make for file in sample_files() for name, make in getattr(file, "MINIATURES", {}).items()}


def miniatures(operator: str, args: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Seeded arguments like `args`, from the smallest up to ones of the very same sizes and strides."""
    device, seen = tensors_in(args)[0].device, set()
    sides = _SIDES if device.type == "cuda" else (_INTERPRETED_SIDE, *_SIDES)
    limits = sorted(itertools.product(_BATCHES, sides), key=lambda pair: (pair[0] * pair[1] ** 2, pair[::-1]))
    ladder = [Draw(device, *limits[0], "ragged"), *(Draw(device, *pair) for pair in limits)]
    for draw in [*ladder, Draw(device, math.inf, math.inf, "exact")]:
        small = makers()[operator](draw, *args)
        if signature(small) not in seen:
            seen.add(signature(small))
            yield small
        del small
