"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

import torch

from fastvp.ops.core.samples import Arguments, Sample
from fastvp.ops.depthwise.dwconv2d import dwconv2d
from fastvp.ops.depthwise.inception_dwconv3d import inception_dwconv3d


def _dwconv2d_arguments(
    batch: int = 2,
    channels: int = 19,
    size: tuple[int, ...] = (7, 9),
    kernel: tuple[int, int] = (3, 5),
    dilation: int = 1,
    bias: bool = True,
) -> Arguments:
    return dict(
        x=torch.randn(batch, channels, *size),
        weight=torch.randn(channels, 1, *kernel),
        bias=torch.randn(channels) if bias else None,
        dilation=dilation,
    )


DWCONV2D = Sample(
    op="dwconv2d",
    call=dwconv2d,
    arguments=_dwconv2d_arguments,
    variants={
        "one": dict(batch=1, channels=1, size=(1, 1)),
        "short": dict(size=(2, 3), kernel=(7, 7)),
        "dilated": dict(size=(16, 16), kernel=(7, 7), dilation=3),
        "dilated past the edge": dict(dilation=10),
        "long": dict(batch=1, channels=70, size=(70, 37), kernel=(1, 11), bias=False),
        "wide filter": dict(channels=3, size=(9, 20), kernel=(13, 21)),
        "frames": dict(size=(3, 5, 6), dilation=2),
        "empty": dict(batch=0),
    },
    many=dict(batch=65_537, channels=1, size=(1, 2), kernel=(1, 3)),
    parameters=("weight", "bias"),
    typical=dict(channels=64, size=(16, 16), kernel=(7, 7), dilation=3),
    innermost={"x": 1},
)


def _inception_dwconv3d_arguments(
    batch: int = 2,
    kept: int = 5,
    groups: tuple[int, ...] = (3, 2, 17, 4),
    size: tuple[int, int, int] = (3, 5, 7),
    kernels: tuple[tuple[int, int, int], ...] = ((3, 3, 3), (11, 1, 1), (1, 11, 1), (1, 1, 11)),
    bias: bool = True,
) -> Arguments:
    return dict(
        x=torch.randn(batch, kept + sum(groups), *size),
        weights=[torch.randn(count, 1, *kernel) for count, kernel in zip(groups, kernels, strict=True)],
        biases=[torch.randn(count) for count in groups] if bias else None,
    )


INCEPTION_DWCONV3D = Sample(
    op="inception_dwconv3d",
    call=inception_dwconv3d,
    arguments=_inception_dwconv3d_arguments,
    variants={
        "one": dict(batch=1, kept=1, groups=(1, 1, 1, 1), size=(1, 1, 1)),
        "long": dict(batch=1, groups=(2, 2, 2, 2), size=(35, 13, 18), bias=False),
        "nothing kept": dict(kept=0, groups=(9,), kernels=((5, 3, 9),)),
        "pointwise": dict(groups=(2,), kernels=((1, 1, 1),)),
        "empty": dict(batch=0),
    },
    many=dict(batch=65_537, kept=1, groups=(1,), size=(2, 1, 1), kernels=((3, 1, 1),)),
    parameters=("weights", "biases"),
    typical=dict(batch=1, kept=64, groups=(16, 16, 16, 16), size=(4, 8, 8)),
    innermost={"x": 1},
)


SAMPLES = [DWCONV2D, INCEPTION_DWCONV3D]
