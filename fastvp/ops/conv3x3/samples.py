"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastvp.ops.conv3x3 import reference
from fastvp.ops.conv3x3.dense_block import dense_block, rrdb
from fastvp.ops.conv3x3.norm_conv import norm_conv
from fastvp.ops.core.miniatures import Draw
from fastvp.ops.core.samples import Arguments, Sample


def _call(x: Tensor, weights: list[Tensor], biases: Any, blocks: int | None, slope: float) -> Tensor:
    if blocks is None:
        return dense_block(x, weights, biases, slope)
    depth = len(weights) // blocks
    split = [slice(b * depth, (b + 1) * depth) for b in range(blocks)]
    return rrdb(x, [weights[s] for s in split], biases and [biases[s] for s in split], slope)


def _dense_block_arguments(
    batch: int = 2,
    width: int = 3,
    growth: int = 4,
    size: tuple[int, int] = (3, 5),
    depth: int = 2,
    blocks: int | None = None,
    bias: bool = True,
    slope: float = 0.2,
) -> Arguments:
    shapes = [(growth if k < depth - 1 else width, width + k * growth) for k in range(depth)] * (blocks or 1)
    x = torch.randn(batch, width, *size)
    weights = [torch.randn(o, i, 3, 3) / (3 * i) ** 0.5 for o, i in shapes]
    biases = [torch.randn(o) for o, _ in shapes]

    def clear_of_zero(k: int, stacked: Tensor) -> Tensor:
        """Move zero into a gap between the outputs: if rounding flips a sign, the gradient jumps."""
        y = F.conv2d(stacked, weights[k], biases[k], padding=1)
        ordered = y.transpose(0, 1).flatten(1).sort().values[:, 3:-3]
        gap = ordered.diff().argmax(1, keepdim=True)
        biases[k] -= (ordered.gather(1, gap) + ordered.gather(1, gap + 1))[:, 0] / 2
        return F.conv2d(stacked, weights[k], biases[k], padding=1)

    y = x
    for start in range(0, len(shapes), depth) if x[:, 0].numel() > 8 else ():
        convolutions = [partial(clear_of_zero, start + k) for k in range(depth)]
        y = reference.dense_block(y, convolutions, slope, 0.2)
    return dict(x=x, weights=weights, biases=biases if bias else None, blocks=blocks, slope=slope)


DENSE_BLOCK = Sample(
    op="dense_block",
    call=_call,
    arguments=_dense_block_arguments,
    variants={
        "empty": dict(batch=0),
        "one": dict(batch=1, width=1, growth=1, size=(1, 1)),
        "rrdb": dict(blocks=3, depth=3),
        # Enough channels that a bias gradient's error is a statistic and not one rounding's luck.
        "wide-rrdb": dict(blocks=2, width=24, growth=24),
        "one-block-rrdb": dict(blocks=1),
        "esrgan": dict(depth=5, bias=False, slope=0.0),
        "tiles": dict(batch=1, size=(9, 35)),
        "packed-rows": dict(batch=3, size=(13, 19)),
        "wide": dict(batch=1, width=18, growth=9),
    },
    many=dict(batch=65_537, width=1, growth=1, size=(1, 2)),
    parameters=("weights", "biases"),
    delicate=("wide-rrdb",),
    typical=dict(width=32, growth=16, size=(16, 16), depth=4),
    innermost={"x": 1},
)


def _norm_conv_arguments(
    shape: tuple[int, ...] = (2, 1, 1, 3, 5, 7),
    outputs: int = 2,
    taps: tuple[int, ...] = (3, 3),
    bias: bool = True,
    norm: bool = True,
    residual: tuple[int, ...] | None = None,
    moments: bool = True,
    **options: Any,
) -> Arguments:
    return dict(
        x=torch.randn(shape),
        weight=torch.randn(outputs, shape[3], *taps) / 3,
        bias=torch.randn(outputs) if bias else None,
        norm=torch.randn(3, shape[3]) if norm else None,
        residual=residual and torch.randn(residual),
        moments=moments,
        **{"slope": 0.1, **options},
    )


