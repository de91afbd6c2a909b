"""What happened along the path that leads to each pixel of the next frame. Nothing here is learned."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastvp.models.local.filters import Blur, double, gradients, halve, squared_length
from fastvp.ops.composition.warp import warp

#: A mean change in brightness well under this, a quarter of an 8-bit step, counts as none.
_STILL = 1e-3


class History(NamedTuple):
    """The past, laid out on the next frame's pixels. Flows but the first are in pixels of the half-size grid.

    Attributes:
        flow: (B, 2, H, W): where each pixel is in the last frame, if everything keeps its velocity.
        step_back: (B, 2, H/2, W/2): from there to the frame before.
        aligned: (B, 2, H/2, W/2): the last frame and the one before, in grey, read at those places.
        activity: (B, 1, H/2, W/2): 0 where the last two frames agree, and near 1 where they differ.
        directions: (B, K, 2, H/4, W/4): the vectors from which the predictor builds its flows.
        cues: (B, F, H/4, W/4): speeds and errors, on scales that suit a network.
    """

    flow: Tensor
    step_back: Tensor
    aligned: Tensor
    activity: Tensor
    directions: Tensor
    cues: Tensor


def log_error(error: Tensor) -> Tensor:
    """An absolute difference in brightness, as an input of a network."""
    return 0.7 * (error + 1e-3).log() + 3


class Historian(nn.Module):
    """Maps grey frames (B, T, H/2, W/2), the tracker's flows and the last flow's detail to their `History`.

    Attributes:
        directions: The K of `History.directions`.
        cues: The F of `History.cues`.
    """

    def __init__(self, frames: int) -> None:
        super().__init__()
        steps = frames - 1
        self.directions, self.cues = steps + 6, steps**2 + 4 * steps + 15
        self.blur = Blur(1, 2, 3, 3, 3, 2, 1)

    def forward(self, grey: Tensor, flows: Tensor, detail: Tensor) -> History:
        greys, steps = grey.split(1, 1)[::-1], flows.unbind(1)[::-1]  # newest first
        flow, overtaking = self._carry_forward(steps[0])
        place, aligned, velocities = flow, [], []
        for frame, step in zip(greys, steps, strict=False):
            velocity, brightness = warp(torch.cat([step, frame], 1), place).split(2, 1)
            velocities.append(velocity)
            aligned.append(brightness)
            place = place + velocity
        path = torch.cat([*aligned, warp(greys[-1], place)], 1)

        # How well the tracker did, how much changed, and what repeating the motion would have missed last time.
        frames, count = torch.cat(greys, 1), len(steps)
        slopes = gradients(aligned[0])
        changes = (frames[:, :-1] - frames[:, 1:]).abs()
        trial = warp(torch.cat([changes[:, :1], (greys[0] - warp(greys[1], steps[1])).abs()], 1), flow)
        errors = halve(torch.cat([changes, path[:, :-1] - path[:, 1:], slopes], 1).abs())
        change, miss = self.blur(halve(trial)).split(1, 1)
        activity = change * change / (change * change + _STILL**2)

        coarse = halve(torch.cat([flow, overtaking, steps[0], *velocities], 1)).unflatten(1, (-1, 2))
        mean, overtaking, in_place, past = coarse.split([1, 1, 1, count], 1)
        smooth = self.blur.inside(mean[:, 0])[:, None]
        offsets = [overtaking, in_place - mean, smooth - mean]
        measured = torch.cat([mean, *offsets, past[:, :-1] - past[:, 1:]], 1)
        speeds = (squared_length(measured) + 1e-4).sqrt()
        agreement, momentum = self._compare(past, slopes)
        cues = [
            0.3 * (measured[:, :4] * speeds[:, :4].rsqrt()).flatten(1, 2),
            0.5 * speeds[:, :4, 0].log() + 1,
            log_error(errors),
            agreement,
            3 * (log_error(miss) - log_error(change)),
        ]
        directions = self._directions(measured, speeds, (momentum[:, None] - 1) * mean)
        fine = double(2 * flow)
        return History(
            fine + warp(detail, fine),
            velocities[0],
            path[:, :2],
            double(activity),
            directions,
            torch.cat(cues, 1),
        )

    def _compare(self, velocities: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Cues of how steady the motion has been around each cell, and the share of it that has carried over.

        Only a velocity's part along the slope of the brightness counts. The rest leaves no mark on the frames,
        so its measure is noise.
        """
        count = velocities.shape[1]
        xx, yy, xy = halve(torch.cat([slopes * slopes, slopes[:, :1] * slopes[:, 1:]], 1)).split(1, 1)
        x, y = velocities.unbind(2)
        products = x[:, None] * (xx * x + xy * y)[:, :, None] + y[:, None] * (xy * x + yy * y)[:, :, None]
        sums = self.blur(torch.cat([products.flatten(1, 2), xx + yy], 1))
        products = sums[:, :-1] / (sums[:, -1:] + 1e-6)
        squares, successive = products[:, :: count + 1], products[:, 1 :: count + 1]
        accelerations = squares[:, :-1] + squares[:, 1:] - 2 * successive
        sizes = (torch.cat([squares, accelerations], 1).abs() + 1e-4).log()
        energy = squares.mean(1, keepdim=True) + 1e-4
        momentum = successive.mean(1, keepdim=True) / energy
        cues = [
            products / energy,
            0.25 * sizes[:, :1] + 1,
            0.5 * (sizes[:, 1:] - sizes[:, :1]),
            2 * momentum - 1,
        ]
        return torch.cat(cues, 1), momentum.clamp(0, 1)

    def _carry_forward(self, flow: Tensor) -> tuple[Tensor, Tensor]:
        """The last flow, moved along itself to the next frame's pixels, and how it differs where things meet.

        In front of a moving object, a pixel may stay background or be covered. Following the flow from the
        pixel's own velocity finds the first answer, and from that of its fastest neighbours the second.
        """
        energy = squared_length(flow) + 1e-4
        sums = self.blur(halve(torch.cat([flow * energy, energy], 1)))
        staying, covered = warp(flow, flow), warp(flow, double(sums[:, :2] / sums[:, 2:]))
        return 0.5 * (staying + covered), covered - staying

    @staticmethod
    def _directions(measured: Tensor, speeds: Tensor, braking: Tensor) -> Tensor:
        """The measured vectors, `braking` and the two axes, with lengths that the latest motion bounds.

        Without the bound, the meaningless flow across a scene cut would move a still picture.
        """
        bound = 1.5 * speeds[:, :3].sum(1, keepdim=True) + 0.1
        shrink = bound * (speeds * speeds + bound * bound).rsqrt()
        axes = torch.eye(2, dtype=measured.dtype, device=measured.device)[..., None, None]
        length = speeds[:, :1] + (speeds * shrink)[:, 4:5]
        return torch.cat([measured * shrink, braking, 0.3 * length * axes], 1)
