"""A convolution, a pixel shuffle, GroupNorm and SiLU, as the encoders and decoders of SIAM and SimVP have them."""

from typing import Any

import torch
from torch import Tensor, nn

from fastvp.nn.fusion import fusable
from fastvp.ops.norm.group_norm_silu import group_norm_silu


def fusable_with_group_norm(conv: Any, norm: Any) -> bool:
    """Whether `conv_group_norm_silu` computes these layers. The convolution may have any size, stride or padding."""
    if not (fusable(conv, nn.Conv2d) and fusable(norm, nn.GroupNorm)):
        return False
    return conv.groups == 1 and conv.bias is not None and norm.weight is not None and norm.bias is not None


def conv_group_norm_silu(
    x: Tensor, conv: Any, norm: Any, upscale: int = 1, residual: Tensor | None = None
) -> Tensor:
    """`residual + silu(norm(pixel_shuffle(conv(x), upscale)))`, channels-last.

    The convolution's filters are reordered so that each shuffled pixel's channels lie together, and its bias joins
    the norm.

    Args:
        x: (B, C, H, W), in any layout.
        conv: An `nn.Conv2d` for which `fusable_with_group_norm` holds.
        norm: Its `nn.GroupNorm`.
        upscale: The pixel shuffle's factor, or 1 for none.
        residual: Of the result's shape, or None.
    """
    weight, shift = (
        p.unflatten(0, (-1, upscale**2)).transpose(0, 1).flatten(0, 1) for p in (conv.weight, conv.bias)
    )
    # `to`, unlike `contiguous`, also marks a one-channel image as channels-last.
    y = conv._conv_forward(x.to(memory_format=torch.channels_last), weight, None)
    y = y.contiguous(memory_format=torch.channels_last)
    return group_norm_silu(y, norm.num_groups, norm.weight, norm.bias, norm.eps, shift, upscale, residual)
