"""The narrow 3x3 convolution on the CPU, over planar images."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from fastvp.csrc.runtime import cpu
from fastvp.interfaces.conv3x3 import (
    Activation,
    ConvPath,
    Epilogue,
    Gate,
    Geometry,
    Moments,
    Operand,
    Residual,
    has_sums,
)

#: Dense blocks take as many images at a time as fill a buffer of this many values, which then stays in the cache.
CACHED_VALUES = 2**22
_ACTIVATION, _RESIDUAL, _MOMENTS, _GATE = range(4)  # `Ending` in conv3x3.cpp


class _View(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("image", c_int64), ("channel", c_int64), ("row", c_int64))


class _Operand(ctypes.Structure):
    _fields_ = (
        ("view", _View),
        ("layer_output", _View),
        ("norm", c_void_p),
        ("channels", c_int64),
        ("slope", c_float),
    )


class _Weights(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((axis, c_int64) for axis in ("output", "input", "tap", "row", "column")),
    )


class _Geometry(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in (*Geometry._fields, "images", "dtype", "threads"))


class _Epilogue(ctypes.Structure):
    _fields_ = (
        ("ending", c_int64),
        ("bias", c_void_p),
        ("residual", _View),
        ("shortcut", _View),
        ("gate", _Operand),
        ("sums", c_void_p),
        ("alpha", c_float),
        ("slope", c_float),
        ("beta", c_float),
    )


def _pointer(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def _view(x: Tensor | None) -> _View:
    """Of images, or of a dense block's planes, which lie one after another here."""
    if x is None:
        return _View()
    channel = x.stride(1) if x.shape[-3] == 1 else x.stride(-3)
    return _View(x.data_ptr(), x.stride(0), channel, x.stride(-2))


def _operand(x: Operand) -> _Operand:
    return _Operand(
        _view(x.data), _view(x.layer_output), _pointer(x.norm), x.data.shape[1:-2].numel(), x.slope
    )


def _weights(weight: Tensor, transposed: bool) -> _Weights:
    """The float32 (C_out, C_in, taps, 3, 3) where it lies. Its transpose reads each filter from the end."""
    output, input, *steps = weight.stride()
    if not transposed:
        return _Weights(weight.data_ptr(), output, input, *steps)
    last = sum((size - 1) * step for size, step in zip(weight.shape[2:], steps, strict=True))
    return _Weights(weight.data_ptr() + 4 * last, input, output, *(-step for step in steps))


def _call(name: str, geometry: Geometry, target: Tensor, threads: int, *args: object) -> None:
    settings = _Geometry(*geometry, len(target), cpu.DTYPES[target.dtype], threads)
    pointers = [c_void_p(a.data_ptr()) if isinstance(a, Tensor) else ctypes.byref(a) for a in args]  # type: ignore[arg-type]
    cpu.call("conv3x3", name, ctypes.byref(settings), *pointers)


def _epilogue(epilogue: Epilogue, bias: Tensor | None, sums: Tensor | None) -> _Epilogue:
    match epilogue:
        case Activation(_, slope):
            own = _Epilogue(ending=_ACTIVATION, slope=slope)
        case Residual(_, residual, alpha, beta, shortcut):
            own = _Epilogue(
                ending=_RESIDUAL, residual=_view(residual), shortcut=_view(shortcut), alpha=alpha, beta=beta
            )
        case Moments(_, added):
            own = _Epilogue(ending=_MOMENTS, residual=_view(added), alpha=1, beta=1)
        case Gate(x, norm, slope):
            own = _Epilogue(ending=_GATE, gate=_operand(Operand(x, norm, slope)))
    own.bias, own.sums = _pointer(bias), _pointer(sums)
    return own


class CpuPath(ConvPath):
    """The family on conv3x3.cpp. All tensors are planar."""

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return cpu.empty(shape, like.dtype)

    def empty_planes(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return cpu.empty(shape, like.dtype)

    def conform(self, x: Tensor) -> Tensor:
        return x if x.stride(3) == 1 or x.shape[3] == 1 else self.empty(x.shape, x).copy_(x)

    def conform_planes(self, buffers: Tensor) -> Tensor:
        return buffers.contiguous()

    def images_at_once(self, images: int, values: int) -> int:
        return min(images, CACHED_VALUES // max(values, 1))

    def conv(
        self,
        x: Operand,
        weight: Tensor,
        out: Tensor,
        geometry: Geometry,
        epilogue: Epilogue,
        transposed: bool = False,
    ) -> Tensor | None:
        threads = torch.get_num_threads()
        weight = weight.float()
        bias = None if isinstance(epilogue, Gate) or epilogue.bias is None else epilogue.bias.float()
        sums = (
            out.new_zeros((threads, 2, weight.shape[transposed]), dtype=torch.float64)
            if has_sums(epilogue)
            else None
        )
        ending = _epilogue(epilogue, bias, sums)
        _call(
            "conv_forward",
            geometry,
            out,
            threads,
            _operand(x),
            _weights(weight, transposed),
            _operand(Operand(out)),
            ending,
        )
        return sums

    def weight_grad(
        self, x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        source, total = _operand(x), _operand(grad)
        weight = x.data.new_empty((total.channels, source.channels, geometry.taps, 3, 3), dtype=torch.float32)
        bias = weight.new_empty(total.channels)
        _call("conv_weight_grad", geometry, grad.data, torch.get_num_threads(), source, total, weight, bias)
        return weight, bias if with_bias else None
