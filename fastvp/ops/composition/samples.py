"""Seeded calls of this family's ops. `fastvp.ops.core.samples` has the format."""

from typing import Any

import torch
from torch import Tensor

from fastvp.ops.composition import torch_path
from fastvp.ops.composition.compose import compose
from fastvp.ops.composition.stream_compose import stream_compose
from fastvp.ops.composition.warp import warp
from fastvp.ops.core.miniatures import Draw
from fastvp.ops.core.registration import OPERATORS
from fastvp.ops.core.samples import Arguments, Sample


def _compose_arguments(
    batch: int = 2,
    frames: int = 3,
    ahead: int = 2,
    channels: int = 5,
    height: int = 3,
    width: int = 5,
    spread: float = 1.0,
    oldest_only: bool = False,
) -> Arguments:
    patches = height * width
    sources = torch.randn(batch, frames, channels, height, width)
    if oldest_only:
        sources[:, 1:] = 0
    return {
        "sources": sources,
        "past": torch.randn(batch, frames - 1, patches, patches) * spread,
        "future": torch.randn(batch, ahead, patches, patches) * spread,
    }


COMPOSE = Sample(
    op="compose",
    call=compose,
    arguments=_compose_arguments,
    variants={
        "one_frame": {"frames": 1, "ahead": 1},
        "one_channel": {"channels": 1, "height": 1, "width": 2},
        "several_tiles": {"batch": 1, "frames": 2, "channels": 67, "height": 7, "width": 10},
        "oldest_only": {"oldest_only": True},
        "sharp": {"spread": 6.0},
        "empty": {"batch": 0},
    },
    delicate=("oldest_only",),
    many={"batch": 65_537, "frames": 2, "ahead": 1, "channels": 1, "height": 1, "width": 2},
    typical=dict(channels=64, height=16, width=16),
    innermost={"sources": 2},
)


def predict(past: Tensor) -> Tensor:
    """Two future frames, from each row alone."""
    return torch.stack([2 * past.sum(1), past.sum(1).roll(1, -1)], 1)


def _stream_compose_arguments(
    batch: int = 2,
    frames: int = 2,
    fine: tuple[int, int] = (3, 3),
    coarse: tuple[int, int] = (2, 1),
    rows: int | None = 6,
) -> Arguments:
    return {
        "sources": [torch.randn(batch, frames, 3, *fine), torch.randn(batch, frames, 5, *coarse)],
        "features": [torch.randn(batch, frames, 5, *fine), torch.randn(batch, frames, 3, *coarse)],
        "predict": predict,
        "rows": rows,
    }


STREAM_COMPOSE = Sample(
    op="stream_compose",
    call=stream_compose,
    arguments=_stream_compose_arguments,
    variants={
        "one_frame": {"frames": 1},
        "one_patch": {"fine": (1, 1), "coarse": (1, 1)},
        "three_frames": {"frames": 3},
        "default_rows": {"rows": None},
        "part_of_a_grid_row": {"batch": 1, "fine": (6, 3), "coarse": (3, 2), "rows": 2},
        "empty": {"batch": 0},
    },
    many={"batch": 65_537, "fine": (1, 2), "coarse": (1, 1), "rows": 1},
    differentiable=False,
    typical=dict(frames=3, fine=(8, 8), coarse=(4, 4), rows=32),
    innermost={"sources": 2, "features": 2},
)


def _warp_arguments(
    batch: int = 2,
    channels: int = 3,
    height: int = 5,
    width: int = 7,
    reach: float = 2,
    mode: str = "bilinear",
) -> Arguments:
    flow = reach * torch.randn(batch, 2, height, width)
    flow = flow.floor() + 0.1 + 0.8 * flow.frac().abs()  # the gradient jumps at whole pixels
    return {"images": torch.randn(batch, channels, height, width), "flow": flow, "mode": mode}


WARP = Sample(
    op="warp",
    call=warp,
    arguments=_warp_arguments,
    variants={
        "bicubic": {"mode": "bicubic"},
        "one_row": {"height": 1, "mode": "bicubic"},
        "far_outside": {"reach": 8},
        "several_tiles": {"batch": 1, "channels": 1, "width": 53, "reach": 0, "mode": "bicubic"},
        "empty": {"batch": 0},
    },
    delicate=("bicubic",),
    many={"batch": 65_537, "channels": 1, "height": 1, "width": 2},
    typical=dict(height=32, width=32, mode="bicubic"),
)


SAMPLES = [COMPOSE, STREAM_COMPOSE, WARP]


def _logits(draw: Draw, like: Tensor) -> Tensor:
    return draw(like, "b.ss", scale=2)


def _compose(draw: Draw, sources: Tensor, past: Tensor, future: Tensor) -> Any:
    return draw(sources, "b.s"), _logits(draw, past), _logits(draw, future)


def _compose_backward(
    draw: Draw, grad: Tensor, past: Tensor, future: Tensor, _: Tensor, states: Tensor, *__: Any
) -> Any:
    """Backward relies on identities between the saved tensors, so they come from a real forward pass."""
    sources, past, future = _compose(draw, states, past, future)
    return draw(grad, "b.s"), past, future, *OPERATORS["compose"].body(sources, past, future, torch_path)


def _absorb_rows(
    draw: Draw,
    moved: Tensor,
    moved_mass: Tensor,
    statistics: Tensor,
    logits: Tensor,
    state: Tensor,
    mass: Tensor,
) -> Any:
    # Small sums so far, so that what the rows add is not lost beside them.
    sums = (
        draw(moved, "b.s", 1 / 64),
        draw(moved_mass, "b.s", 1 / 64, True),
        draw(statistics, "b", positive=True),
    )
    return *sums, _logits(draw, logits), draw(state, "b.s"), draw(mass, "b.s", positive=True)


def _warp(draw: Draw, *args: Any) -> Any:
    """For both passes, whose arguments are images and then the number of taps."""
    return *(draw(x, "b.ss", scale=2) for x in args[:-1]), args[-1]


MINIATURES = {
    "compose": _compose,
    "compose_backward": _compose_backward,
    "absorb_rows": _absorb_rows,
    "warp": _warp,
    "warp_flow_gradient": _warp,
}
