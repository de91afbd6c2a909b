import numpy as np

from fastvp.data import DataOptions, open_dataset, read_frames, to_float

SPLITS = ("train", "val", "test")


def load(path, frames=(4, 1), channels=3, size=None, **options):
    shape = {"in_frames": frames[0], "out_frames": frames[1], "channels": channels, "size": size}
    return open_dataset(path, **shape, options=DataOptions(**options))


def counts(data):
    return tuple(len(getattr(data, split)) for split in SPLITS)


def every(clips):
    """All the clips, as (N, T, H, W, C)."""
    return clips.batch(range(len(clips))).permute(0, 1, 3, 4, 2).numpy()


def seen(clips):
    """The distinct frames."""
    return {frame.tobytes() for clip in every(clips) for frame in clip}


def assert_apart(data):
    train, val, test = (seen(getattr(data, split)) for split in SPLITS)
    assert not (train & val or train & test or val & test)


def error(found, expected):
    return np.abs(np.asarray(found, float) - expected).mean()


def frames_of(path, channels=1, last=None, clip=None, **options):
    """What `predict` reads, as float (T, C, H, W)."""
    frames, _ = read_frames(path, channels=channels, last=last, clip=clip, options=DataOptions(**options))
    return to_float(frames).numpy()
