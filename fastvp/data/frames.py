"""Bringing a frame to the channels, size and type that a model takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # height and width

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Scale(NamedTuple):
    """A standardised field is `frames * std + mean` in physical units.

    Attributes:
        mean, std: of the training frames, without their masked cells.
    """

    mean: float
    std: float


def to_float(batch: Tensor) -> Tensor:
    """float32 on the batch's own device: uint8 becomes 0..1, and floats keep their values.

    Args:
        batch: frames of any shape.
    """
    return batch.float().div_(255) if batch.dtype == torch.uint8 else batch.float()


def widen(frame: np.ndarray) -> np.ndarray:
    """float32, with bytes brought to 0..1."""
    return frame.astype(np.float32) / 255 if frame.dtype == np.uint8 else frame


def narrow(frame: np.ndarray) -> np.ndarray:
    """uint8, with 0..1 rounded to 0..255."""
    return frame if frame.dtype == np.uint8 else np.rint(frame * 255).astype(np.uint8)


def conform(frame: np.ndarray, channels: int, size: Size, name: str) -> np.ndarray:
    """Stretch a (C, H, W) frame to `size`. Colour and grey convert to each other, and alpha is dropped."""
    dtype = frame.dtype
    if len(frame) != channels and not (len(frame) in (1, 3, 4) and channels in (1, 3)):
        raise ValueError(f"{name} has {len(frame)} channels, but the model takes {channels}")
    if len(frame) > channels:
        frame = frame[:3]
    if len(frame) > channels:
        grey = np.einsum("c,chw->hw", _LUMA, frame)[None]
        frame = (np.rint(grey) if dtype == np.uint8 else grey).astype(dtype)
    if frame.shape[1:] != size:
        frame = (
            _resize_masked(frame, size)
            if dtype != np.uint8 and np.isnan(frame).any()
            else _resize(frame, size)
        )
    return np.ascontiguousarray(frame if len(frame) == channels else frame.repeat(channels, 0))


def _resize(frame: np.ndarray, size: Size) -> np.ndarray:
    channels_last = torch.from_numpy(frame.transpose(1, 2, 0).copy()).permute(2, 0, 1)  # the fastest layout
    return torch.nn.functional.interpolate(channels_last[None], size, mode="bilinear", antialias=True)[
        0
    ].numpy()


def _resize_masked(frame: np.ndarray, size: Size) -> np.ndarray:
    """Average over the cells that are not NaN. A new cell is NaN if most of what it covers was."""
    known = _resize((~np.isnan(frame)).astype(np.float32), size)
    return _resize(np.nan_to_num(frame), size) / np.where(known < 0.5, np.float32("nan"), known)
