"""The workloads: each op, the modules of `fastvp.nn`, and the models. `shape` is that of the first input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastvp.nn
from fastvp import ops
from fastvp.bench.case import Workload
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.presets import PRESETS, create_model
from fastvp.nn.depthwise import INCEPTION_KERNELS
from fastvp.ops.composition.warp import warp as fused_warp

Shape = tuple[int, ...]


class Call(nn.Module):
    """A function of some inputs and then some parameters, as a module."""

    def __init__(self, function: Callable[..., Any], *parameters: Tensor) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(parameters)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, *self.weights)


def _weight(*shape: int) -> Tensor:
    return torch.randn(shape) / math.prod(shape[1:]) ** 0.5


def _logits(*shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-1, 1)


def _layers(op: Callable[..., Tensor], shapes: Sequence[Shape]) -> Call:
    """`op(x, weights, biases)`."""
    weights, biases = [_weight(*shape) for shape in shapes], [_weight(shape[0]) for shape in shapes]
    return Call(lambda x, *p: op(x, list(p[: len(shapes)]), list(p[len(shapes) :])), *weights, *biases)


def _products(shape: Shape, matrices: int) -> float:
    """The FLOPs of multiplying one frame of each clip in (B, T, C, h, w) by that many N x N matrices."""
    batch, _, channels, height, width = shape
    return 2.0 * batch * matrices * channels * (height * width) ** 2


def motion_matrices(shape: Shape, radius: int | None = None) -> Workload:
    return Workload(Call(partial(ops.motion_matrices, radius=radius)), [torch.randn(shape)], (2,))


def compose(shape: Shape, ahead: int = 1) -> Workload:
    batch, frames, _, height, width = shape
    logits = [_logits(batch, count, height * width, height * width) for count in (frames - 1, ahead)]
    products = _products(shape, frames - 1 + ahead)
    return Workload(Call(ops.compose), [torch.randn(shape), *logits], (2,), products=products)


def stream_compose(shape: Shape, features: int = 32) -> Workload:
    """The coarse grid is half the size, and the predicted logits are the last observed ones."""
    batch, frames, channels, height, width = shape
    coarse = (batch, frames, max(1, channels // 8), height // 2, width // 2)
    shapes = [shape, coarse, *((batch, frames, features, *grid[3:]) for grid in (shape, coarse))]
    products = sum(map(_products, shapes, (frames, frames, frames - 1, frames - 1)))
    call = Call(lambda a, b, c, d: ops.stream_compose((a, b), (c, d), lambda past: past[:, -1:]))
    return Workload(call, [torch.randn(each) for each in shapes], (2,) * 4, products=products)


def _grid_sample(images: Tensor, flow: Tensor) -> Tensor:
    height, width = flow.shape[2:]
    rows, columns = (torch.arange(size, device=flow.device, dtype=torch.float32) for size in (height, width))
    x, y = (flow[:, 0] + columns) * (2 / (width - 1)), (flow[:, 1] + rows[:, None]) * (2 / (height - 1))
    return F.grid_sample(images, torch.stack([x, y], -1) - 1, padding_mode="border", align_corners=True)


def warp(shape: Shape, fused: bool = False) -> Workload:
    """The baselines run `F.grid_sample`, which is much faster than the op's reference."""
    flow = 2 * torch.randn(shape[0], 2, *shape[2:])
    return Workload(Call(fused_warp if fused else _grid_sample), [torch.randn(shape), flow], (1, 1))


