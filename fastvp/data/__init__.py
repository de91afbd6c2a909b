"""From a path on disk to batches of clips."""

from fastvp.data.augmentation import augment
from fastvp.data.clips import Clips
from fastvp.data.dataset import Dataset, open_dataset
from fastvp.data.frames import Scale, to_float
from fastvp.data.listing import would_read
from fastvp.data.options import DataOptions
from fastvp.data.reading import Frame, VideoReader, open_video, read_frames

__all__ = [
    "Clips",
    "DataOptions",
    "Dataset",
    "Frame",
    "Scale",
    "VideoReader",
    "augment",
    "open_dataset",
    "open_video",
    "read_frames",
    "to_float",
    "would_read",
]
