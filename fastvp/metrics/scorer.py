"""Running sums of every metric, per predicted step and difficulty, beside repeating the last frame."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastvp.metrics.frames import PSNR_CAP, WINDOW, decibels, errors, ssim

METRICS = ("mse", "mae", "psnr", "ssim", "lpips")
PREDICTORS = ("model", "last_frame")
SUBSETS = ("easy", "intermediate", "hard")
#: Bounds on the SSIM between the last observed frame and the first target.
EASY_FROM, HARD_BELOW = 0.9, 0.6


@dataclass(frozen=True)
class Convention:
    """The choices on which published scores differ.

    Attributes:
        ssim_range: the data range that SSIM assumes for frames on 0..1.
        lpips_rescales: whether frames go from 0..1 to -1..1 before LPIPS.
        clips_target: whether the target is clipped to 0..1, as the prediction is.
        clips_before_errors: whether MSE and MAE see the clipped prediction.
    """

    ssim_range: float
    lpips_rescales: bool
    clips_target: bool
    clips_before_errors: bool


CONVENTIONS = {
    "standard": Convention(1.0, lpips_rescales=True, clips_target=False, clips_before_errors=True),
    "mmvp": Convention(2.0, lpips_rescales=False, clips_target=True, clips_before_errors=True),
    "openstl": Convention(2.0, lpips_rescales=True, clips_target=False, clips_before_errors=False),
}


def find_convention(name: str) -> Convention:
    """The convention of that name in `CONVENTIONS`, in any case."""
    if name.lower() not in CONVENTIONS:
        raise ValueError(f"convention must be one of {', '.join(CONVENTIONS)}; got {name!r}")
    return CONVENTIONS[name.lower()]


class Field(NamedTuple):
    """A standardised physical quantity, which is never clipped.

    Attributes:
        std: physical units per standardised one.
        low: the standardised value that PSNR and SSIM take for 0.
        high: the one that they take for 1.
    """

    std: float
    low: float
    high: float


class Scorer:
    """Scores batches of `steps` predicted frames in constant memory, without waiting for the device.

    `sums` holds all of its state, so adding up that tensor over several processes gathers their scores.

    Args:
        steps: the predicted frames of a clip.
        convention: a name in `CONVENTIONS`.
        device: where the batches are.
        field: for a physical quantity. None is for pictures on 0..1.
        lpips: a network from `load_lpips`, or None to leave that score out.
    """

    def __init__(
        self,
        steps: int,
        convention: str = "standard",
        *,
        device: torch.device | str = "cpu",
        field: Field | None = None,
        lpips: nn.Module | None = None,
    ) -> None:
        self.name, self.convention = convention.lower(), find_convention(convention)
        self.steps, self.field, self.lpips = steps, field, lpips
        # After the metrics come three counts of frames: those at the PSNR cap, non-finite ones, and all.
        shape = (len(SUBSETS), len(PREDICTORS), steps, len(METRICS) + 3)
        self.sums = torch.zeros(shape, dtype=torch.float64, device=device)

    @torch.no_grad()
    def update(self, last: Tensor, predicted: Tensor, target: Tensor, valid: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            last: the last observed frames, (B, C, H, W).
            predicted: (B, steps, C, H, W).
            target: the true frames, of the same shape.
            valid: booleans of the same shape, false for the cells that no score counts.
        """
        wanted = (len(last), self.steps, *last.shape[1:])
        if last.dim() != 4 or predicted.shape != wanted or target.shape != wanted:
            shapes = ", ".join(str(tuple(x.shape)) for x in (last, predicted, target))
            raise ValueError(f"expected (B, C, H, W), then twice (B, {self.steps}, C, H, W); got {shapes}")
        if self.convention.clips_target and not self.field:
            target = target.clamp(0, 1)
        both = predicted.to(target.dtype), last[:, None].expand_as(target)
        scores = torch.stack([self._score(frames, target, valid) for frames in both], 1)
        change = scores[:, PREDICTORS.index("last_frame"), 0, METRICS.index("ssim")]
        subset = (change < EASY_FROM).long() + (change < HARD_BELOW)
        member = subset == torch.arange(len(SUBSETS), device=subset.device)[:, None]
        self.sums += torch.where(member[..., None, None, None], scores, 0).sum(1)

    def _score(self, predicted: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
        """One row of `sums` for each frame."""
        pixels: Tensor | int = target.shape[-3:].numel()
        if valid is not None:
            predicted, target = torch.where(valid, predicted, 0), torch.where(valid, target, 0)
            pixels = valid.sum((-3, -2, -1)).clamp_min(1)
        broken = ~predicted.sum((-3, -2, -1)).isfinite()  # before clipping hides an infinity
        if self.field:
            span = self.field.high - self.field.low or 1.0
            squared, absolute = errors(predicted, target)
            psnr = decibels(squared / pixels, span)
            squared, absolute = squared * self.field.std**2 / pixels, absolute * self.field.std / pixels
            predicted, target = ((x - self.field.low) / span for x in (predicted, target))
        else:
            raw, predicted = predicted, predicted.clamp(0, 1)
            squared, absolute = errors(predicted, target)
            psnr = decibels(squared / pixels, 1.0)
            if not self.convention.clips_before_errors:
                squared, absolute = errors(raw, target)
        similarity = distance = torch.full_like(psnr, math.nan)
        if min(target.shape[-2:]) >= WINDOW:
            similarity = ssim(predicted, target, self.convention.ssim_range, valid)
        if self.lpips is not None:
            pair = (x.flatten(0, 1).expand(-1, 3, -1, -1) for x in (predicted, target))
            distance = self.lpips(*pair, normalize=self.convention.lpips_rescales).view_as(psnr)
        counts = psnr == PSNR_CAP, broken, torch.ones_like(psnr)
        return torch.stack([x.double() for x in (squared, absolute, psnr, similarity, distance, *counts)], -1)

    def result(self) -> dict[str, Any]:
        """The means, as plain data. A score that could not be had is None."""
        sums = self.sums.cpu()
        if sums[..., -2].any():
            raise FloatingPointError("the model predicted values that are not finite, so it has no score")
        subsets = {"all": _summary(sums.sum(0))}
        if subsets["all"]["model"]["ssim"] is not None:
            subsets |= {name: _summary(part) for name, part in zip(SUBSETS, sums, strict=True)}
        return {
            "convention": self.name,
            "errors": "per pixel, in physical units" if self.field else "summed over a frame",
            "subsets": subsets,
        }


def _numbers(sums: Tensor) -> dict[str, float | None]:
    means = (sums[: len(METRICS)] / sums[-1]).tolist()
    return {name: mean if math.isfinite(mean) else None for name, mean in zip(METRICS, means, strict=True)}


def _summary(sums: Tensor) -> dict[str, Any]:
    summary: dict[str, Any] = {"clips": int(sums[0, 0, -1])}
    for name, steps in zip(PREDICTORS, sums, strict=True):
        extras = {"exact_frames": int(steps[:, -3].sum()), "steps": [_numbers(step) for step in steps]}
        summary[name] = _numbers(steps.sum(0)) | extras
    return summary
