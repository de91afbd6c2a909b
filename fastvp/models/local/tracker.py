"""Measuring the motion between observed frames, from coarse to fine. Nothing here is learned.

A flow (B, 2, h, w) is in pixels of its own grid, and points from each pixel of a frame to where that pixel was
in the frame before.
"""

import torch
from torch import Tensor, nn

from fastvp.models.local.filters import Blur, double, gradients, halve, pad_edges, squared_length
from fastvp.ops.composition.warp import warp
from fastvp.ops.motion.motion_matrices import motion_matrices
from fastvp.ops.motion.reference import shifts

#: The levels of the pyramid from this one up are searched with motion matrices. Level k is halved k times.
_FINEST_SEARCH = 3
#: Among rivals, a displacement's weight is its error to the power of minus this.
_SHARPNESS = 6.0
#: The brightness differences that noise explains.
_NOISE = 0.007
#: How many pixels away the flows that a pixel may adopt are.
_NEIGHBOUR = 4


def _describe(grey: Tensor) -> Tensor:
    """Features whose cosine compares 3x3 patches, mostly by their contrast.

    One is a constant, so that flat patches, whose contrast is noise, all look alike.
    """
    patches = torch.cat(shifts(pad_edges(grey, 1), 1), 1)
    return torch.cat([patches - 0.8 * patches.mean(1, keepdim=True), torch.full_like(grey, 0.1)], 1)


class Tracker(nn.Module):
    """Maps grey frames (B, T, H, W) to the flows (B, T-1, 2, H/2, W/2) of all but the first.

    Args:
        levels: How often the frames are halved. H and W must be multiples of 2^levels.
    """

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.smooth, self.narrow, self.wide = Blur(1, 2, 1), Blur(1, 1, 1), Blur(1, 2, 3, 3, 3, 2, 1)

    def forward(self, grey: Tensor) -> Tensor:
        pairs = {}
        for level in range(1, self.levels + 1):
            grey = halve(self.smooth.inside(grey))
            pairs[level] = grey[:, 1:].flatten(0, 1)[:, None], grey[:, :-1].flatten(0, 1)[:, None]
        flow = self._search(*pairs[self.levels], radius=3)
        for level in range(self.levels - 1, 0, -1):
            now, before = pairs[level]
            flow = double(2 * flow)
            if level >= _FINEST_SEARCH:
                flow = flow + self._search(now, warp(before, flow), radius=2)
            elif level > 1 or self.levels == 2:  # else the step after this loop is enough
                flow = self._refine(now, before, flow)
            flow = self._adopt(now, before, flow)
        return self._refine(*pairs[1], flow).unflatten(0, (grey.shape[0], grey.shape[1] - 1))

    def detail(self, grey: Tensor, flow: Tensor) -> Tensor:
        """What to add, at full size, to the half-size `flow` of the second of two frames (B, 2, H, W)."""
        flow = double(2 * flow)
        return self._refine(grey[:, 1:], grey[:, :1], flow) - flow

    def _search(self, now: Tensor, before: Tensor, radius: int) -> Tensor:
        """The expected displacement under a softmax over each pixel's window, which favours short ones."""
        cosines = motion_matrices(torch.stack([_describe(now), _describe(before)], 1), radius)
        errors = self.narrow((1 - cosines[:, 0]).mT.unflatten(2, now.shape[2:]))
        steps = torch.arange(-radius, radius + 1, dtype=now.dtype, device=now.device)
        offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)[..., None, None]
        weights = (-_SHARPNESS * (errors + 1e-4).log() - 0.3 * offsets.square().sum(0).sqrt()).softmax(1)
        return (weights[:, None] * offsets).sum(2)

    def _adopt(self, now: Tensor, before: Tensor, flow: Tensor) -> Tensor:
        """Let each pixel take a neighbour's flow, or none, where that fits better. This sharpens outlines."""
        far, (height, width) = _NEIGHBOUR, flow.shape[2:]
        padded = pad_edges(flow, far)
        corners = (far, far), (0, far), (2 * far, far), (far, 0), (far, 2 * far)
        rivals = torch.stack([padded.narrow(2, y, height).narrow(3, x, width) for y, x in corners], 1)
        moved = warp(before.expand(-1, len(corners), -1, -1).flatten(0, 1)[:, None], rivals.flatten(0, 1))
        moved = torch.cat([moved.view(flow.shape[0], len(corners), height, width), before], 1)
        weights = (-_SHARPNESS * (self.narrow((now - moved).abs()) + 1e-3).log()).softmax(1)
        return (weights[:, :-1, None] * rivals).sum(1)

    def _refine(self, now: Tensor, before: Tensor, flow: Tensor) -> Tensor:
        """One Lucas-Kanade step: the one flow that best explains the pixels around each, to first order.

        Pixels that the current flow explains badly count for less, and flat regions keep their mean flow.
        """
        moved = warp(before, flow)
        slopes, error = gradients(0.5 * (now + moved)), now - moved
        weighted = slopes / (0.1 * squared_length(slopes) + error * error + _NOISE**2)
        target = error + (slopes * flow).sum(1, keepdim=True)
        damping = 0.1
        terms = [
            weighted * slopes + damping,
            weighted[:, :1] * slopes[:, 1:],
            weighted * target + damping * flow,
        ]
        xx, yy, xy, x, y = self.wide(torch.cat(terms, 1)).split(1, 1)
        return torch.cat([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)
