"""The learned parts of `mmvp-local`: the motion predictor, and the composer of the next frame."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvp.models.local.config import LocalMMVPConfig
from fastvp.models.local.filters import Blur, double, halve
from fastvp.models.local.history import History, log_error
from fastvp.nn.dense import DenseBlock
from fastvp.ops.composition.warp import warp
from fastvp.ops.motion.motion_matrices import motion_matrices


class Motion(NamedTuple):
    """The predicted motion, for each pixel of the next frame.

    Attributes:
        flow: (B, 2, H, W): where the pixel is in the last frame, in pixels to the right and down.
        spread: (B, 2, H, W): how far off that may be, either way.
        context: (B, enhancer_width, H/4, W/4): features for the composer.
    """

    flow: Tensor
    spread: Tensor
    context: Tensor


def _zeroed(conv: nn.Conv2d) -> nn.Conv2d:
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv


def _as_input(x: Tensor, network: nn.Module) -> Tensor:
    """`x` in the dtype of a network's weights, and channels-last."""
    return x.to(next(network.parameters()).dtype).movedim(1, -1).contiguous().movedim(-1, 1)


def exact(x: Tensor) -> torch.autocast:
    """Turns autocast off. Positions and pixels need more than 16 bits, so only the networks run under it."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


class MotionPredictor(nn.Module):
    """Maps a `History` to the next `Motion`.

    It works on a grid of 4-pixel cells and on one of 8. Its outputs are weights of the history's directions,
    not pixels, so that what it learns at one speed holds at another.
    """

    def __init__(self, config: LocalMMVPConfig, directions: int, cues: int) -> None:
        super().__init__()
        width, features, self.radius = config.width, config.feature_width, config.radius
        self.blur = Blur(1, 2, 3, 3, 3, 2, 1)
        self.encoder = nn.Sequential(
            nn.Conv2d(1, features, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(features, features, 1)
        )
        self.stem = nn.Conv2d(cues + features + (2 * config.radius + 1) ** 2, width, 1)
        self.fine, self.coarse = (
            nn.Sequential(*(DenseBlock(width, depth=3, scale=1.0) for _ in range(config.blocks)))
            for _ in range(2)
        )
        self.head = _zeroed(nn.Conv2d(width, 2 * directions, 1))
        self.context = nn.Conv2d(width, config.enhancer_width, 1)

    def forward(self, history: History) -> Motion:
        with exact(history.flow):
            contrast = 20 * (history.aligned - self.blur.inside(history.aligned))
            contrast = (contrast * (1 + contrast.abs()).rsqrt()).flatten(0, 1)[:, None]
        features = self.encoder(_as_input(contrast, self.encoder)).unflatten(0, (-1, 2))
        matrices = motion_matrices(features, self.radius)[:, 0].mT.unflatten(2, features.shape[3:])
        inputs = [
            x.movedim(1, -1).to(features.dtype) for x in (history.cues, features[:, 0], 2 * matrices - 1)
        ]
        hidden = self.fine(self.stem(torch.cat(inputs, -1).movedim(-1, 1)))
        hidden = F.leaky_relu(hidden + double(self.coarse(F.avg_pool2d(hidden, 2))), 0.2)
        weights = self.head(hidden).contiguous().unflatten(1, (2, -1, 1))
        directions = history.directions
        correction, spread = (weights.to(directions.dtype) * directions[:, None]).sum(2).unbind(1)
        spread = spread + 0.2 * directions[:, 0] + 0.3 * directions[:, 4]  # a spread of zero has no gradient
        flow = history.flow + double(double(2 * correction))
        return Motion(flow, double(double(2 * spread)), self.context(hidden))


class Composer(nn.Module):
    """Maps the last two frames (B, C, H, W), their `History` and the predicted `Motion` to the next frame.

    The result is the last frame plus a weighted sum of changes to it: moving it, smearing it along the spread,
    blurring it at three scales, blending in the frame before, and repeating the last change. A small network,
    the enhancer, picks the weights for each pixel. They start at zero, and all channels share them.
    """

    CHANGES = 7

    def __init__(self, config: LocalMMVPConfig) -> None:
        super().__init__()
        width = config.enhancer_width
        self.blur = Blur(1, 2, 1)
        self.stem = nn.Conv2d(self.CHANGES + 1, width, 1)
        self.enhancer = nn.Sequential(
            DenseBlock(width, depth=2, scale=1.0),
            nn.LeakyReLU(0.2),
            _zeroed(nn.Conv2d(width, self.CHANGES, 1)),
        )
        self.trust = nn.Parameter(
            torch.zeros(1)
        )  # a tenth of the moved frame's usual weight, to learn it sooner

    def forward(self, last: Tensor, before: Tensor, history: History, motion: Motion) -> Tensor:
        with exact(last):
            moved = warp(last, motion.flow, "bicubic")
            smeared = warp(last, motion.flow + motion.spread) + warp(last, motion.flow - motion.spread)
            older = warp(before, motion.flow.detach() + double(2 * history.step_back), "bicubic")
            soft = self.blur.inside(moved)
            half = halve(soft)
            half_soft = self.blur.inside(half)
            quarter = halve(half_soft)
            fine = [moved - last, 0.5 * smeared - moved, older - moved, soft - moved, last - before]
            coarse = [half_soft - half, double(self.blur.inside(quarter) - quarter)]
            sizes = halve(torch.cat([x.detach().abs().mean(1, keepdim=True) for x in fine], 1))
            others = [*coarse, history.aligned[:, :1] - history.aligned[:, 1:]]
            sizes = torch.cat([sizes, *(x.detach().abs().mean(1, keepdim=True) for x in others)], 1)
        hidden = self.stem(_as_input(log_error(sizes), self.stem)) + double(motion.context)
        moving, weights = self.enhancer(hidden).to(last.dtype).contiguous().split([1, self.CHANGES - 1], 1)
        weights = (history.activity * torch.cat([moving + 10 * self.trust, weights], 1)).split([5, 1, 1], 1)
        result = last + double(weights[1] * coarse[0] + weights[2] * coarse[1])
        for weight, change in zip(double(weights[0]).split(1, 1), fine, strict=True):
            result = torch.addcmul(result, weight, change)
        return result
