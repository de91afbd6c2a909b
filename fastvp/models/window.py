"""The frames that a model predicts from, as they slide along a rollout or a video."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from fastvp.models.base import VideoPredictor


def pad_frames(frames: Tensor, multiple: int) -> Tensor:
    """Repeat the bottom row and the right column up to a multiple of `multiple`.

    Replicate padding would do, but its backward pass on a GPU adds with atomics. Nothing branches on a
    symbolic size, so an exported graph pads frames of any size.
    """
    for dim in (-2, -1):
        size, shape = frames.shape[dim], list(frames.shape)
        padded = (size + multiple - 1) // multiple * multiple
        if not isinstance(size, int) or padded != size:
            shape[dim] = multiple
            repeated = frames.narrow(dim, size - 1, 1).expand(shape)
            frames = torch.cat([frames, repeated], dim).narrow(dim, 0, padded).contiguous()
    return frames


def crop_frames(frames: Tensor, height: int, width: int) -> Tensor:
    """Undo `pad_frames`."""
    return frames.narrow(-2, 0, height).narrow(-1, 0, width)


def keep_last(old: Tensor | None, new: Tensor, count: int) -> Tensor:
    """The last `count` frames of `old` followed by `new`, both (B, T, ...). Innermost channels stay so."""
    if old is None or new.shape[1] >= count:
        return new if new.shape[1] <= count else new[:, new.shape[1] - count :]
    parts = [old[:, new.shape[1] - count :], new]
    if new.dim() >= 5 and new.stride(-3) == 1:
        return torch.cat([x.movedim(-3, -1) for x in parts], 1).movedim(-1, -3)
    return torch.cat(parts, 1)


class Window:
    """A model's last T frames, with whatever it has worked out about them. A window never changes.

    Args:
        model: The model that predicts from it.
        frames: The newest frames (B, K, C, H, W), unpadded. Without `earlier`, K is T.
        earlier: The window that they follow.
    """

    def __init__(self, model: "VideoPredictor", frames: Tensor, earlier: "Window | None" = None) -> None:
        self.model, self.height, self.width = model, frames.shape[-2], frames.shape[-1]
        self.remembers: bool = model.remembers() if earlier is None else earlier.remembers
        count, memory = model.config.in_frames, None if earlier is None else earlier.memory
        frames = pad_frames(keep_last(None, frames, count), model.multiple)
        if frames.shape[1] == count:
            memory = None
        self.memory: Any = (
            model.observe(frames, memory) if self.remembers else keep_last(memory, frames, count)
        )

    def predict(self) -> Tensor:
        """One pass of the model: the next frames (B, T', C, H, W)."""
        predict = self.model.predict_from if self.remembers else self.model.predict
        return crop_frames(predict(self.memory), self.height, self.width)

    def passes(self, horizon: int, missing: Tensor | None = None) -> Iterator[Tensor]:
        """The next `horizon` frames, a pass (B, T' or fewer, C, H, W) at a time.

        Each is fed back in, with 0 where `missing` (B, C, H, W) is true.
        """
        window, step = self, self.model.config.out_frames
        for done in range(0, horizon, step):
            frames = window.predict()
            yield frames[:, : horizon - done]
            if done + step < horizon:
                frames = frames if missing is None else frames.masked_fill(missing[:, None], 0)
                window = Window(self.model, frames, window)

    def following(self, horizon: int, missing: Tensor | None = None) -> Tensor:
        """The next frames (B, horizon, C, H, W)."""
        return torch.cat(list(self.passes(horizon, missing)), 1).contiguous()
