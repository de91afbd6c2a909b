"""A 2D depthwise convolution, dilated or not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastvp.ops.core.checks import check_tensor
from fastvp.ops.core.dispatch import Op
from fastvp.ops.depthwise import reference
from fastvp.ops.depthwise.stencil import STENCIL, Biases, check_filter, run_stencil


def _slower_in_2d(
    implementation: str, x: Tensor, weights: Sequence[Tensor], biases: Biases, dilation: int
) -> str | None:
    """PyTorch has a good kernel for plain images. Frames of a clip cost it copies, and dilation a slow path."""
    if not x.is_cpu or x.dim() == 5 or dilation > 1:
        return None
    taps = weights[0].shape[2] * weights[0].shape[3]
    if x.shape[1] == 1 and taps <= 9:
        return "one channel leaves most of the stencil's vectors idle"
    if x.numel() > 2**22:  # PyTorch's outputs then come on fresh small pages
        return None
    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, *weights, *biases)
    )
    if x.is_contiguous(memory_format=torch.channels_last) and (taps <= 9 or not trains):
        return "oneDNN filters small channels-last images in place, where the stencil packs them"
    if x.shape[3] <= 8 and not trains:
        return "oneDNN is faster at inference on images this narrow"
    return None


DWCONV2D = Op("dwconv2d", STENCIL, slower=_slower_in_2d, least=2**9)


def dwconv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, dilation: int = 1) -> Tensor:
    """`F.conv2d(x, weight, bias, padding="same", dilation=dilation, groups=C)`.

    `x` is (B, C, H, W), or (B, C, T, H, W) to filter each frame, with any strides. `weight` is (C, 1, kh, kw)
    with odd sizes, and `bias` is (C,).
    """
    clip = isinstance(x, Tensor) and x.dim() == 5
    check_tensor("x", x, "BCTHW" if clip else "BCHW")
    check_filter(("weight", "bias"), weight, bias, (x.shape[1], 1, "kh", "kw"), x)
    if not isinstance(dilation, int | torch.SymInt):
        raise TypeError(f"dilation must be an int; got {type(dilation).__name__}")
    if dilation < 1:
        raise ValueError(f"dilation must be at least 1; got {dilation}")
    backend = DWCONV2D.choose(x, [weight], [bias], dilation)
    if backend == "reference":
        return reference.dwconv2d(x, weight, bias, dilation)
    return run_stencil(x, [weight], [bias], dilation, backend)
