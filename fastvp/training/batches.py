"""Which clips a step trains on, and getting them to the device in time."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastvp.data import Clips, augment, to_float
from fastvp.runs.recipes import Recipe

Key = TypeVar("Key")
THREADS, BATCHES_AHEAD = 2, 3


class _Loads(Dataset[Tensor]):
    """A function from keys to whole batches, in the form that a DataLoader's workers take."""

    def __init__(self, load: Callable[[Any], Tensor]) -> None:
        self.load = load

    def __getitem__(self, key: Any) -> Tensor:
        return self.load(key)


def prefetch(
    load: Callable[[Key], Tensor], keys: Iterable[Key], device: torch.device, workers: int | None = None
) -> Generator[Tensor, None, None]:
    """`load(key)` for each key in turn, read ahead and copied to the device without waiting.

    Args:
        load: gives a batch on the CPU.
        keys: what to load, in order.
        device: where the batches go.
        workers: None loads in threads. A number is a DataLoader's, for a `load` that threads can't share.
    """
    if workers is not None:
        pinned = device.type == "cuda"
        loader = DataLoader(_Loads(load), None, sampler=keys, num_workers=workers, pin_memory=pinned)
        yield from (batch.to(device, non_blocking=True) for batch in loader)
        return

    def fetch(key: Key) -> Tensor:
        if device.type != "cuda":
            return load(key)
        with torch.cuda.device(device):  # or pinning would open a context on the first GPU
            return load(key).pin_memory()

    with ThreadPoolExecutor(THREADS) as pool:
        waiting: deque[Future[Tensor]] = deque()
        for key in keys:
            waiting.append(pool.submit(fetch, key))
            if len(waiting) > BATCHES_AHEAD:
                yield waiting.popleft().result().to(device, non_blocking=True)
        while waiting:
            yield waiting.popleft().result().to(device, non_blocking=True)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    """A shuffle from the raw bit stream, which NumPy keeps the same in every release."""
    return np.random.PCG64([seed, epoch]).random_raw(count).argsort(kind="stable")


class Batches:
    """One process's part of each step's batch. The batch depends on the seed and the step alone.

    Args:
        clips: to train on, all of one size. Their masked cells come as NaN.
        recipe: gives the batch size, the seed and the augmentation.
        rank: this process's number.
        processes: how many share each batch.
        workers: as `prefetch` takes it.
    """

    def __init__(
        self, clips: Clips, recipe: Recipe, rank: int = 0, processes: int = 1, workers: int | None = None
    ) -> None:
        if processes > recipe.batch_size:
            raise ValueError(
                f"{processes} processes can't share a batch of {recipe.batch_size} clips; raise --batch-size"
            )
        self.clips, self.recipe, self.workers = clips, recipe, workers
        self.slots = np.array_split(np.arange(recipe.batch_size), processes)[rank]
        self.share = len(self.slots) / recipe.batch_size

    def _load(self, step: int) -> Tensor:
        count = len(self.clips)
        epoch, position = divmod(step, self.recipe.epoch_steps(count))
        places = (position * self.recipe.batch_size + self.slots) % count
        return self.clips.batch(_order(self.recipe.seed, epoch, count)[places], epoch, fill=torch.nan)

    def over(self, steps: range, device: torch.device) -> Generator[Tensor, None, None]:
        """Float clips (B, T + T', C, H, W) on the device."""
        for step, batch in zip(steps, prefetch(self._load, steps, device, self.workers), strict=True):
            if self.recipe.augment:
                first = (self.recipe.seed << 64) + step * self.recipe.batch_size
                clips = zip(batch.split(1), self.slots.tolist(), strict=True)
                batch = torch.cat([augment(clip, first + slot) for clip, slot in clips])
            yield to_float(batch)
