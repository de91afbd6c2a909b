"""The argument checks that the depthwise ops share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastvp.ops.core.checks import check_dtype, check_tensor


def check_filter(
    names: tuple[str, str], weight: Tensor, bias: Tensor | None, shape: Sequence[int | str], x: Tensor
) -> None:
    """Require a weight of `shape` with odd kernel sizes, and a bias to match or None."""
    check_tensor(names[0], weight, shape, like=x)
    check_dtype(names[0], weight, x)
    if any(size % 2 == 0 for size in weight.shape[2:]):
        raise ValueError(f"{names[0]} must have odd kernel sizes; got {tuple(weight.shape[2:])}")
    if bias is not None:
        check_tensor(names[1], bias, (weight.shape[0],), like=x)
        check_dtype(names[1], bias, x)


def check_int(name: str, value: object, least: int) -> None:
    """Require an integer of at least `least`."""
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int; got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")


def per_axis(name: str, value: int | Sequence[int], axes: int, least: int) -> tuple[int, ...]:
    """A setting that is one integer, or one for each axis, as the latter."""
    values: tuple[Any, ...] = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ValueError(f"{name} must be an int or {axes} ints; got {value}")
    for each in values:
        check_int(name, each, least)
    return values
