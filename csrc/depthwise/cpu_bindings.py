"""Calls depthwise.cpp."""

import array
import ctypes
import itertools

import torch
from torch import Tensor

from fastvp.csrc.depthwise.groups import Group, sizes, strides
from fastvp.csrc.runtime import cpu


def _view(x: Tensor | None) -> tuple[int, ...]:
    return (0,) * 6 if x is None else (x.data_ptr(), *strides(x))


def _call(
    backward: bool,
    views: tuple[Tensor, Tensor | None, Tensor | None],
    parameters: Tensor,
    gradients: Tensor | None,
    groups: tuple[Group, ...],
    dilation: int,
) -> None:
    batch, _, *extent = sizes(views[0])
    call = array.array("q", (cpu.DTYPES[views[0].dtype], torch.get_num_threads(), backward, dilation))
    call.extend((batch, *extent, *itertools.chain(*map(_view, views))))
    call.extend((parameters.data_ptr(), 0 if gradients is None else gradients.data_ptr()))
    call.extend((parameters.numel(), len(groups), *itertools.chain(*groups)))
    cpu.call("depthwise", "depthwise", ctypes.c_void_p(call.buffer_info()[0]))


def forward(x: Tensor, y: Tensor, parameters: Tensor, groups: tuple[Group, ...], dilation: int) -> None:
    """Fill `y`."""
    _call(False, (x, y, None), parameters, None, groups, dilation)


def backward(
    grad: Tensor,
    x: Tensor,
    grad_x: Tensor | None,
    parameters: Tensor,
    grad_parameters: Tensor | None,
    groups: tuple[Group, ...],
    dilation: int,
) -> None:
    """Fill the gradients that are not None."""
    views = (grad, grad_x, None if grad_parameters is None else x)
    _call(True, views, parameters, grad_parameters, groups, dilation)
