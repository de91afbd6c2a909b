"""Handing a tensor with any strides to a CPU library."""

import ctypes

import torch
from torch import Tensor

#: A call that writes fewer elements than this runs on one thread.
_LEAST_PARALLEL = 2**13


class Strided(ctypes.Structure):
    """Mirrors `simd::Strided` in strided.h."""

    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64 * 5))


def strided(x: Tensor | None) -> Strided:
    """The address and strides of a tensor of up to five axes, which the caller keeps alive."""
    return Strided() if x is None else Strided(x.data_ptr(), x.stride())


def threads_for(out: Tensor) -> int:
    """The threads for a call that fills `out`."""
    return torch.get_num_threads() if out.numel() >= _LEAST_PARALLEL else 1
