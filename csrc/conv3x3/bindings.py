"""The narrow 3x3 convolution on the CPU, over planar images. `fastvp/interfaces/conv3x3.py` describes the interface."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor

from fastvp.csrc.runtime import cpu
from fastvp.interfaces.conv3x3 import Epilogue, Geometry, Operand


class _View(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("image", c_int64), ("channel", c_int64), ("row", c_int64))


class _Operand(ctypes.Structure):
    _fields_ = (
        ("view", _View),
        ("anchor", _View),
        ("norm", c_void_p),
        ("channels", c_int64),
        ("slope", c_float),
    )


class _Geometry(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in (*Geometry._fields, "images", "dtype", "threads"))


class _Epilogue(ctypes.Structure):
    _fields_ = (
        ("bias", c_void_p),
        ("residual", _View),
        ("shortcut", _View),
        ("gate", _Operand),
        ("sums", c_void_p),
        ("alpha", c_float),
        ("slope", c_float),
        ("beta", c_float),
    )


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    return cpu.empty(shape, like.dtype)


def conform(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 or x.shape[3] == 1 else empty(x.shape, x).copy_(x)


def _pointer(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def _view(x: Tensor | None) -> _View:
    return _View() if x is None else _View(x.data_ptr(), *x.stride()[:3])


def _operand(x: Operand | None) -> _Operand:
    if x is None:
        return _Operand()
    return _Operand(_view(x.data), _view(x.anchor), _pointer(x.norm), x.data.shape[1], x.slope)


def _call(name: str, geometry: Geometry, target: Tensor, threads: int, *args: object) -> None:
    settings = _Geometry(*geometry, len(target), cpu.DTYPES[target.dtype], threads)
    pointers = [c_void_p(a.data_ptr()) if isinstance(a, Tensor) else ctypes.byref(a) for a in args]  # type: ignore[arg-type]
    cpu.call("conv3x3", name, ctypes.byref(settings), *pointers)


def conv(
    x: Operand, weight: Tensor, out: Tensor, geometry: Geometry, transposed: bool, epilogue: Epilogue
) -> Tensor | None:
    threads = torch.get_num_threads()
    weight = (weight.transpose(0, 1).flip(2, 3, 4) if transposed else weight).float().contiguous()
    bias = None if epilogue.bias is None else epilogue.bias.float()
    partial = out.new_zeros((threads, 2, out.shape[1]), dtype=torch.float64) if epilogue.reduces else None
    views = _view(epilogue.residual), _view(epilogue.shortcut), _operand(epilogue.gate)
    last = _Epilogue(_pointer(bias), *views, _pointer(partial), epilogue.alpha, epilogue.slope, epilogue.beta)
    _call("conv_forward", geometry, out, threads, _operand(x), weight, _operand(Operand(out)), last)
    return None if partial is None else epilogue.finish(partial, out)


def weight_grad(
    x: Operand, grad: Operand, geometry: Geometry, with_bias: bool
) -> tuple[Tensor, Tensor | None]:
    outputs = grad.data.shape[1]
    weight = x.data.new_empty((outputs, x.data.shape[1], geometry.taps, 3, 3), dtype=torch.float32)
    bias = weight.new_empty(outputs)
    _call(
        "conv_weight_grad",
        geometry,
        grad.data,
        torch.get_num_threads(),
        _operand(x),
        _operand(grad),
        weight,
        bias,
    )
    return weight, bias if with_bias else None
