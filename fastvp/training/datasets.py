"""A user's torch Dataset, as the clips that training reads."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from fastvp.data import Clips, to_float


def derive_seed(*parts: object) -> int:
    """A 64-bit seed that depends on each of the parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Python's, NumPy's and PyTorch's global generators start from `seed`, and are put back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _as_frames(value: Any) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray) or value.ndim != 4 or 0 in value.shape:
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ValueError(
            f"a Dataset's item must be a clip (T, C, H, W), or a pair of them, observed and target; got {found}"
        )
    frames = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value.detach().cpu()
    if frames.dtype != torch.uint8 and not frames.is_floating_point():
        raise ValueError(f"a Dataset's frames must be floats, or uint8 for 0 to 255; got {frames.dtype}")
    return to_float(frames).float()


class DatasetClips(Clips):
    """The items of a Dataset. Each is read under its own seed, so random augmentation resumes exactly.

    That uses the global generators, so unlike other clips these must not be read from several threads.

    Args:
        dataset: has a length, and items that are clips (T, C, H, W) or pairs (observed, targets), of one shape.
        seed: the run's.

    Attributes:
        shape: of a whole clip.
        observed: the frames in the first half of a pair, or None if the items are whole clips.
    """

    def __init__(self, dataset: Any, seed: int) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, n) for n in ("__len__", "__getitem__")
        ):
            raise TypeError(
                f"data must be a path, or a Dataset with a length and indices; got a {type(dataset).__name__}"
            )
        if not len(dataset):
            raise ValueError("the Dataset is empty")
        self._dataset, self._seed = dataset, seed
        first, self.observed = self._item(0, 0)
        self.shape = length, channels, height, width = first.shape
        masked = isinstance(dataset, Clips) and dataset.masked
        super().__init__(len(dataset), length, channels, [(height, width)], np.dtype(np.float32), masked)

    def _item(self, index: int, epoch: int) -> tuple[Tensor, int | None]:
        if isinstance(self._dataset, Clips):
            return to_float(self._dataset.batch([index], epoch, fill=torch.nan)[0]), None
        with _seeded(derive_seed(self._seed, epoch, index)):
            item = self._dataset[index]
        parts = [
            _as_frames(x) for x in (item if isinstance(item, tuple | list) and 0 < len(item) < 3 else [item])
        ]
        if parts[0].shape[1:] != parts[-1].shape[1:]:
            shapes = " and ".join(str(tuple(part.shape)) for part in parts)
            raise ValueError(f"observed and target frames must have one (C, H, W); item {index} has {shapes}")
        return torch.cat(parts), len(parts[0]) if len(parts) == 2 else None

    def _read(self, clip: np.ndarray, index: int, epoch: int) -> None:
        frames, observed = self._item(index, epoch)
        if (frames.shape, observed) != (self.shape, self.observed):
            raise ValueError(
                f"a Dataset's items must be alike: item {index} makes a clip of {tuple(frames.shape)}, and "
                f"item 0 one of {tuple(self.shape)}"
                + (", divided elsewhere" if observed != self.observed else "")
            )
        clip[:] = frames.numpy()
