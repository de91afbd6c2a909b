"""The three implementations of the narrow convolution, on which the dense block and the predictor are built."""

import importlib
from typing import Any

import torch
from torch import Tensor

from fastvp.interfaces.conv3x3 import empty_channels_last
from fastvp.ops.core.dispatch import triton_reason
from fastvp.ops.core.native import cpu_reason
from fastvp.runtime.precision import uses_tf32

_MODULES = {
    "triton": "fastvp.kernels.conv3x3.launchers",
    "native": "fastvp.csrc.conv3x3.bindings",
    "torch": "fastvp.ops.conv3x3.torch_path",
}


def path(implementation: str) -> Any:
    """The module that offers the functions of `fastvp/interfaces/conv3x3.py`."""
    return importlib.import_module(_MODULES[implementation])


def empty_traced(shape: tuple[int, ...], like: Tensor, implementation: str) -> Tensor:
    """A tensor with the strides of an implementation's `empty`, for tracing."""
    return like.new_empty(shape) if implementation == "native" else empty_channels_last(shape, like)


def native_reason(x: Tensor, *_: Any) -> str | None:
    return cpu_reason("conv3x3", x)


def pixels_reason(x: Tensor, pixels: int, *_: Any) -> str | None:
    """Triton's predicate. The last tile runs past the last pixel, so the limit leaves a margin."""
    if pixels >= 2**31 - 2**20:
        return "the Triton convolution counts pixels in 32 bits"
    return triton_reason(x)


def tensor_core_reason(x: Tensor) -> str | None:
    if x.dtype == torch.float32 and not uses_tf32():
        return "float32 without TF32 has no tensor cores, and is left to cuDNN"
    return None


@torch.compiler.assume_constant_result
def cpu_multiplies_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())
