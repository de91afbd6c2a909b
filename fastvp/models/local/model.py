"""MMVP's three stages on windowed motion matrices. This model is the project's own, and not the paper's."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastvp.models.base import PatchMotion, VideoPredictor, keep_last, pad_frames
from fastvp.models.local.config import LocalMMVPConfig
from fastvp.models.local.filters import halve
from fastvp.models.local.history import Historian, History
from fastvp.models.local.networks import Composer, Motion, MotionPredictor, exact
from fastvp.models.local.tracker import Tracker

#: The side of a cell of the predictor's grid, in pixels.
CELL = 4


class Memory(NamedTuple):
    """What is kept of the T observed frames, in float32 or wider."""

    frames: Tensor  # the last two, (B, 2, C, H, W)
    grey: Tensor  # (B, T, H/2, W/2)
    flows: Tensor  # (B, T-1, 2, H/2, W/2)
    dtype: torch.dtype  # the one that they came in


class LocalMMVP(VideoPredictor):
    """Measures how each pixel has moved, predicts how it will, and composes the next frame from the last two.

    Time and memory grow in step with the pixels, and a model that was trained on crops runs on frames of any
    size. Untrained, it repeats the last frame. Wherever the last two frames agree it always does.

    Args:
        config: Its settings. Those of the preset `mmvp-local` by default.

    Example:
        >>> LocalMMVP()(torch.rand(1, 4, 3, 50, 70)).shape
        torch.Size([1, 1, 3, 50, 70])
    """

    config: LocalMMVPConfig
    any_size = True

    def __init__(self, config: LocalMMVPConfig | None = None) -> None:
        super().__init__()
        self.config = config = LocalMMVPConfig() if config is None else config
        if not isinstance(config, LocalMMVPConfig):
            raise TypeError(f"config must be a LocalMMVPConfig; got {type(config).__name__}")
        self.tracker = Tracker(config.levels)
        self.historian = Historian(config.in_frames)
        self.predictor = MotionPredictor(config, self.historian.directions, self.historian.cues)
        self.composer = Composer(config)

    @property
    def multiple(self) -> int:
        return max(2**self.config.levels, 2 * CELL)

    def predict(self, frames: Tensor) -> Tensor:
        return self.predict_from(self.observe(frames, None))

    def observe(self, frames: Tensor, memory: Memory | None) -> Memory:
        wide = frames.to(torch.promote_types(frames.dtype, torch.float32))
        if memory is not None:
            wide = torch.cat([memory.frames[:, -1:], wide], 1)
        with exact(frames):
            grey = wide.detach().mean(2)
            grey, flows = halve(grey), self.tracker(grey)
        if memory is not None:
            grey = keep_last(memory.grey, grey[:, 1:], self.config.in_frames)
            flows = keep_last(memory.flows, flows, self.config.in_frames - 1)
        return Memory(wide[:, -2:], grey, flows, frames.dtype)

    def predict_from(self, memory: Memory) -> Tensor:
        outputs: list[Tensor] = []
        for _ in range(self.config.out_frames):
            if outputs:
                memory = self.observe(outputs[-1], memory)
            before, last = memory.frames.unbind(1)
            history = self._history(memory)
            outputs.append(
                self.composer(last, before, history, self.predictor(history))[:, None].to(memory.dtype)
            )
        return torch.cat(outputs, 1)

    def _history(self, memory: Memory) -> History:
        with exact(memory.grey):
            detail = self.tracker.detail(memory.frames.detach().mean(2), memory.flows[:, -1])
            return self.historian(memory.grey, memory.flows, detail)

    def _motion(self, frames: Tensor) -> Motion:
        self.check_frames(frames)
        return self.predictor(self._history(self.observe(pad_frames(frames, self.multiple), None)))

    def motion(self, frames: Tensor) -> Tensor:
        """How the picture is predicted to move into the next frame.

        Args:
            frames: (B, T, C, H, W) on 0..1.

        Returns:
            (B, 2, H, W): how far each pixel of the next frame has come, in pixels to the right and down.
        """
        return -self._motion(frames).flow[..., : frames.shape[3], : frames.shape[4]]

    def patch_motion(self, frames: Tensor, y: int, x: int) -> PatchMotion:
        """Where the cell under a pixel goes in the next frame: a Gaussian of the predicted flow and spread."""
        motion = self._motion(frames)
        flow, spread = (halve(halve(field))[0] / CELL for field in (motion.flow, motion.spread))
        rows, columns = (torch.arange(size, device=flow.device) for size in flow.shape[1:])
        # How far each cell of the next frame reads from the given one, in cells.
        miss = flow + torch.stack(torch.meshgrid(columns - x // CELL, rows - y // CELL, indexing="xy"))
        variance = 0.25  # of a cell that has no spread
        along = (miss * spread).sum(0).square() / (variance + spread.square().sum(0))
        logits = (along - miss.square().sum(0)) / (2 * variance)
        return PatchMotion(logits[None], CELL, (y // CELL * CELL, x // CELL * CELL))
