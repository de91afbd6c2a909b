"""Transposed depthwise convolutions, in 2D and 3D."""

from collections.abc import Sequence

from torch import Tensor

from fastvp.csrc.depthwise.groups import Steps
from fastvp.ops.core.checks import check_tensor
from fastvp.ops.core.dispatch import Op
from fastvp.ops.depthwise import reference
from fastvp.ops.depthwise.arguments import check_filter, per_axis
from fastvp.ops.depthwise.stencil import STENCIL, Biases, convolve

TRANSPOSE2D = Op("dwconv_transpose2d", STENCIL, least=2**7)
TRANSPOSE3D = Op("dwconv_transpose3d", STENCIL, least=2**7)

Setting = int | Sequence[int]


def _transposed(
    op: Op,
    axes: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Setting,
    output_padding: Setting,
) -> Tensor:
    check_tensor("x", x, f"BC{axes}")
    check_filter(("weight", "bias"), weight, bias, (x.shape[1], 1, *[f"k{a.lower()}" for a in axes]), x)
    strides = per_axis("stride", stride, len(axes), 1)
    extra = per_axis("output_padding", output_padding, len(axes), 0)
    if any(padding >= step for padding, step in zip(extra, strides, strict=True)):
        raise ValueError(f"output_padding must be smaller than the stride, {strides}; got {extra}")
    taps = list(range(2, weight.dim()))

    def plain(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> Tensor:
        return reference.dwconv_transpose(x, weights[0].flip(taps), biases[0], strides, extra)

    # To the stencil it is a plain convolution with the reversed filter, over x with zeros between its pixels.
    return convolve(op, plain, x, [weight.flip(taps)], [bias], Steps(up=(1, *strides)[-3:]), (0, *extra)[-3:])


def dwconv_transpose2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Setting = 1, output_padding: Setting = 0
) -> Tensor:
    """`F.conv_transpose2d` with one filter a channel, and a padding of half the filter.

    Args:
        x: (B, C, H, W), with any strides.
        weight: (C, 1, kh, kw), with odd sizes.
        bias: (C,), or None.
        stride: One int, or one each for H and W.
        output_padding: Extra outputs at the end of each axis, fewer than the stride. One int, or two.

    Returns:
        (B, C, H', W'), where a size n becomes (n - 1) * stride + 1 + output_padding, in the same order in memory
        as `x`.

    Example:
        >>> fastvp.ops.dwconv_transpose2d(torch.randn(2, 8, 6, 6), torch.randn(8, 1, 5, 5), stride=2).shape
        torch.Size([2, 8, 11, 11])
    """
    return _transposed(TRANSPOSE2D, "HW", x, weight, bias, stride, output_padding)


def dwconv_transpose3d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Setting = 1, output_padding: Setting = 0
) -> Tensor:
    """`F.conv_transpose3d` with one filter a channel, and a padding of half the filter.

    Args:
        x: (B, C, T, H, W), with any strides.
        weight: (C, 1, kt, kh, kw), with odd sizes.
        bias: (C,), or None.
        stride: One int, or one each for T, H and W.
        output_padding: Extra outputs at the end of each axis, fewer than the stride. One int, or three.

    Returns:
        (B, C, T', H', W'), where a size n becomes (n - 1) * stride + 1 + output_padding, in the same order in
        memory as `x`.
    """
    return _transposed(TRANSPOSE3D, "THW", x, weight, bias, stride, output_padding)
