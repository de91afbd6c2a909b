"""Augmentation on the batch's own device."""

import random

import torch
from torch import Tensor


def augment(batch: Tensor, seed: int) -> Tensor:
    """Flip and turn each clip of (B, T, C, H, W), all its frames alike; a pure function of the seed.

    Square frames get one of the eight symmetries of a square. A quarter turn would change the shape of
    other frames, so they get one of the four that keep it. The host draws them and never waits.

    Args:
        batch: clips of any dtype, on any device.
        seed: chooses the symmetries.
    """
    draw = random.Random(int(seed)).getrandbits
    clips = []
    for clip in batch:
        if draw(1) and clip.shape[-1] == clip.shape[-2]:
            clip = clip.transpose(-1, -2)
        axes = [axis for axis in (-1, -2) if draw(1)]
        clips.append(clip.flip(axes) if axes else clip)
    return torch.stack(clips).contiguous() if clips else batch
