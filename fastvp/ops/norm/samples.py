"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

import torch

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
