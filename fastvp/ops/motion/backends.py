"""The backends of the motion matrices: those of all pairs of patches, and those of a window."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from fastvp.csrc.motion import bindings
from fastvp.ops.core.backends import Backends, CppBackend, TorchBackend, TritonBackend
from fastvp.ops.motion import torch_path, window_torch

WIDEST = 256
LARGEST_TRITON_RADIUS = 8


class MotionPath(Protocol):
    """Over patches of shape (batch, frame, patch, channel). A patch is divided by its length plus `eps`."""

    def similarities(self, earlier: Tensor, later: Tensor, out: Tensor, eps: float) -> None:
        """Fill the contiguous `out` with the cosine of each patch of `earlier` with each patch of `later`."""

    def matrices(self, patches: Tensor, out: Tensor, eps: float) -> None:
        """`similarities` between each frame and the next."""

    def gradient(self, grad: Tensor, patches: Tensor, out: Tensor, eps: float) -> None:
        """Fill `out` with the gradient of `patches`, given that of their matrices."""


class WindowPath(Protocol):
    """Over features of shape (batch, frame, channel, row, column), with at least one patch and two frames."""

    def forward(self, features: Tensor, out: Tensor, radius: int, eps: float) -> None:
        """Fill the contiguous `out` with the cosine of each patch with its window in the next frame."""

    def backward(self, grad: Tensor, features: Tensor, out: Tensor, radius: int, eps: float) -> None:
        """Fill `out` with the gradient of `features`, given that of their matrices."""


def _candidates(architecture: int) -> Sequence[MotionPath]:
    from fastvp.kernels.motion.all_pairs import candidates

    return candidates(architecture)


def _too_wide(features: Tensor) -> str | None:
    wide = features.shape[2] > WIDEST
    return f"the kernels hold all channels in one tile, which takes at most {WIDEST}" if wide else None


def _window_candidates(architecture: int) -> Sequence[WindowPath]:
    from fastvp.kernels.motion.window import candidates

    return candidates(architecture)


def _window_limits(features: Tensor, radius: int) -> str | None:
    if radius > LARGEST_TRITON_RADIUS:
        return f"the kernels hold a row of the window in one tile, for a radius up to {LARGEST_TRITON_RADIUS}"
    return _too_wide(features)


WINDOWS = Backends[WindowPath](
    TritonBackend(_window_candidates, _window_limits),
    CppBackend("motion", bindings),
    TorchBackend(window_torch),
    pytorch=window_torch,
)
ALL_PAIRS = Backends[MotionPath](
    TritonBackend(_candidates, _too_wide), TorchBackend(torch_path), pytorch=torch_path
)
