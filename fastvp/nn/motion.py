"""Motion matrices and composition as modules, and composition of sources at several resolutions."""

from torch import Tensor, nn

from fastvp.ops.composition.compose import compose
from fastvp.ops.motion.motion_matrices import motion_matrices


class MotionMatrices(nn.Module):
    """Features (B, T, C, h, w) to the cosines (B, T - 1, N, N) between the patches of consecutive frames."""

    def forward(self, features: Tensor) -> Tensor:
        return motion_matrices(features)


class Compose(nn.Module):
    """Moves sources (B, T, C, h, w) along past and future logits, to (B, T', C, h, w)."""

    def forward(self, sources: Tensor, past: Tensor, future: Tensor) -> Tensor:
        return compose(sources, past, future)
