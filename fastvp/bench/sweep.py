"""The sweep: shapes, dtypes and layouts drawn from a seed, so that a new seed gives cases that no tuning has seen.

Each kind of case draws its sizes log-uniformly, and draws again until its work lies in a range that two CPU cores
time in about a second. The kinds cover `fastvp.ops`, `fastvp.nn`, `fastvp.patch` and the models.
"""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastvp.bench import hosts
from fastvp.bench import workloads as w
from fastvp.bench.case import Case, Layout, Mode, Workload

#: Draws a whole number between two bounds.
Draw = Callable[[int, int], int]
#: A builder's settings, and their work as a share of the most that the kind may have.
Drawn = tuple[dict[str, Any], float]
#: A case with less than this share of the most work is drawn again.
LEAST_WORK = 0.1
#: Most CPUs emulate 16-bit arithmetic, and PyTorch's convolutions then crawl. Such cases get this share of the work.
NARROW_WORK = {torch.float32: 1.0, torch.bfloat16: 0.05, torch.float16: 0.02}
_LAYOUTS: tuple[Layout, ...] = ("contiguous", "channels-last", "contiguous", "channels-last", "strided")


class Kind(NamedTuple):
    """A builder, how its settings are drawn, the number of cases, and the modes that they may have."""

    builder: Callable[..., Workload]
    settings: Callable[[Draw], Drawn]
    cases: int
    modes: tuple[Mode, ...] = ("backward", "backward", "forward")
    dtypes: tuple[torch.dtype, ...] = (*[torch.float32] * 5, torch.bfloat16, torch.bfloat16, torch.float16)


