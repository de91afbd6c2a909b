"""The three implementations of the narrow convolution, on which the dense block and the predictor are built.

Their code is in kernels/conv3x3/launchers.py, csrc/conv3x3/bindings.py and `torch_path.py`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastvp.csrc.conv3x3.bindings import CpuPath
from fastvp.interfaces.conv3x3 import ConvPath, empty_channels_last
from fastvp.ops.conv3x3.torch_path import TorchPath
from fastvp.ops.core.backends import Backends, CppBackend, TorchBackend, TritonBackend


def _candidates(architecture: int) -> Sequence[ConvPath]:
    from fastvp.kernels.conv3x3.launchers import candidates

    return candidates(architecture)


def empty_traced(shape: tuple[int, ...], like: Tensor, implementation: str) -> Tensor:
    """A tensor with the strides of an implementation's `empty`, for tracing."""
    return like.new_empty(shape) if implementation == "cpp" else empty_channels_last(shape, like)


def _too_many_pixels(x: Tensor, pixels: int, *_: Any) -> str | None:
    """The last tile runs past the last pixel, so the limit leaves a margin."""
    return "the Triton convolution counts pixels in 32 bits" if pixels >= 2**31 - 2**20 else None


CONV = Backends[ConvPath](
    TritonBackend(_candidates, _too_many_pixels),
    CppBackend("conv3x3", CpuPath()),
    TorchBackend(TorchPath()),
    pytorch=TorchPath(),
)
