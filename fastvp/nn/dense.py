"""Dense blocks as modules."""

from typing import Any

from torch import Tensor, nn

from fastvp.nn.fusion import is_plain
from fastvp.ops.conv3x3 import reference
from fastvp.ops.conv3x3.dense_block import dense_block, rrdb


class DenseBlock(nn.Module):
    """`depth` 3x3 convolutions, each over the input and all earlier outputs, and a scaled residual.

    MMVP's block has depth 4 and ESRGAN's 5. The growth width is half the channels unless given.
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

    def fusable(self) -> bool:
        return all(is_plain(conv, nn.Conv2d) for conv in self.convs)

    def forward(self, x: Tensor) -> Tensor:
        if not self.fusable():
            return reference.dense_block(x, list(self.convs), self.slope, self.scale)
        return dense_block(
            x, [c.weight for c in self.convs], [c.bias for c in self.convs], self.slope, self.scale
        )


class RRDB(nn.Module):
    """`x + scale * (three dense blocks in a row)`. ESRGAN's is `RRDB(64, growth=32, depth=5)`."""

    def __init__(
        self, channels: int, growth: int | None = None, depth: int = 4, slope: float = 0.2, scale: float = 0.2
    ) -> None:
        super().__init__()
        self.slope, self.scale = slope, scale
        self.blocks: Any = nn.Sequential(
            *(DenseBlock(channels, growth, depth, slope, scale) for _ in range(3))
        )

    def forward(self, x: Tensor) -> Tensor:
        blocks = list(self.blocks)
        if not all(is_plain(block, DenseBlock) and block.fusable() for block in blocks):
            return x + self.scale * self.blocks(x)
        weights = [[conv.weight for conv in block.convs] for block in blocks]
        biases = [[conv.bias for conv in block.convs] for block in blocks]
        return rrdb(x, weights, biases, self.slope, self.scale)