NORM_CONV = Sample(
    op="norm_conv",
    call=norm_conv,
    arguments=_norm_conv_arguments,
    variants={
        "empty": dict(shape=(0, 1, 1, 3, 5, 7), moments=False),
        "one": dict(shape=(1, 1, 1, 1, 1, 1), outputs=1, moments=False),
        "bare": dict(bias=False, norm=False, moments=False, slope=1.0),
        "activation-only": dict(norm=False),
        "stride": dict(shape=(2, 1, 1, 3, 7, 19), stride=2),
        "stride-even": dict(shape=(1, 1, 1, 2, 6, 32), stride=2),
        "stride-narrow": dict(shape=(4, 1, 1, 2, 3, 1), stride=2),
        "upsample-odd": dict(shape=(1, 1, 2, 3, 3, 10), size=(5, 19), residual=(1, 1, 2, 2, 5, 19)),
        "upsample-even": dict(shape=(1, 1, 1, 3, 3, 4), size=(6, 8)),
        "upsample-stride": dict(size=(9, 14), stride=2),
        "time": dict(shape=(2, 2, 2, 2, 3, 3), taps=(3, 3, 3), time_padding=1),
        "time-unpadded": dict(shape=(2, 4, 2, 2, 2, 3), taps=(3, 3, 3)),
        "tiles": dict(shape=(1, 1, 1, 2, 6, 210)),
        "wide": dict(shape=(1, 1, 1, 9, 3, 4), outputs=17),
    },
    many=dict(shape=(1, 1, 65_537, 1, 1, 2), outputs=1),
    parameters=("weight", "bias", "norm"),
    delicate=("time", "upsample-odd"),
    typical=dict(shape=(1, 3, 16, 8, 8, 8), outputs=8),
    innermost={"x": 3},
)


SAMPLES = [DENSE_BLOCK, NORM_CONV]


def _small_parameters(draw: Draw, parameters: Tensor, width: int, growth: int, depth: int) -> Tensor:
    return draw(parameters, scale=(9 * (width + growth * (depth - 1))) ** -0.5)


#: The scale of a miniature dense block. At the usual 0.2, twice over, a wrong layer would hide in the rounding.
_LOUD = 0.75


def _dense_blocks(draw: Draw, x: Tensor, parameters: Tensor, keep: bool, *settings: Any) -> tuple[Any, ...]:
    small = _small_parameters(draw, parameters, x.shape[1], *settings[:2])
    return draw(x, "b.ss"), small, True, *settings[:4], _LOUD, settings[5]


def _dense_blocks_backward(
    draw: Draw, grad: Tensor, buffers: Tensor, parameters: Tensor, trained: bool, *settings: Any
) -> tuple[Any, ...]:
    small = _small_parameters(draw, parameters, grad.shape[1], *settings[:2])
    return draw(grad, "b.ss"), draw(buffers, ".b..ss"), small, trained, *settings[:4], _LOUD, settings[5]


def _small_layer(draw: Draw, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return draw(x, "b.s"), draw(weight, scale=weight.shape[1:].numel() ** -0.5)


def _norm_conv(draw: Draw, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    bias, norm, residual, gamma, beta, *settings = rest
    others = draw(bias), draw(norm), draw(residual, "b.s"), draw(gamma), draw(beta)
    return *_small_layer(draw, x, weight), *others, *settings


def _norm_conv_backward(draw: Draw, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    norm, y, moments, gamma, grad_moments, grad_next_norm, *settings = rest
    grad = draw(grad, "b.s")
    # The moments' gradients are shared among the pixels. This size makes a pixel's share as large as its own.
    shared = [
        draw(each, scale=max(1, grad.numel() // grad.shape[3]) / 4) for each in (grad_moments, grad_next_norm)
    ]
    saved = draw(norm), draw(y, "b.s"), draw(moments, positive=True), draw(gamma)
    return grad, *_small_layer(draw, x, weight), *saved, *shared, *settings


MINIATURES = {
    "dense_blocks": _dense_blocks,
    "dense_blocks_backward": _dense_blocks_backward,
    "norm_conv": _norm_conv,
    "norm_conv_backward": _norm_conv_backward,
}
