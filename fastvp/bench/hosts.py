"""Small networks in plain PyTorch, written as a user's would be, for `fastvp.patch` to speed up."""

from functools import partial

import torch
from torch import Tensor, nn

from fastvp.bench.case import Workload
from fastvp.patching import patch

#: `patch` passes over fastvp's own modules, so these classes say that they come from a user's.
_USER_MODULE = "user_model"


class ResidualDenseBlock(nn.Module):
    """ESRGAN's block of five convolutions."""

    __module__ = _USER_MODULE

    def __init__(self, width: int) -> None:
        super().__init__()
        growth = width // 2
        self.conv1, self.conv2, self.conv3, self.conv4, self.conv5 = (
            nn.Conv2d(width + k * growth, growth if k < 4 else width, 3, padding=1) for k in range(5)
        )
        self.lrelu = nn.LeakyReLU(0.2, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            features.append(self.lrelu(conv(torch.cat(features, 1))))
        return x + 0.2 * self.conv5(torch.cat(features, 1))


class LargeKernelAttention(nn.Module):
    """A gate made by a depthwise 5x5, a dilated depthwise 7x7 and a 1x1."""

    __module__ = _USER_MODULE

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Conv2d(width, width, 5, padding=2, groups=width),
            nn.Conv2d(width, width, 7, padding=9, dilation=3, groups=width),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def _host(shape: tuple[int, ...], *layers: nn.Module) -> Workload:
    return Workload(nn.Sequential(*layers), [torch.randn(shape)], (1,), prepare=partial(patch, strict=True))


def patched_esrgan(shape: tuple[int, ...]) -> Workload:
    return _host(shape, ResidualDenseBlock(shape[1]))


def patched_attention(shape: tuple[int, ...]) -> Workload:
    return _host(shape, LargeKernelAttention(shape[1]))


def patched_separable(shape: tuple[int, ...], kernel: int) -> Workload:
    """A depthwise and a pointwise convolution, over images or over clips."""
    conv, width = nn.Conv2d if len(shape) == 4 else nn.Conv3d, shape[1]
    depthwise = conv(width, width, kernel, padding=kernel // 2, groups=width)
    return _host(shape, depthwise, nn.GELU(), conv(width, width, 1))
