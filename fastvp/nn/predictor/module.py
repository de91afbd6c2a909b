"""MMVP's matrix predictor. Every row of a motion matrix is an image, and the rows are its batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastvp.nn.fusion import is_plain
from fastvp.nn.norm import norm_act
from fastvp.nn.predictor.layers import (
    SLOPE,
    Feature,
    Layer,
    eager_layer,
    eager_stem,
    lazy_layer,
    recomputed_layers,
)
from fastvp.ops.conv3x3.norm_conv import fuses
from fastvp.ops.core.checks import check_tensor, compute_dtype


class PredictorLayers(NamedTuple):
    """A predictor's modules by their roles, whoever owns them."""

    stem: Layer
    pre1: Layer
    pre2: Layer
    down1: Layer
    time1: Layer
    translate: Layer | None  # the direct form's 1x1 convolution, whose norm follows its activation
    down2: Layer
    time2: Layer
    up1: Layer
    up2: Layer
    head: Layer


def _time_maximum(x: Feature) -> Feature:
    """The maximum over time. A pending function rises or falls with the sign of its scale, so it can wait."""
    best, *others = x.data.unbind(1)
    for other in others:
        gain = other.detach() - best.detach()
        best = torch.where(
            gain > 0 if x.norm is None else gain * x.norm[1, :, None, None].sign() > 0, other, best
        )
    return x._replace(data=best.unsqueeze(1))


