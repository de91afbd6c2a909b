"""Predicting along a video that arrives a frame at a time."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastvp.models.window import Window, keep_last
from fastvp.nn.fusion import is_unobserved
from fastvp.ops.core.checks import check_tensor, compute_dtype

if TYPE_CHECKING:
    from fastvp.models.base import VideoPredictor

_SETTINGS = {bool, int, float, str, tuple}


class Stream:
    """After each frame, what the model gives for the last T frames. Made by `model.stream()`.

    Work on a frame is kept for as long as the frame is among the last T, and is done again if the model's
    weights, settings or hooks, or the precision, change meanwhile. As for autograd, a write through `.data` is no
    change. Memory is constant, and there are no gradients.

    Attributes:
        model: The model that predicts.
        horizon: How many frames follow each push, or None for the model's own number.
    """

    def __init__(self, model: "VideoPredictor", horizon: int | None = None) -> None:
        self.model, self.horizon = model, horizon
        self.reset()

    def reset(self) -> None:
        """Forget all frames: at a cut, a gap or another video."""
        self._frames: Tensor | None = None
        self._window: Window | None = None
        self._conditions: list[Any] = []

    @torch.no_grad()
    def push(self, frame: Tensor, missing: Tensor | None = None) -> Tensor | None:
        """Take the next frame of each video.

        Args:
            frame: (B, C, H, W) on 0..1. It is copied, so its buffer may be used again.
            missing: For masked data, bool (B, C, H, W). A rollout feeds these cells back as 0, as training does.

        Returns:
            None until the model has T frames, and then the prediction (B, horizon, C, H, W).
        """
        model = self.model
        self._check(frame)
        newest = frame[:, None].clone()
        frames = keep_last(self._frames, newest, model.config.in_frames)
        if frames.shape[1] < model.config.in_frames:
            self._frames = frames
            return None
        window, conditions = None, self._current_conditions(frame)
        if not model.has_own_forward():
            if missing is not None:
                raise ValueError(
                    "missing= can't reach the rollout of a model with its own forward, or with hooks"
                )
            output = model(frames.clone()) if self.horizon is None else model(frames.clone(), self.horizon)
        else:
            if self._window is not None and self._window.remembers and conditions == self._conditions:
                window = Window(model, newest, self._window)
            else:
                window = Window(model, frames.clone())
            output = window.following(model.check_horizon(self.horizon), missing)
        self._frames, self._window, self._conditions = frames, window, conditions
        return output

    def _check(self, frame: Tensor) -> None:
        check_tensor("frame", frame, ("B", self.model.config.channels, "H", "W"))
        if 0 in frame.shape[2:]:
            raise ValueError(f"frame must be at least 1x1 pixels; got {tuple(frame.shape)}")
        if self._frames is None:
            return
        now, before = (f"{tuple(x.shape)}, {x.dtype}, on {x.device}" for x in (frame, self._frames[:, 0]))
        if now != before:
            raise ValueError(f"frame is {now}, and the earlier ones were {before}: call reset() first")

    def _current_conditions(self, frame: Tensor) -> list[Any]:
        """All that the kept work depends on, beside the frames."""
        conditions: list[Any] = [compute_dtype(frame), self.model.config, self.model.remembers()]
        for layer in self.model.modules():
            conditions += id(layer), is_unobserved(layer), *layer._forward_pre_hooks, *layer._forward_hooks
            conditions += [value for value in vars(layer).values() if type(value) in _SETTINGS]
            for x in (*layer._parameters.values(), *layer._buffers.values()):
                if x is not None:
                    conditions += x.data_ptr(), x.is_inference() or x._version
        return conditions
