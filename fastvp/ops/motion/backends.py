"""The backends of the all-pairs motion matrices."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from fastvp.ops.core.backends import Backends, TorchBackend, TritonBackend
from fastvp.ops.motion import torch_path

WIDEST = 256


class MotionPath(Protocol):
    """Over patches of shape (batch, frame, patch, channel). A patch is divided by its length plus `eps`."""

    def similarities(self, earlier: Tensor, later: Tensor, out: Tensor, eps: float) -> None:
        """Fill the contiguous `out` with the cosine of each patch of `earlier` with each patch of `later`."""

    def matrices(self, patches: Tensor, out: Tensor, eps: float) -> None:
        """`similarities` between each frame and the next."""

    def gradient(self, grad: Tensor, patches: Tensor, out: Tensor, eps: float) -> None:
        """Fill `out` with the gradient of `patches`, given that of their matrices."""


def _candidates(architecture: int) -> Sequence[MotionPath]:
    from fastvp.kernels.motion.all_pairs import candidates

    return candidates(architecture)


def _too_wide(features: Tensor) -> str | None:
    wide = features.shape[2] > WIDEST
    return f"the kernels hold all channels in one tile, which takes at most {WIDEST}" if wide else None


ALL_PAIRS = Backends[MotionPath](
    TritonBackend(_candidates, _too_wide), TorchBackend(torch_path), pytorch=torch_path
)
