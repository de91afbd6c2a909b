"""Frames as pictures."""

import numpy as np
import torch
from torch import Tensor

#: The values that are drawn as black and white.
Limits = tuple[float, float]
UNIT: Limits = (0.0, 1.0)


def limits_of(known: Tensor, is_field: bool) -> Limits:
    """0..1, or for a physical field the range of its known frames."""
    if not is_field:
        return UNIT
    low, high = float(known.min()), float(known.max())
    return low, high if high > low else low + 1


def to_pictures(frames: Tensor, limits: Limits = UNIT, deep: bool = False) -> np.ndarray:
    """RGB (T, H, W, 3) from floats (T, C, H, W): uint8, or uint16 if `deep`.

    Unless there are three channels, they go side by side.
    """
    (low, high), dtype = limits, torch.uint16 if deep else torch.uint8
    white = torch.iinfo(dtype).max
    frames = ((frames.detach().cpu().float() - low) * (white / (high - low))).round().clamp(0, white)
    if frames.shape[1] != 3:
        frames = torch.cat(frames.split(1, 1), -1).expand(-1, 3, -1, -1)
    return frames.permute(0, 2, 3, 1).contiguous().to(dtype).numpy()


def spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced positions among `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def contact_sheet(targets: Tensor, predicted: Tensor, is_field: bool) -> np.ndarray:
    """One picture: a row of targets above a row of predictions."""
    limits, steps = limits_of(targets, is_field), spread(len(targets), 10)
    return np.vstack([np.hstack(list(to_pictures(row[steps], limits))) for row in (targets, predicted)])
