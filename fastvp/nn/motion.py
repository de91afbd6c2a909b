"""Motion matrices and composition as modules."""

from torch import Tensor, nn

from fastvp.ops.composition.compose import compose
from fastvp.ops.motion.motion_matrices import motion_matrices


class MotionMatrices(nn.Module):
    """Features (B, T, C, h, w) to the cosines (B, T - 1, N, N) between the patches of consecutive frames.

    It has no parameters. N is h * w. See `fastvp.ops.motion_matrices`.
    """

    def forward(self, features: Tensor) -> Tensor:
        return motion_matrices(features)


class Compose(nn.Module):
    """Moves sources (B, T, C, h, w) along past and future logits, to (B, T', C, h, w).

    It has no parameters. The logits are (B, T - 1, N, N) and (B, T', N, N). See `fastvp.ops.compose`.
    """

    def forward(self, sources: Tensor, past: Tensor, future: Tensor) -> Tensor:
        return compose(sources, past, future)
