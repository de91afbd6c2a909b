"""Finding the scene cuts in a store: changes of picture that are large, and far larger than those nearby."""

from contextlib import suppress

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from fastvp.data.frames import to_float
from fastvp.data.store import Store
from fastvp.runtime.files import atomic_write

_THUMBNAIL = 16  # cells a side: so coarse that motion changes them little
_SAMPLES = 64  # pixels a side, at least, from which a thumbnail is averaged
_BLOCK = 64  # frames read at a time
_LEAST_CONTRAST = 0.02  # keeps the noise of a blank picture from counting as change
_LEAST_CHANGE = 0.2  # unrelated pictures give about 0.7, and equal ones 0
_RATIO = 2.5  # of a cut's change to those of its neighbours
_REACH = 4  # neighbours on each side


def find_cuts(store: Store) -> np.ndarray:
    """For each frame, whether it begins a new scene. The frames are measured once for a store."""
    file = store.folder / "changes"
    changes = np.fromfile(file, np.float32) if file.exists() else np.empty(0, np.float32)
    if len(changes) != sum(store.lengths):
        changes = np.concatenate([_changes(store, video) for video in range(len(store.lengths))])
        with suppress(OSError), atomic_write(file) as partial:  # a shared cache may be read-only
            changes.tofile(partial)
    return np.concatenate([_stand_out(video) for video in np.split(changes, store.origins[1:-1])])


def _changes(store: Store, video: int) -> np.ndarray:
    """How much each frame differs from the one before, relative to their contrast; NaN for the first."""
    start, stop = store.origins[video : video + 2]
    down, across = (max(1, side // _SAMPLES) for side in store.sizes[video])
    changes = np.full(stop - start, np.nan, np.float32)
    for first in range(start, stop - 1, _BLOCK):
        sampled = store.frames(first, min(_BLOCK + 1, stop - first))[..., ::down, ::across]
        pixels = to_float(torch.from_numpy(sampled.copy())).nan_to_num_()
        small = torch.nn.functional.adaptive_avg_pool2d(pixels, _THUMBNAIL)
        contrast = (small - small.mean((2, 3), keepdim=True)).abs().mean((1, 2, 3)).clamp(min=_LEAST_CONTRAST)
        change = small.diff(dim=0).abs().mean((1, 2, 3)) / (contrast[1:] + contrast[:-1])
        changes[first - start + 1 :][: len(change)] = change.numpy()
    return changes


def _stand_out(changes: np.ndarray) -> np.ndarray:
    if len(changes) < 4:  # too few changes to compare
        return np.zeros(len(changes), bool)
    changes = np.nan_to_num(changes)
    nearby = sliding_window_view(np.pad(changes, _REACH), 2 * _REACH + 1)
    # The two largest are the change itself and, perhaps, a second cut or the end of a flash.
    usual = np.sort(nearby)[:, -3]
    return (changes > _LEAST_CHANGE) & (changes > _RATIO * usual)
