"""The clips of one split: whole, or as random crops."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fastvp.data.frames import Scale, Size, to_float
from fastvp.data.store import Store
from fastvp.data.windows import Cropping, Window


class Clips(torch.utils.data.Dataset[Tensor], ABC):
    """Clips by number, as a torch `Dataset`. Safe to share between threads and to send to worker processes.

    `clips[i]` is float32 (T, C, H, W): the observed frames, then the targets. `batch` is faster, since it
    leaves pictures as bytes for the device to convert.

    Attributes:
        sizes: the distinct (H, W) of the clips. There are several only with `size="native"`.
        masked: whether some cells have no data, as land has none in a field of sea temperatures.

    Example:
        loader = torch.utils.data.DataLoader(data.train.crops((96, 96)), batch_size=8, shuffle=True)
    """

    def __init__(
        self, count: int, length: int, channels: int, sizes: list[Size], dtype: np.dtype, masked: bool = False
    ) -> None:
        self.sizes = sizes
        self.masked = masked
        self._count = count
        self._length = length
        self._channels = channels
        self._dtype = dtype
        self._epoch = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Tensor:
        return to_float(self.batch([index + self._count if index < 0 else index], self._epoch)[0])

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of `clips[i]`, with which crops and Moving MNIST's training clips change.

        Args:
            epoch: from 0. Set it before iterating over a loader; persistent workers keep their first one.
        """
        self._epoch = epoch

    def size(self, index: int) -> Size:
        """The (H, W) of a clip.

        Args:
            index: the clip's number.
        """
        return self.sizes[0]

    @property
    def smallest(self) -> Size:
        """The least height and the least width, and so the largest crop that fits every clip."""
        return min(height for height, _ in self.sizes), min(width for _, width in self.sizes)

    def groups(self, indices: Iterable[int] | Tensor, batch_size: int) -> list[list[int]]:
        """Divide clips into batches that each hold one size.

        Args:
            indices: the clips' numbers. Those of one size keep their order.
            batch_size: the most clips in a batch.
        """
        by_size = defaultdict(list)
        for index in map(int, indices):
            by_size[self.size(index)].append(index)
        return [
            same[i : i + batch_size] for same in by_size.values() for i in range(0, len(same), batch_size)
        ]

    def batch(self, indices: Iterable[int] | Tensor, epoch: int = 0, *, fill: float = 0.0) -> Tensor:
        """(B, T, C, H, W) on the CPU, uint8 or float32; a pure function of the arguments.

        Args:
            indices: the numbers of clips of one size.
            epoch: changes crops, and Moving MNIST's training clips.
            fill: the value of masked cells. 0 is a field's mean; NaN shows where they are.
        """
        numbers = [int(index) for index in indices]
        for index in numbers:
            if not 0 <= index < self._count:
                raise IndexError(f"clip {index} is not among these {self._count}")
        size, *others = sorted(set(map(self.size, numbers))) if numbers and self.sizes[1:] else self.sizes[:1]
        if others:
            listed = ", ".join(f"{height}x{width}" for height, width in (size, *others))
            raise ValueError(f"clips of different sizes ({listed}) can't share a batch; set --crop or --size")
        out = np.empty((len(numbers), self._length, self._channels, *size), self._dtype)
        for index, clip in zip(numbers, out, strict=True):
            self._read(clip, index, epoch)
        if self.masked:
            np.copyto(out, fill, where=np.isnan(out))
        return torch.from_numpy(out)

    def crops(
        self,
        size: Size,
        *,
        seed: int = 0,
        moving: bool = False,
        pan: int = 6,
        shake: float = 0.15,
        flip: bool | None = None,
        reverse: bool | None = None,
    ) -> "Clips":
        """A random window of each clip, which depends on the seed, the epoch and the clip's number alone.

        Args:
            size: the window's (H, W), at most `smallest`.
            seed: chooses the windows.
            moving: in half the clips the window pans, and half of those take every second frame.
            pan: the fastest that a moving window goes along each axis, in pixels a frame.
            shake: if `moving`, the share of clips whose window also jumps by up to a pixel in each frame.
            flip: mirror each axis of half the clips. By default, if `moving`.
            reverse: play half the clips backwards. By default, if `moving`.
        """
        height, width = size
        if min(height, width) < 1 or pan < 0:
            raise ValueError(f"a crop needs a positive size and a pan from 0; got {height}x{width} and {pan}")
        if height > self.smallest[0] or width > self.smallest[1]:
            raise ValueError(
                f"--crop {height}x{width} does not fit the frames; the largest that fits them all is "
                f"{self.smallest[0]}x{self.smallest[1]}"
            )
        flip, reverse = (moving if choice is None else choice for choice in (flip, reverse))
        return CroppedClips(self, Cropping((height, width), seed, moving, pan, shake, flip, reverse))

    @abstractmethod
    def _read(self, clip: np.ndarray, index: int, epoch: int) -> None:
        """Fill `clip`, of shape (T, C, H, W)."""

    def _read_window(self, clip: np.ndarray, index: int, epoch: int, window: Window) -> None:
        whole = np.empty((self._length, self._channels, *self.size(index)), self._dtype)
        self._read(whole, index, epoch)
        window.copy(whole, clip)


class StoredClips(Clips):
    """Clips of a store. Row i of `spans` is clip i's first frame and the end of the stretch it may use."""

    def __init__(
        self, store: Store, spans: np.ndarray, length: int, stride: int, scale: Scale | None
    ) -> None:
        videos = np.flatnonzero(np.diff(np.sort(spans[:, 0]).searchsorted(store.origins))).tolist()
        sizes = sorted({store.sizes[video] for video in videos}) or [store.size]
        super().__init__(len(spans), length, store.channels, sizes, store.dtype, store.masked)
        self._store = store
        self._spans = spans
        self._stride = stride
        self._scale = scale

    def size(self, index: int) -> Size:
        if len(self.sizes) == 1:
            return self.sizes[0]
        return self._store.sizes[self._store.video_of(self._spans.item(index, 0))]

    def _read(self, clip: np.ndarray, index: int, epoch: int) -> None:
        first = self._spans.item(index, 0)
        clip[...] = self._store.frames(first, (self._length - 1) * self._stride + 1)[:: self._stride]
        self._standardise(clip)

    def _read_window(self, clip: np.ndarray, index: int, epoch: int, window: Window) -> None:
        first, end = self._spans[index].tolist()
        stride = self._stride * window.stride
        if first + (self._length - 1) * stride >= end:
            stride = self._stride
        window.copy(self._store.frames(first, (self._length - 1) * stride + 1)[::stride], clip)
        self._standardise(clip)

    def _standardise(self, clip: np.ndarray) -> None:
        if self._scale:
            clip -= self._scale.mean
            clip /= self._scale.std


class CroppedClips(Clips):
    """What `Clips.crops` returns."""

    def __init__(self, whole: Clips, cropping: Cropping) -> None:
        super().__init__(
            len(whole), whole._length, whole._channels, [cropping.size], whole._dtype, whole.masked
        )
        self._whole = whole
        self._cropping = cropping

    def _read(self, clip: np.ndarray, index: int, epoch: int) -> None:
        window = self._cropping.draw(index, epoch, self._length, self._whole.size(index))
        self._whole._read_window(clip, index, epoch, window)
