"""Depthwise convolution layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastvp.nn.fusion import fusable
from fastvp.ops.core.checks import check_tensor
from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.dwconv3d import dwconv3d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d

INCEPTION_KERNELS = ((3, 3, 3), (11, 1, 1), (1, 11, 1), (1, 1, 11))


class _Filters(nn.Module):
    """One filter a channel, stored and initialised as in a depthwise `nn.Conv2d` or `nn.Conv3d`."""

    def __init__(self, channels: int, kernel_size: Sequence[int], dims: int, bias: bool) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be at least 1; got {channels}")
        if len(kernel_size) != dims or any(size < 1 or size % 2 == 0 for size in kernel_size):
            raise ValueError(f"kernel_size must be {dims} odd positive sizes; got {tuple(kernel_size)}")
        self.channels, self.kernel_size = channels, tuple(kernel_size)
        self.weight = nn.Parameter(torch.empty(channels, 1, *kernel_size))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight[0].numel() ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.channels}, kernel_size={self.kernel_size}, bias={self.bias is not None}"


class DepthwiseConv2d(_Filters):
    """`nn.Conv2d(channels, channels, kernel_size, padding="same", dilation=dilation, groups=channels)`.

    It has that layer's `state_dict`. It takes (B, C, H, W), and also (B, C, T, H, W) frame by frame.

    Args:
        channels: C.
        kernel_size: One odd size, or one each for H and W.
        dilation: The distance between taps.
        bias: Whether it has a bias.

    Example:
        >>> fastvp.nn.DepthwiseConv2d(16, 7, dilation=3)(torch.randn(2, 16, 12, 12)).shape
        torch.Size([2, 16, 12, 12])
    """

    def __init__(
        self, channels: int, kernel_size: int | Sequence[int], dilation: int = 1, bias: bool = True
    ) -> None:
        super().__init__(
            channels, (kernel_size,) * 2 if isinstance(kernel_size, int) else kernel_size, 2, bias
        )
        self.dilation = dilation

    def forward(self, x: Tensor) -> Tensor:
        return dwconv2d(x, self.weight, self.bias, self.dilation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}"


class _Branch(_Filters):
    """A depthwise `nn.Conv3d` with "same" padding."""

    def forward(self, x: Tensor) -> Tensor:
        return dwconv3d(x, self.weight, self.bias)


class InceptionDWConv3d(nn.Module):
    """Depthwise `nn.Conv3d` branches with "same" padding over the last channels of (B, C, T, H, W).

    The leading channels, which no branch covers, pass through.

    Args:
        channels: C.
        kernel_sizes: Each branch's odd (kt, kh, kw).
        group_sizes: Each branch's channels, an eighth of C by default. A group of none has no branch.
        bias: Whether the branches have biases.

    Example:
        >>> fastvp.nn.InceptionDWConv3d(16)(torch.randn(2, 16, 4, 8, 8)).shape
        torch.Size([2, 16, 4, 8, 8])
    """

    def __init__(
        self,
        channels: int,
        kernel_sizes: Sequence[Sequence[int]] = INCEPTION_KERNELS,
        group_sizes: Sequence[int] | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        sizes = (channels // 8,) * len(kernel_sizes) if group_sizes is None else tuple(group_sizes)
        if len(sizes) != len(kernel_sizes) or any(size < 0 for size in sizes) or sum(sizes) > channels:
            raise ValueError(
                f"group_sizes must be {len(kernel_sizes)} counts that sum to at most {channels}; got {sizes}"
            )
        self.channels = channels
        self.branches = nn.ModuleList(
            _Branch(size, kernel, 3, bias) for size, kernel in zip(sizes, kernel_sizes, strict=True) if size
        )

    @property
    def weights(self) -> list[Tensor]:
        """Each branch's (g, 1, kt, kh, kw)."""
        return [branch.weight for branch in self.branches]  # type: ignore[misc]

    @property
    def biases(self) -> list[Tensor | None]:
        """Each branch's (g,), or None."""
        return [branch.bias for branch in self.branches]  # type: ignore[misc]

    def branches_are_fusable(self) -> bool:
        """Whether `weights` and `biases` say all that calling the branches would."""
        return all(fusable(branch, _Branch) for branch in self.branches)

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("B", self.channels, "T", "H", "W"))
        if self.branches_are_fusable():
            return inception_dwconv3d(x, self.weights, self.biases)
        sizes = [next(branch.parameters()).shape[0] for branch in self.branches]
        kept, *groups = x.split([self.channels - sum(sizes), *sizes], dim=1)
        parts = [branch(group) for branch, group in zip(self.branches, groups, strict=True)]
        return torch.cat([kept.to(parts[0].dtype), *parts], dim=1)  # autocast sets the branches' dtype
