"""What the models share: the input check, padding and rollout."""

from typing import Any

import torch
from torch import Tensor, nn

from fastvp.ops.core.checks import check_tensor


def check_counts(config: object, least: int, *names: str) -> None:
    """Require that the named settings are whole numbers of at least `least`."""
    for name in names:
        value = getattr(config, name)
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")


def pad_frames(frames: Tensor, multiple: int) -> Tensor:
    """Repeat the bottom row and the right column up to a multiple of `multiple`.

    Replicate padding would do, but its backward pass on a GPU adds with atomics.
    """
    for dim in (-2, -1):
        extra = -frames.shape[dim] % multiple
        if extra:
            shape = list(frames.shape)
            shape[dim] = extra
            frames = torch.cat([frames, frames.narrow(dim, frames.shape[dim] - 1, 1).expand(shape)], dim)
    return frames


class VideoPredictor(nn.Module):
    """Maps `config.in_frames` frames of `config.channels` channels to the next `config.out_frames`."""

    config: Any

    @property
    def multiple(self) -> int:
        """Frames are padded to a multiple of this, and the output is cropped."""
        raise NotImplementedError

    def predict(self, frames: Tensor) -> Tensor:
        """One pass over padded frames."""
        raise NotImplementedError

    def check_frames(self, frames: Tensor) -> None:
        check_tensor("frames", frames, ("B", self.config.in_frames, self.config.channels, "H", "W"))
        if frames.shape[-2] == 0 or frames.shape[-1] == 0:
            raise ValueError(f"frames must be at least 1x1 pixels; got {tuple(frames.shape)}")

    def forward(self, frames: Tensor, horizon: int | None = None) -> Tensor:
        """Predict (B, horizon, C, H, W) from (B, T, C, H, W) on 0..1.

        A horizon under `config.out_frames` is cut, and a longer one feeds predictions back in.
        """
        self.check_frames(frames)
        if horizon is None:
            horizon = self.config.out_frames
        if not isinstance(horizon, int) or horizon < 1:
            raise ValueError(f"horizon must be a whole number of at least 1; got {horizon!r}")
        height, width = frames.shape[-2:]
        outputs: list[Tensor] = []
        for _ in range(0, horizon, self.config.out_frames):
            if outputs:
                frames = torch.cat([frames, outputs[-1]], 1)[:, -self.config.in_frames :]
            outputs.append(self.predict(pad_frames(frames, self.multiple))[..., :height, :width])
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return output[:, :horizon].contiguous()