def resize_matrices(batch: int, frames: int, grid: tuple[int, int]) -> Workload:
    call = Call(lambda logits: ops.resize_matrices(logits, grid, (grid[0] // 2, grid[1] // 2)))
    return Workload(call, [_logits(batch, frames, math.prod(grid), math.prod(grid))])


def dwconv2d(shape: Shape, kernel: int, dilation: int = 1) -> Workload:
    call = _layers(lambda x, w, b: ops.dwconv2d(x, w[0], b[0], dilation), [(shape[1], 1, kernel, kernel)])
    return Workload(call, [torch.randn(shape)], (1,))


def inception_dwconv3d(shape: Shape) -> Workload:
    call = _layers(ops.inception_dwconv3d, [(shape[1] // 8, 1, *kernel) for kernel in INCEPTION_KERNELS])
    return Workload(call, [torch.randn(shape)], (1,))


def dense_block(shape: Shape, depth: int = 4) -> Workload:
    width, growth = shape[1], shape[1] // 2
    shapes = [(growth if k < depth - 1 else width, width + k * growth, 3, 3) for k in range(depth)]
    return Workload(_layers(ops.dense_block, shapes), [torch.randn(shape)], (1,))


def norm_conv(shape: Shape, outputs: int, taps: Shape = (3, 3), stride: int = 1) -> Workload:
    def call(x: Tensor, weight: Tensor, bias: Tensor, norm: Tensor) -> Any:
        options: dict[str, Any] = dict(slope=0.01, stride=stride, time_padding=len(taps) - 2)
        return ops.norm_conv(x, weight, bias, norm, moments=torch.is_grad_enabled(), **options)

    parameters = _weight(outputs, shape[3], *taps), _weight(outputs), torch.randn(3, shape[3])
    return Workload(Call(call, *parameters), [torch.randn(shape)], (3,))


def batch_norm_act(shape: Shape) -> Workload:
    call = Call(
        lambda x, skip, weight, bias: ops.batch_norm_act(x, weight, bias, None, None, True, residual=skip),
        *torch.randn(2, shape[1]),
    )
    return Workload(call, [torch.randn(shape), torch.randn(shape)], (1, 1))


def group_norm_silu(shape: Shape, groups: int = 2) -> Workload:
    call = Call(lambda x, *affine: ops.group_norm_silu(x, groups, *affine), *torch.randn(2, shape[1]))
    return Workload(call, [torch.randn(shape)], (1,))


def mlp(rows: int, widths: Shape) -> Workload:
    call = _layers(ops.mlp, [(outputs, inputs) for inputs, outputs in pairwise(widths)])
    return Workload(call, [torch.randn(rows, widths[0])])


def inception(shape: Shape) -> Workload:
    return Workload(fastvp.nn.InceptionDWConv3d(shape[1]), [torch.randn(shape)], (1,))


def depthwise_pair(shape: Shape) -> Workload:
    """The spatial mixer's 5x5 and dilated 7x7."""
    layers = fastvp.nn.DepthwiseConv2d(shape[1], 5), fastvp.nn.DepthwiseConv2d(shape[1], 7, 3)
    return Workload(nn.Sequential(*layers), [torch.randn(shape)], (1,))


def rrdb(shape: Shape, depth: int = 4) -> Workload:
    return Workload(fastvp.nn.RRDB(shape[1], depth=depth), [torch.randn(shape)], (1,))


def dami(shape: Shape, expansion: int = 1) -> Workload:
    return Workload(fastvp.nn.DaMiBlock(shape[1], shape[2], expansion), [torch.randn(shape)], (1,))


class _OnGrid(nn.Module):
    def __init__(self, predictor: nn.Module, grid: tuple[int, int]) -> None:
        super().__init__()
        self.predictor, self.grid = predictor, grid

    def forward(self, logits: Tensor) -> Tensor:
        return self.predictor(logits, self.grid)


def predictor(
    batch: int, grid: tuple[int, int], width: int = 8, frames: tuple[int, int] = (4, 1)
) -> Workload:
    module = fastvp.nn.MatrixPredictor(width, "unet" if frames == (4, 1) else "direct", *frames)
    return Workload(_OnGrid(module, grid), [_logits(batch, frames[0] - 1, math.prod(grid), math.prod(grid))])


def _mmvp_products(config: MMVPConfig, batch: int, size: Sequence[int]) -> float:
    first, second, third = config.downsample
    patch, c = 2 * first * second, config.width
    coarse = [math.ceil(side / (patch * third)) for side in size]
    sources = {"frames": config.channels * patch**2, "f0": c * (patch // 2) ** 2, "f1": 2 * c * second**2}
    moved = 4 * c + sum(sources[name] for name in config.sources), 8 * c
    grids, past = ([side * third for side in coarse], coarse), config.in_frames - 1
    return sum(
        _products((batch, 1, channels, *grid), past + config.out_frames)
        + _products((batch, 1, features, *grid), past)
        for channels, features, grid in zip(moved, (c, 2 * c), grids, strict=True)
    )


def _drifting(batch: int, frames: int, channels: int, height: int, width: int) -> Tensor:
    """A random texture that moves. In pure noise no match is best, and rounding decides what a tracker finds."""
    texture = torch.rand(batch, channels, height // 4 + 2, width // 4 + 2)
    texture = F.interpolate(texture, (height + frames, width + 2 * frames), mode="bilinear")
    return torch.stack([texture[..., t : t + height, 2 * t : 2 * t + width] for t in range(frames)], 1)


def model(preset: str, batch: int, size: tuple[int, int] | None = None, **overrides: Any) -> Workload:
    """A preset on drifting frames, at its data set's size by default."""
    module = create_model(preset, **overrides)
    for weight in module.parameters():
        if (
            weight.dim() > 1 and not weight.any()
        ):  # a layer that starts at zero would hide the others from the check
            nn.init.normal_(weight, std=0.01)
    config, size = module.config, size or PRESETS[preset].size
    frames = _drifting(batch, config.in_frames, config.channels, *size)
    products = _mmvp_products(config, batch, size) if isinstance(config, MMVPConfig) else None
    return Workload(module, [frames], (2,), frames=True, products=products)


class _Streaming(nn.Module):
    """A stream in its steady state. The first call pushes a whole clip, and each later one pushes one frame."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.stream: Any = None

    def forward(self, clip: Tensor) -> Tensor:
        if self.stream is None:
            self.stream = self.model.stream()
            for frame in clip[:, :-1].unbind(1):
                self.stream.push(frame)
        return self.stream.push(clip[:, -1])


def next_frame(preset: str, size: tuple[int, int], stream: bool = False) -> Workload:
    """One prediction along a video: from a whole window of frames, or from a stream that takes the newest."""
    workload = model(preset, 1, size)
    return replace(workload, module=_Streaming(workload.module)) if stream else workload
