"""Algebra that spares the wide predictors about half of their multiplications, on PyTorch's convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

#: The nine shifts of an image, padded to a channel count that tensor cores and vector units take whole.
SHIFTS = 16


def stem_conv(stem: nn.Conv2d, conv: nn.Conv2d, x: Tensor) -> Tensor:
    """`conv(stem(x))` for one-channel images, channels-last. Both are padded 3x3, and the stem has no bias.

    The stem's outputs are mixtures of the image's nine shifts, so `conv` can read the shifts instead.
    """
    # One channel is both layouts at once. These strides make PyTorch choose channels-last from here on.
    x = x.squeeze(1).contiguous().unsqueeze(3).movedim(3, 1)
    shifts = F.conv2d(
        x, torch.eye(SHIFTS, 9, dtype=x.dtype, device=x.device).view(SHIFTS, 1, 3, 3), padding=1
    )
    mixtures = stem.weight.reshape(-1, 9, 1, 1)
    weight = (conv.weight.unsqueeze(2) * mixtures).sum(1).to(conv.weight.dtype)
    return F.conv2d(shifts, F.pad(weight, (0, 0, 0, 0, 0, SHIFTS - 9)), conv.bias, padding=1)


def upsampled_conv(conv: nn.Conv2d, x: Tensor, appended: Tensor | None) -> Tensor:
    """The padded 3x3 `conv` over x, upsampled to twice the size, with `appended` after it on the channels.

    Taps that meet the same pixel of x add up, which leaves a 4x4 transposed convolution with 4 taps an output.
    """
    weight = F.pad(conv.weight[:, : x.shape[1]].transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
    weight = weight[:, :, 1:] + weight[:, :, :-1]
    y = F.conv_transpose2d(x, weight[..., 1:] + weight[..., :-1], conv.bias, stride=2, padding=1)
    return y if appended is None else y.add_(F.conv2d(appended, conv.weight[:, x.shape[1] :], padding=1))
