"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

from typing import Any

import torch
from torch import Tensor

from fastvp.ops.core.miniatures import Draw
from fastvp.ops.core.samples import Arguments, Sample
from fastvp.ops.motion.motion_matrices import motion_matrices
from fastvp.ops.motion.resize_matrices import resize_matrices


def _motion_matrices_arguments(
    batch: int = 2, frames: int = 3, channels: int = 5, height: int = 3, width: int = 5, blank: bool = False
) -> Arguments:
    features = torch.randn(batch, frames, channels, height, width)
    if blank:
        features[:, 1, :, 0] = 0
    return {"features": features}


MOTION_MATRICES = Sample(
    op="motion_matrices",
    call=motion_matrices,
    arguments=_motion_matrices_arguments,
    variants={
        "one_patch": {"height": 1, "width": 1},
        "one_frame": {"frames": 1},
        "several_tiles": {"batch": 1, "frames": 2, "channels": 33, "height": 6, "width": 7},
        "zero_patches": {"blank": True},
        "wide": {"batch": 1, "channels": 257},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "frames": 2, "channels": 2, "height": 1, "width": 2},
    declines={"triton": ("wide",)},
    typical=dict(channels=32, height=16, width=16),
    innermost={"features": 2},
)


def _resize_matrices_arguments(
    batch: int = 2, frames: int = 3, grid: tuple[int, int] = (5, 7), size: tuple[int, int] = (3, 4)
) -> Arguments:
    patches = grid[0] * grid[1]
    return {"logits": torch.randn(batch, frames, patches, patches), "grid": grid, "size": size}


RESIZE_MATRICES = Sample(
    op="resize_matrices",
    call=resize_matrices,
    arguments=_resize_matrices_arguments,
    variants={
        "halved": {"grid": (6, 4), "size": (3, 2)},
        "enlarged": {"grid": (2, 3), "size": (5, 4)},
        "same": {"size": (5, 7)},
        "from_one": {"grid": (1, 1)},
        "to_one": {"size": (1, 1)},
        "empty": {"batch": 0},
    },
    delicate=("halved",),
    many={"batch": 65_537, "frames": 1, "grid": (1, 2), "size": (1, 1)},
    typical=dict(grid=(8, 8), size=(4, 4)),
)


def _window_arguments(radius: int = 1, **settings: Any) -> Arguments:
    return _motion_matrices_arguments(**settings) | {"radius": radius}


WINDOW_MATRICES = Sample(
    op="window_matrices",
    call=motion_matrices,
    arguments=_window_arguments,
    variants={
        "one_patch": {"height": 1, "width": 1},
        "one_frame": {"frames": 1},
        "radius_0": {"radius": 0},
        "window_past_the_grid": {"batch": 1, "radius": 5, "height": 2},
        "several_tiles": {"batch": 1, "frames": 2, "channels": 17, "height": 2, "width": 19, "radius": 2},
        "zero_patches": {"blank": True},
        "wide": {"batch": 1, "channels": 257},
        "far": {"batch": 1, "frames": 2, "width": 12, "radius": 9},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "frames": 2, "channels": 2, "height": 1, "width": 2},
    declines={"triton": ("wide", "far")},
    typical=dict(channels=16, height=16, width=16, radius=3),
    innermost={"features": 2},
)


SAMPLES = [MOTION_MATRICES, WINDOW_MATRICES, RESIZE_MATRICES]


def _window_backward(draw: Draw, grad: Tensor, features: Tensor, radius: int) -> Any:
    features = draw(features, "b..ss")
    batch, frames, _, height, width = features.shape
    return draw(grad, shape=(batch, frames - 1, height * width)), features, radius


MINIATURES = {
    "motion_rows": lambda draw, earlier, later: (draw(earlier, "b.s"), draw(later, "b.s")),
    "motion_matrices": lambda draw, patches: (draw(patches, "b.s"),),
    "motion_matrices_backward": lambda draw, grad, patches: (draw(grad, "b.ss"), draw(patches, "b.s")),
    "window_matrices": lambda draw, features, radius: (draw(features, "b..ss"), radius),
    "window_matrices_backward": _window_backward,
}
