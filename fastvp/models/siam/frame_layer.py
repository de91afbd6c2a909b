"""The layer of SIAM's encoder and decoder."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastvp.nn.group_norm import conv_group_norm_silu, fusable_with_group_norm


class FrameLayer(nn.Module):
    """A 3x3 convolution, a pixel shuffle if `upscale` is above 1, GroupNorm with 2 groups, and SiLU."""

    def __init__(self, inputs: int, width: int, stride: int = 1, upscale: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width * upscale**2, 3, stride, 1)
        self.norm = nn.GroupNorm(2, width)
        self.upscale = upscale

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Images (B, C, H, W) through the layer, plus `residual` if given."""
        if fusable_with_group_norm(self.conv, self.norm):
            return conv_group_norm_silu(x, self.conv, self.norm, self.upscale, residual)
        y = self.conv(x)
        y = F.silu(self.norm(F.pixel_shuffle(y, self.upscale) if self.upscale > 1 else y))
        return y if residual is None else y + residual
