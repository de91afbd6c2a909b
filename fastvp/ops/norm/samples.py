"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

from typing import Any

import torch
from torch import Tensor

from fastvp.ops.core.miniatures import Draw
from fastvp.ops.core.samples import Arguments, Sample
from fastvp.ops.norm.batch_norm_act import batch_norm_act
from fastvp.ops.norm.group_norm_silu import group_norm_silu


def _batch_norm_act_arguments(
    shape: tuple[int, ...] = (3, 19, 5, 7),
    training: bool = True,
    slope: float = 0.2,
    residual: bool = True,
    affine: bool = True,
    tracked: bool = True,
) -> Arguments:
    channels = shape[1]
    return {
        "x": 2 * torch.randn(shape) + 1,
        "weight": torch.randn(channels) if affine else None,
        "bias": torch.randn(channels) if affine else None,
        "running_mean": torch.randn(channels) if tracked else None,
        "running_var": torch.rand(channels) + 0.5 if tracked else None,
        "training": training,
        "momentum": 0.3,
        "eps": 1e-3,
        "slope": slope,
        "residual": torch.randn(shape) if residual else None,
    }


BATCH_NORM_ACT = Sample(
    op="batch_norm_act",
    call=batch_norm_act,
    arguments=_batch_norm_act_arguments,
    variants={
        "eval": {"training": False},
        "bare": {"slope": 1.0, "residual": False, "affine": False, "tracked": False},
        "rows": {"shape": (5, 1), "slope": 0.0},
        "chunks": {"shape": (1, 70, 3, 5, 9), "slope": 0.0},
        "empty": {"shape": (0, 4, 3, 3)},
    },
    many={"shape": (65_537, 2, 1, 1)},
    parameters=("weight", "bias"),
    buffers=("running_mean", "running_var"),
    typical=dict(shape=(4, 64, 8, 8)),
    innermost={"x": 1, "residual": 1},
)


def _group_norm_silu_arguments(
    batch: int = 2,
    channels: int = 6,
    height: int = 3,
    width: int = 5,
    groups: int = 2,
    upscale: int = 2,
    extras: bool = True,
) -> Arguments:
    return {
        "x": 2 * torch.randn(batch, channels * upscale**2, height, width) + 1,
        "groups": groups,
        "weight": torch.randn(channels),
        "bias": torch.randn(channels),
        "eps": 1e-3,
        "shift": torch.randn(channels * upscale**2) if extras else None,
        "upscale": upscale,
        "residual": torch.randn(batch, channels, height * upscale, width * upscale) if extras else None,
    }


GROUP_NORM_SILU = Sample(
    op="group_norm_silu",
    call=group_norm_silu,
    arguments=_group_norm_silu_arguments,
    variants={
        "bare": {"upscale": 1, "extras": False, "groups": 6},
        "pixel": {"height": 1, "width": 1, "groups": 1, "upscale": 3},
        "chunks": {"batch": 1, "channels": 18, "height": 7, "width": 11, "groups": 3},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "channels": 4, "height": 1, "width": 2, "groups": 1, "upscale": 1},
    parameters=("weight", "bias", "shift"),
    typical=dict(batch=4, channels=64, height=8, width=8, upscale=1),
    innermost={"x": 1, "residual": 1},
)


SAMPLES = [BATCH_NORM_ACT, GROUP_NORM_SILU]


def _images(draw: Draw, x: Tensor | None) -> Any:
    """Channels last. Bare rows are cut as space is, to leave enough for a variance."""
    return None if x is None else draw(x, "b" * (x.dim() > 2) + "s" * max(x.dim() - 2, 1))


def _upscaled(draw: Draw, like: Tensor | None, x: Tensor, upscale: int) -> Tensor | None:
    """Shaped as the result for x."""
    return draw(like, shape=(len(x), x.shape[1] * upscale, x.shape[2] * upscale))


def _batch_norm(
    draw: Draw, x: Tensor, weight: Tensor, bias: Tensor, residual: Any, mean: Any, var: Any, *rest: Any
) -> Any:
    vectors = draw(weight), draw(bias)
    return _images(draw, x), *vectors, _images(draw, residual), draw(mean), draw(var, positive=True), *rest


def _batch_norm_backward(
    draw: Draw, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, *rest: Any
) -> Any:
    return (
        _images(draw, grad),
        _images(draw, x),
        draw(weight),
        draw(bias),
        draw(moments, positive=True),
        *rest,
    )


def _group_norm(
    draw: Draw, x: Tensor, weight: Tensor, bias: Tensor, shift: Tensor, residual: Any, *rest: Any
) -> Any:
    x = _images(draw, x)
    return x, draw(weight), draw(bias), draw(shift), _upscaled(draw, residual, x, rest[-1]), *rest


def _group_norm_backward(
    draw: Draw,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor,
    offset: Tensor,
    *rest: Any,
) -> Any:
    x, statistics = _images(draw, x), (draw(moments, ".b", positive=True), draw(offset, "b"))
    return _upscaled(draw, grad, x, rest[-1]), x, draw(weight), draw(bias), *statistics, *rest


MINIATURES = {
    "batch_norm_act": _batch_norm,
    "batch_norm_act_backward": _batch_norm_backward,
    "group_norm_silu": _group_norm,
    "group_norm_silu_backward": _group_norm_backward,
}
