"""Getting a given number of predicted frames out of any module."""

import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor
from fastvp.models.checkpoint.edits import unwrapped


def _call(model: nn.Module, frames: Tensor, targets: Tensor, *horizon: int) -> Tensor:
    predicted = model(frames, *horizon)
    if not isinstance(predicted, Tensor):
        raise ValueError(f"the model must return a tensor of frames; got a {type(predicted).__name__}")
    if frames.dim() == 5 and predicted.dim() == 4:  # one frame, with no axis for time
        predicted = predicted[:, None]
    fits = predicted.dim() == targets.dim() and predicted.shape[2:] == targets.shape[2:]
    if not fits or len(predicted) != len(targets) or not predicted.numel():
        raise ValueError(
            f"the model predicts {tuple(predicted.shape)} from frames of {tuple(frames.shape)}, "
            f"and the targets are {tuple(targets.shape)}"
        )
    return predicted


def roll_out(model: nn.Module, frames: Tensor, targets: Tensor, missing: Tensor | None = None) -> Tensor:
    """Predict as many frames as `targets` has, feeding predictions back in while there are too few.

    Args:
        model: maps (B, T, C, H, W) to (B, T', C, H, W).
        frames: (B, T, C, H, W).
        targets: (B, horizon, C, H, W). Only their shape is read.
        missing: (B, 1, C, H, W), true for masked cells. No loss shapes the predictions there, so they are
            fed back as 0, like the observed frames.

    Returns:
        A tensor of the targets' shape.
    """
    if missing is None and isinstance(model, VideoPredictor) and model.has_own_forward():
        return _call(model, frames, targets, targets.shape[1])  # its own rollout encodes each frame once
    passes = [_call(model, frames, targets)]
    if passes[0].shape == targets.shape:
        return passes[0]
    count, horizon = passes[0].shape[1], targets.shape[1]
    if count > horizon and not isinstance(unwrapped(model), VideoPredictor):
        raise ValueError(
            f"the model predicts {count} frames, and there are targets for {horizon}; "
            f"give it as many (out_frames={count} in fit)"
        )
    while sum(part.shape[1] for part in passes) < horizon:
        latest = passes[-1] if missing is None else passes[-1].masked_fill(missing, 0)
        frames = torch.cat([frames, latest], 1)[:, -frames.shape[1] :]
        passes.append(_call(model, frames, targets))
    return torch.cat(passes, 1)[:, :horizon]


def fill_masked(frames: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Take apart clips whose masked cells are NaN.

    Returns:
        The frames and the targets with 0 in those cells, `missing` for `roll_out`, and the targets' valid cells.
    """
    missing, valid = frames.isnan(), ~targets.isnan()
    return frames.masked_fill(missing, 0), torch.where(valid, targets, 0), missing[:, -1:], valid
