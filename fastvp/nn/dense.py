"""Dense blocks as modules."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fastvp.nn.fusion import fusable, fusable_conv, is_ordinary, is_unobserved
from fastvp.ops.conv3x3 import reference
from fastvp.ops.conv3x3.dense_block import dense_block, rrdb


def dense_widths(convs: list[Any]) -> tuple[int, int, int] | None:
    """The (channels, growth, depth) of convolutions whose weights fit together as a dense block, else None."""
    if len(convs) < 2:
        return None
    growth, channels = convs[0].weight.shape[:2]
    for k, conv in enumerate(convs):
        if conv.weight.shape[:2] != (growth if k < len(convs) - 1 else channels, channels + k * growth):
            return None
    return channels, growth, len(convs)


class DenseBlock(nn.Module):
    """`depth` 3x3 convolutions, each over the input and all earlier outputs, and a scaled residual.

    It maps (B, channels, H, W) to the same shape.

    Args:
        channels: The width of the input and the output.
        growth: The width of each inner output. Half the channels by default.
        depth: The number of convolutions: 4 in MMVP and 5 in ESRGAN.
        slope: The negative slope of the leaky ReLU after each convolution but the last.
        scale: Multiplies the last convolution's output before the input is added.

    Example:
        >>> DenseBlock(16)(torch.randn(1, 16, 8, 8)).shape
        torch.Size([1, 16, 8, 8])
    """

    def __init__(
        self, channels: int, growth: int | None = None, depth: int = 4, slope: float = 0.2, scale: float = 0.2
    ) -> None:
        super().__init__()
        growth = channels // 2 if growth is None else growth
        if channels < 1 or growth < 1 or depth < 2:
            raise ValueError(
                f"channels and growth must be at least 1 and depth at least 2; got {channels}, {growth}, {depth}"
            )
        self.slope, self.scale = slope, scale
        self.convs: Any = nn.ModuleList(
            nn.Conv2d(channels + k * growth, growth if k < depth - 1 else channels, 3, padding=1)
            for k in range(depth)
        )

    def _fused_form(self) -> tuple[Any, ...] | None:
        """The widths, slope and scale with which `dense_block` computes this block, or None if it can't."""
        convs = list(self.convs)
        if not (
            isinstance(self.slope, int | float) and isinstance(self.scale, int | float) and self.slope >= 0
        ):
            return None
        widths = dense_widths(convs) if all(fusable_conv(conv, (3, 3)) for conv in convs) else None
        return None if widths is None else (widths, self.slope, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        convs = list(self.convs)
        if self._fused_form() is None or _is_unusual(x):
            # The reference activates in place, which a hook that keeps or wraps a layer's output must not see.
            layers = [conv if is_unobserved(conv) else partial(_copied_output, conv) for conv in convs]
            return reference.dense_block(x, layers, self.slope, self.scale)
        return dense_block(x, [c.weight for c in convs], [c.bias for c in convs], self.slope, self.scale)


def _copied_output(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x).clone()


def _is_unusual(x: Tensor) -> bool:
    """Whether `x` is for the layers only. What is no floating-point tensor gets the op's error instead."""
    return isinstance(x, Tensor) and x.is_floating_point() and not is_ordinary(x)


class RRDB(nn.Module):
    """`x + scale * (three dense blocks in a row)`, from (B, channels, H, W) to the same shape.

    Args:
        channels: The width of the input and the output.
        growth: As in `DenseBlock`.
        depth: As in `DenseBlock`.
        slope: As in `DenseBlock`.
        scale: The residual scale of each dense block, and of the whole.

    Example:
        >>> esrgan_block = RRDB(64, growth=32, depth=5)
    """

    def __init__(
        self, channels: int, growth: int | None = None, depth: int = 4, slope: float = 0.2, scale: float = 0.2
    ) -> None:
        super().__init__()
        self.scale = scale
        self.blocks: Any = nn.Sequential(
            *(DenseBlock(channels, growth, depth, slope, scale) for _ in range(3))
        )

    def _fuses(self) -> bool:
        """Whether `rrdb` computes this module: it takes blocks of one form, and one scale for them and itself."""
        if not fusable(self.blocks, nn.Sequential) or not isinstance(self.scale, int | float):
            return False
        forms = [block._fused_form() if fusable(block, DenseBlock) else None for block in self.blocks]
        first = forms[0] if len(forms) > 1 else None
        return first is not None and first[2] == self.scale and all(form == first for form in forms)

    def forward(self, x: Tensor) -> Tensor:
        if not self._fuses() or _is_unusual(x):
            return x + self.scale * self.blocks(x)
        blocks = list(self.blocks)
        weights = [[conv.weight for conv in block.convs] for block in blocks]
        biases = [[conv.bias for conv in block.convs] for block in blocks]
        return rrdb(x, weights, biases, blocks[0].slope, self.scale)