def _translate(layer: Layer, x: Feature) -> Feature:
    """Stack the frames on the channels, map them to the future's, and unstack."""
    clips, _, rows, channels, height, width = x.data.shape
    if x.data.stride(3) == 1:
        stacked = x.value().permute(0, 2, 4, 5, 1, 3).flatten(4).flatten(0, 1).movedim(-1, 1)
    else:
        stacked = x.value().transpose(1, 2).flatten(2, 3).flatten(0, 1)
    y = F.leaky_relu(layer.conv(stacked), layer.slope)
    if layer.norm is not None:
        y = norm_act(y, layer.norm, 1.0)
    y = y.view(clips, rows, y.shape[1] // channels, channels, height, width).transpose(1, 2)
    return Feature(y.movedim(3, -1).contiguous().movedim(-1, 3) if x.data.stride(3) == 1 else y)


def predict_rows(
    layers: PredictorLayers, logits: Tensor, grid: tuple[int, int], recompute: bool = False
) -> Tensor:
    """Rows of the past logits (B, T - 1, R, N) to the same rows of the future's (B, T', R, N)."""
    clips, _, rows, _ = logits.shape
    x = logits.to(compute_dtype(logits)).unflatten(3, (1, *grid))
    fusable = all(layer.fusable() for layer in layers if layer is not None)
    recompute = recompute and fusable and torch.is_grad_enabled()
    width = layers.stem.conv.out_channels
    out_frames = 1 if layers.translate is None else layers.translate.conv.out_channels // width
    lazy = recompute or (fusable and fuses(x, width, out_frames))
    run = lazy_layer if lazy else eager_layer

    if recompute:
        a = recomputed_layers([layers.stem, layers.pre1, layers.pre2, layers.down1], x)
    else:
        if lazy:
            a = run(layers.pre1, run(layers.stem, Feature(x)))
        else:
            a = eager_stem(layers.stem, layers.pre1, Feature(x.transpose(1, 2).flatten(0, 1).unsqueeze(2)))
        a = run(layers.down1, run(layers.pre2, a))
    a = run(layers.time1, a)
    if layers.translate is None:
        skip = _time_maximum(a)
    else:
        skip = a = _translate(layers.translate, a)
    y = run(layers.time2, run(layers.down2, a))
    y = run(layers.up1, y, (skip.data.shape[4], skip.data.shape[5]), skip)
    future = run(layers.head, run(layers.up2, y, grid)).data.flatten(3)
    return future if lazy else future.squeeze(2).unflatten(0, (clips, rows)).transpose(1, 2)


class ConvNorm(nn.Module):
    """A padded 3x3 convolution, BatchNorm and leaky ReLU. With `time_padding` it is 3x3x3."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, time_padding: int | None = None) -> None:
        super().__init__()
        self.conv: nn.Module
        self.norm: nn.Module
        if time_padding is None:
            self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        else:
            self.conv, self.norm = (
                nn.Conv3d(inputs, outputs, 3, 1, (time_padding, 1, 1)),
                nn.BatchNorm3d(outputs),
            )

    def forward(self, x: Tensor) -> Tensor:
        return norm_act(self.conv(x), self.norm, SLOPE)


def _layer(block: Any) -> Layer:
    call = None if is_plain(block, ConvNorm, nn.ModuleDict) else block
    return Layer(block.conv, getattr(block, "norm", None), call=call)


def check_lengths(form: str, in_frames: int, out_frames: int) -> None:
    if form not in ("unet", "direct"):
        raise ValueError(f"predictor must be 'unet' or 'direct'; got {form!r}")
    if form == "unet" and (in_frames, out_frames) != (4, 1):
        raise ValueError(
            f"the U-Net predictor maps 4 frames to 1, not {in_frames} to {out_frames}: "
            "use predictor='direct', or roll out with horizon="
        )
    if in_frames < 2 or out_frames < 1:
        raise ValueError(
            f"a predictor needs 2 frames in and 1 out, or more; got {in_frames} and {out_frames}"
        )


class MatrixPredictor(nn.Module):
    """Predicts the motion matrices of `out_frames` frames from those between `in_frames` frames."""

    def __init__(
        self, width: int, form: str = "unet", in_frames: int = 4, out_frames: int = 1, recompute: bool = False
    ) -> None:
        super().__init__()
        check_lengths(form, in_frames, out_frames)
        self.in_frames, self.recompute = in_frames, recompute
        self.stem = nn.Conv2d(1, width, 3, padding=1, bias=False)
        self.pre1, self.pre2 = ConvNorm(width, width), ConvNorm(width, width)
        self.down1 = ConvNorm(width, width, stride=2)
        self.time1 = ConvNorm(width, width, time_padding=1)
        self.translate: Any = None
        if form == "direct":
            conv = nn.Conv2d((in_frames - 1) * width, out_frames * width, 1)
            self.translate = nn.ModuleDict({"conv": conv, "norm": nn.BatchNorm2d(out_frames * width)})
        self.down2 = ConvNorm(width, 2 * width, stride=2)
        self.time2: Any
        if form == "direct" and out_frames == 1:
            self.time2 = nn.ModuleDict({"conv": nn.Conv2d(2 * width, 2 * width, 3, padding=1)})
        else:
            self.time2 = ConvNorm(2 * width, 2 * width, time_padding=int(form == "direct"))
        self.up1, self.up2 = ConvNorm(3 * width, width), ConvNorm(width, width)
        self.head = nn.Conv2d(width, 1, 3, padding=1, bias=False)

    def layers(self) -> PredictorLayers:
        blocks = [getattr(self, name) for name in PredictorLayers._fields[1:-1]]
        inner: list[Any] = [None if block is None else _layer(block) for block in blocks]
        return PredictorLayers(*[Layer(self.stem, slope=1.0), *inner, Layer(self.head, slope=1.0)])

    @property
    def independent_rows(self) -> bool:
        """Whether rows may be predicted a few at a time: true unless a norm uses batch statistics."""
        return not any(layer.uses_batch() for layer in self.layers() if layer is not None)

    def forward(self, logits: Tensor, grid: tuple[int, int]) -> Tensor:
        """Rows of the past logits (B, T - 1, R, h * w) on a grid (h, w), to the future's (B, T', R, h * w)."""
        check_tensor("logits", logits, ("B", self.in_frames - 1, "R", grid[0] * grid[1]))
        return predict_rows(self.layers(), logits, grid, self.recompute)
