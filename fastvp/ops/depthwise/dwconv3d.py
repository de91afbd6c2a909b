"""A 3D depthwise convolution, with any stride."""

from collections.abc import Sequence

from torch import Tensor

from fastvp.csrc.depthwise.groups import Steps
from fastvp.ops.core.checks import check_tensor
from fastvp.ops.core.dispatch import Op
from fastvp.ops.depthwise import reference
from fastvp.ops.depthwise.arguments import check_filter, per_axis
from fastvp.ops.depthwise.stencil import STENCIL, Biases, convolve

DWCONV3D = Op("dwconv3d", STENCIL, least=2**9)


def dwconv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int | Sequence[int] = 1
) -> Tensor:
    """`F.conv3d` with one filter a channel, and zero padding of half the filter on each side.

    Args:
        x: (B, C, T, H, W), with any strides.
        weight: (C, 1, kt, kh, kw), with odd sizes.
        bias: (C,), or None.
        stride: One int, or one each for T, H and W.

    Returns:
        `x`'s shape with T, H and W divided by the stride and rounded up, in the same order in memory as `x`.

    Example:
        >>> fastvp.ops.dwconv3d(torch.randn(1, 8, 4, 9, 9), torch.randn(8, 1, 3, 3, 3), stride=(1, 2, 2)).shape
        torch.Size([1, 8, 4, 5, 5])
    """
    check_tensor("x", x, "BCTHW")
    check_filter(("weight", "bias"), weight, bias, (x.shape[1], 1, "kt", "kh", "kw"), x)
    strides = per_axis("stride", stride, 3, 1)

    def plain(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> Tensor:
        return reference.dwconv3d(x, weights[0], biases[0], strides)

    return convolve(DWCONV3D, plain, x, [weight], [bias], Steps(down=strides))