def _images(draw: Draw, channels: int, side: int = 1080) -> tuple[int, int, int, int]:
    height = draw(7, side)
    return draw(1, 32), channels, height, draw(max(7, height // 2), 2 * height)


def _clips(draw: Draw, channels: int, side: int) -> tuple[int, ...]:
    """(B, T, C, H, W)."""
    batch, *image = _images(draw, channels, side)
    return batch, draw(2, 20), *image


def _volumes(draw: Draw, channels: int) -> tuple[int, ...]:
    """(B, C, T, H, W)."""
    batch, frames, _, *size = _clips(draw, channels, 96)
    return batch, channels, frames, *size


def _pairs(shape: tuple[int, ...]) -> int:
    """The entries of a clip's N x N matrices."""
    return shape[0] * shape[1] * (shape[3] * shape[4]) ** 2


def _motion(draw: Draw) -> Drawn:
    shape = _clips(draw, draw(16, 128), 48)
    return dict(shape=shape), _pairs(shape) / 1e7


def _window(draw: Draw) -> Drawn:
    shape, radius = _clips(draw, draw(8, 64), 270), draw(1, 4)
    return dict(shape=shape, radius=radius), math.prod(shape) * (2 * radius + 1) ** 2 / 5e7


def _compose(draw: Draw) -> Drawn:
    shape, ahead = _clips(draw, draw(8, 1000), 40), draw(1, 4)
    return dict(shape=shape, ahead=ahead), _pairs(shape) * ahead * (shape[2] + math.prod(shape[3:])) / 3e9


def _stream(draw: Draw) -> Drawn:
    shape = _clips(draw, draw(16, 500), 40)
    return dict(shape=shape), _pairs(shape) * (shape[2] + math.prod(shape[3:])) / 5e9


def _resize(draw: Draw) -> Drawn:
    shape = draw(1, 8), draw(1, 5), 1, 2 * draw(3, 20), 2 * draw(3, 24)
    return dict(batch=shape[0], frames=shape[1], grid=shape[3:]), _pairs(shape) / 4e6


def _depthwise(draw: Draw) -> Drawn:
    shape, kernel = _images(draw, draw(3, 512)), 2 * draw(1, 4) + 1
    return dict(shape=shape, kernel=kernel, dilation=draw(1, 3)), math.prod(shape) * kernel / 1e7


def _inception(draw: Draw) -> Drawn:
    shape = _volumes(draw, 8 * draw(3, 64))
    return dict(shape=shape), math.prod(shape) / 6e6


def _dense(draw: Draw) -> Drawn:
    shape = _images(draw, 2 * draw(4, 32))
    return dict(shape=shape, depth=draw(4, 5)), math.prod(shape) * shape[1] / 2e7


def _rrdb(draw: Draw) -> Drawn:
    settings, work = _dense(draw)
    return settings, 3 * work


def _norm_conv(draw: Draw) -> Drawn:
    batch, frames, *image = _clips(draw, draw(4, 24), 48)
    shape = batch, frames, draw(8, 256), *image
    taps, stride = ((3, 3, 3), 1) if draw(1, 4) > 2 else ((3, 3), draw(1, 2))
    return dict(shape=shape, outputs=draw(4, 24), taps=taps, stride=stride), math.prod(shape) / 3e6


def _batch_norm(draw: Draw) -> Drawn:
    shape = _images(draw, draw(3, 256))
    return dict(shape=shape), math.prod(shape) / 8e6


def _group_norm(draw: Draw) -> Drawn:
    groups = draw(1, 8)
    shape = _images(draw, groups * draw(2, 32))
    return dict(shape=shape, groups=groups), math.prod(shape) / 8e6


def _mlp(draw: Draw) -> Drawn:
    rows, width = draw(4, 8000), draw(48, 1500)
    hidden = draw(width, 4 * width)
    return dict(rows=rows, widths=(width, hidden, width)), (rows + 30) * width * hidden / 8e8


def _predictor(draw: Draw) -> Drawn:
    batch, grid, width = draw(1, 32), (draw(4, 24), draw(4, 24)), 4 * draw(2, 6)
    frames = (4, 1) if draw(1, 3) == 1 else (draw(3, 10), draw(2, 3))
    work = batch * sum(frames) * math.prod(grid) ** 2 * width / 3e6
    return dict(batch=batch, grid=grid, width=width, frames=frames), work


def _mixer(draw: Draw) -> Drawn:
    shape = _volumes(draw, 8 * draw(2, 8))
    return dict(shape=shape, expansion=draw(1, 2)), math.prod(shape) * max(200, shape[1] * shape[2]) / 1.5e8


def _features(draw: Draw) -> Drawn:
    shape = _images(draw, 8 * draw(2, 16))
    return dict(shape=shape), math.prod(shape) * max(32, shape[1]) / 3e7


def _separable(draw: Draw) -> Drawn:
    channels, kernel = 8 * draw(2, 32), 2 * draw(1, 3) + 1
    shape = _images(draw, channels) if draw(1, 3) == 1 else _volumes(draw, channels)
    return dict(shape=shape, kernel=kernel), math.prod(shape) * kernel ** (len(shape) - 2) / 6e7


def _model(preset: str, most_pixels: float, **fixed: Any) -> Callable[[Draw], Drawn]:
    def settings(draw: Draw) -> Drawn:
        batch, size = draw(1, 8), (draw(32, 480), draw(32, 720))
        frames = 4 if preset == "mmvp-ucf-mini" else draw(2, 10)  # the U-Net predictor takes four
        drawn = dict(preset=preset, **fixed, in_frames=frames, batch=batch, size=size)
        return drawn, batch * frames * math.prod(size) / most_pixels

    return settings


_MODEL: dict[str, Any] = dict(modes=("step", "step", "forward"), dtypes=(torch.float32,))
KINDS = {
    # Enough Inception layers, all trained in float32, for their median to mean something.
    "inception/layer": Kind(w.inception, _inception, 11, ("backward",), (torch.float32,)),
    "ops/motion": Kind(w.motion_matrices, _motion, 2),
    "ops/window": Kind(w.motion_matrices, _window, 2),
    "ops/compose": Kind(w.compose, _compose, 3),
    "ops/stream": Kind(w.stream_compose, _stream, 1, ("forward",)),
    "ops/resize": Kind(w.resize_matrices, _resize, 1),
    "ops/dwconv": Kind(w.dwconv2d, _depthwise, 4),
    "ops/inception": Kind(w.inception_dwconv3d, _inception, 2),
    "ops/dense": Kind(w.dense_block, _dense, 3),
    "ops/norm_conv": Kind(w.norm_conv, _norm_conv, 3),
    "ops/batch_norm": Kind(w.batch_norm_act, _batch_norm, 2),
    "ops/group_norm": Kind(w.group_norm_silu, _group_norm, 2),
    "ops/mlp": Kind(w.mlp, _mlp, 2),
    "nn/rrdb": Kind(w.rrdb, _rrdb, 1),
    "nn/predictor": Kind(w.predictor, _predictor, 2),
    "nn/pair": Kind(w.depthwise_pair, _features, 1),
    "nn/dami": Kind(w.dami, _mixer, 2),
    "patch/esrgan": Kind(hosts.patched_esrgan, _features, 1),
    "patch/attention": Kind(hosts.patched_attention, _features, 2),
    "patch/separable": Kind(hosts.patched_separable, _separable, 2),
    "mmvp/unet": Kind(w.model, _model("mmvp-ucf-mini", 1.2e5), 2, **_MODEL),
    "mmvp/direct": Kind(
        w.model, _model("mmvp-kth", 4e4, motion_width=16, width=8, out_frames=2), 1, **_MODEL
    ),
    "siam/model": Kind(w.model, _model("siam-taxibj", 3e4, blocks=3), 2, **_MODEL),
}


def _case(name: str, kind: Kind, seed: int) -> Case:
    generator = random.Random(f"{seed} {name}")  # its own, so that a new kind leaves the others as they were

    def draw(least: int, most: int) -> int:
        return int(least * ((most + 1) / least) ** generator.random())

    mode, dtype = generator.choice(kind.modes), generator.choice(kind.dtypes)
    while True:
        settings, work = kind.settings(draw)
        if LEAST_WORK <= work / NARROW_WORK[dtype] <= 1:
            return Case(name, kind.builder, settings, mode, dtype, generator.choice(_LAYOUTS), seed=seed)


def sweep(seed: int) -> list[Case]:
    """The cases that a seed gives. Their names are the same for every seed."""
    return [
        _case(f"sweep/{name}-{number}", kind, seed)
        for name, kind in KINDS.items()
        for number in range(1, kind.cases + 1)
    ]
