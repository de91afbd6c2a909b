"""What a video's container says: orientation, rate, gaps and depth."""

import gc
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch

from fastvp.data import open_video, read_frames
from fastvp.data.videos import _Clock
from tests.data.layouts import pan, write_video
from tests.data.support import error, frames_of, load

av = pytest.importorskip("av")


def timed(file, times, codec="mpeg4", rate=25, pixels="yuv420p", frames=None, **settings):
    """A video whose frames are at these multiples of 1 / rate."""
    frames = frames or [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in pan(len(times))]
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pixels
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for time, frame in zip(times, frames, strict=True):
            frame.pts, frame.time_base = int(time), 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def with_matrix(file, a, b, c, d):
    data = file.read_bytes()
    at = data.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    file.write_bytes(data[:at] + matrix + data[at + 36 :])
    return file


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), lambda x: x[..., ::-1]),
        ((1, 0, 0, -1), lambda x: x[..., ::-1, :]),
        ((-1, 0, 0, -1), lambda x: x[..., ::-1, ::-1]),
        ((0, 1, 1, 0), lambda x: x.swapaxes(2, 3)),
        ((0, -1, 1, 0), lambda x: np.rot90(x, 1, (2, 3))),
        ((0, -1, -1, 0), lambda x: x.swapaxes(2, 3)[..., ::-1, ::-1]),
    ],
)
def test_mirrored_tracks_are_shown_as_players_show_them(tmp_path, matrix, shown):
    file = write_video(tmp_path / "a.mp4", pan(3))
    plain = frames_of(file, 3)
    assert np.array_equal(frames_of(with_matrix(file, *matrix), 3), shown(plain))


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.avi", "mpeg4"), ("a.avi", "libx264"), ("a.mkv", "mpeg4"), ("a.ts", "libx264")],
)
def test_dropped_frames_end_clips_and_leave_the_rate(tmp_path, name, codec):
    rate = Fraction(30000, 1001)
    file = timed(tmp_path / name, np.r_[0:10, 11:21, 50:60], codec, rate)
    video = open_video(file, channels=3)
    assert video.rate == pytest.approx(rate, 1e-3)
    assert [frame.index for frame in video if frame.after_gap] == [10, 20]
    data = load(file, split="test")
    assert len(data.test) == 18
    assert "2 timestamp gaps" in data.describe()
    with pytest.raises(ValueError, match="timestamps"):
        video.last(11)


def test_uneven_timing_is_no_gap(tmp_path):
    file = timed(tmp_path / "a.mkv", np.cumsum([2, 3] * 10), rate=60)
    assert len(load(file, split="test").test) == 16


def test_a_clock_that_slips_back_and_recovers_has_no_gap():
    clock = _Clock([10])
    times = [0, 10, 20, 10, 20, 30, 60, 70, 100, 110, -900]
    assert [time for time in times if clock.jumps_to(time)] == [100, -900]


def test_dv_has_its_true_rate_and_pixel_aspect(tmp_path):
    frames = [av.VideoFrame(720, 576, "yuv420p") for _ in range(3)]
    video = open_video(timed(tmp_path / "a.dv", range(3), "dvvideo", frames=frames), channels=3)
    assert (video.rate, video.pixel_aspect, video.size) == (25, Fraction(16, 15), (576, 720))


@pytest.mark.parametrize(("pixels", "white"), [("gray10le", 1023), ("gray16le", 65535), ("gbrp12le", 4095)])
def test_deep_video_keeps_its_levels(tmp_path, pixels, white):
    ramp = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    stored = ramp if "gray" in pixels else np.stack([ramp, ramp.T, ramp[::-1]], -1)
    frames = [av.VideoFrame.from_ndarray(stored, pixels) for _ in range(2)]
    file = timed(tmp_path / "a.mkv", range(2), "ffv1", pixels=pixels, frames=frames)
    assert error(frames_of(file, 3)[0].transpose(1, 2, 0) * white, np.atleast_3d(stored)) < 1e-3
    assert open_video(file, channels=3).depth == 16


def test_hdr_is_named(tmp_path):
    file = timed(tmp_path / "a.mkv", range(6), "ffv1", pixels="yuv420p10le", color_trc=16)
    data = load(file, split="test")
    assert "HDR" in data.describe()
    assert error(data.test[0].permute(0, 2, 3, 1), pan(5) / 255) < 0.01


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_reads_after_its_parent_did(tmp_path):
    file = write_video(tmp_path / "a.mp4", pan(6, (240, 320)), "libx264")

    def read(_=None):
        gc.collect()  # whatever the parent left behind
        return len(read_frames(file, channels=3, size=(32, 32))[0])

    read()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=read, timeout=60, multiprocessing_context="fork"
    )
    assert list(loader) == [6]
