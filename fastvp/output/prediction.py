"""Running a model over a video: on from its end, or along all of it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from fastvp.data import to_float
from fastvp.data.reading import Frame, VideoReader
from fastvp.models.base import PatchMotion, VideoPredictor
from fastvp.models.window import Window
from fastvp.output.formats import Display
from fastvp.output.pictures import Limits
from fastvp.runtime.precision import autocast


@dataclass(frozen=True)
class Forecaster:
    """A model where it runs. Its results are float32, on the CPU, and in the input's own units.

    Attributes:
        model: In eval mode, on `device`.
        device: Where it runs.
        dtype: What it computes in.
        units: A physical field's mean and deviation, or None for pictures on 0..1.
    """

    model: VideoPredictor
    device: torch.device
    dtype: torch.dtype
    units: tuple[float, float] | None

    def in_units(self, frames: Tensor) -> Tensor:
        """Frames as the model reads them, in the input's own units."""
        return frames if self.units is None else frames * self.units[1] + self.units[0]

    def _result(self, predicted: Tensor) -> Tensor:
        predicted = predicted.float().cpu()
        if not predicted.isfinite().all():
            raise FloatingPointError("the model predicted values that are not finite")
        return self.in_units(predicted) if self.units else predicted.clamp(0, 1)

    def following(self, observed: Tensor, horizon: int) -> Iterator[Tensor]:
        """Each of the frames (C, H, W) that follow `observed` (T, C, H, W), as soon as it is predicted.

        NaN marks the masked cells of `observed`.
        """
        observed = observed[None].to(self.device)
        missing = observed[:, -1].isnan()
        with autocast(self.device, self.dtype):
            passes = Window(self.model, observed.nan_to_num()).passes(
                horizon, missing if missing.any() else None
            )
        for _ in range(0, horizon, self.model.config.out_frames):
            with autocast(self.device, self.dtype):  # not held across a yield, where the caller runs
                frames = next(passes)
            yield from self._result(frames[0])

    def patch_motion(self, observed: Tensor, y: int, x: int) -> PatchMotion:
        """Where the model moves the patch under a pixel of the last of `observed` (T, C, H, W)."""
        with autocast(self.device, self.dtype):
            motion = self.model.patch_motion(observed[None].to(self.device), y, x)
        return motion._replace(logits=motion.logits.float().cpu())

    def along(self, frames: Iterable[Frame], ahead: int) -> Iterator[tuple[Frame, Tensor]]:
        """Each frame, with its prediction (C, H, W) from the T frames that end `ahead` frames before it.

        No prediction reaches across a gap, so the first frames, and those just after a gap, are passed over.
        """
        stream, waiting = self.model.stream(ahead), deque[Frame]()
        for frame in frames:
            if frame.after_gap:
                stream.reset()
                waiting.clear()
            if len(waiting) == ahead:
                newest = waiting.popleft()
                missing = None if newest.mask is None else newest.mask[None].to(self.device)
                with autocast(self.device, self.dtype):
                    predicted = stream.push(to_float(newest.pixels)[None].to(self.device), missing)
                if predicted is not None:
                    yield frame, self._result(predicted[0, -1])
            waiting.append(frame)


def display_of(video: VideoReader, limits: Limits) -> Display:
    """Show predictions as their input is shown. Resized frames get pixels that keep the picture's proportions."""
    (height, width), (source_height, source_width) = video.size, video.source_size
    stretch = Fraction(source_width * height, source_height * width)
    return Display(video.rate, limits, video.pixel_aspect * stretch, deep=video.depth == 16)


def side_by_side(truth: Tensor, predicted: Tensor, mask: Tensor | None, black: float) -> Tensor:
    """The truth, the prediction and `black` plus their absolute difference, each (C, H, W), from left to right."""
    error = (predicted - truth).abs()
    return torch.cat([truth, predicted, black + (error if mask is None else error.masked_fill(mask, 0))], -1)
