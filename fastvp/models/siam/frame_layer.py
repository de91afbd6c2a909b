"""The layer of SIAM's encoder and decoder."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvp.nn.fusion import fusable
from fastvp.ops.norm.group_norm_silu import group_norm_silu


class FrameLayer(nn.Module):
    """A 3x3 convolution, a pixel shuffle if `upscale` is above 1, GroupNorm with 2 groups, and SiLU."""

    def __init__(self, inputs: int, width: int, stride: int = 1, upscale: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width * upscale**2, 3, stride, 1)
        self.norm = nn.GroupNorm(2, width)
        self.upscale = upscale

    def _fusable(self) -> bool:
        """The convolution runs with its own settings, but on reordered filters, and its bias joins the norm."""
        conv, norm = self.conv, self.norm
        if not (fusable(conv, nn.Conv2d) and fusable(norm, nn.GroupNorm)):
            return False
        has_parameters = conv.bias is not None and norm.weight is not None and norm.bias is not None
        return has_parameters and conv.groups == 1 and self.upscale >= 1

    def _by_cell(self, parameter: Tensor) -> Tensor:
        """Order output channels so that each shuffled pixel's channels lie together."""
        return parameter.unflatten(0, (-1, self.upscale**2)).transpose(0, 1).flatten(0, 1)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Images (B, C, H, W) through the layer, plus `residual` if given."""
        conv, norm = self.conv, self.norm
        if not self._fusable():
            y = conv(x)
            y = F.silu(norm(F.pixel_shuffle(y, self.upscale) if self.upscale > 1 else y))
            return y if residual is None else y + residual
        # `to`, unlike `contiguous`, also marks a one-channel image as channels-last.
        y = conv._conv_forward(x.to(memory_format=torch.channels_last), self._by_cell(conv.weight), None)
        y = y.contiguous(memory_format=torch.channels_last)
        shift = self._by_cell(cast(Tensor, conv.bias))
        return group_norm_silu(
            y, norm.num_groups, norm.weight, norm.bias, norm.eps, shift, self.upscale, residual
        )
