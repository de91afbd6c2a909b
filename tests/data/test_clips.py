"""Native sizes, crops, strides, cuts, and clips in users' own loaders."""

import shutil

import numpy as np
import pytest
import torch

from fastvp.data import DataOptions, open_video, read_frames, would_read
from tests.data import layouts
from tests.data.layouts import pan, write_frames
from tests.data.support import counts, every, load, seen


def coordinates(folder, length=20, size=(40, 60), name="a.npy"):
    """A video whose channels show each pixel's time, row and column."""
    np.save(folder / name, np.stack(np.indices((length, *size), np.uint8), -1))
    return folder / name


def test_native_keeps_each_video_at_its_own_size(tmp_path):
    videos = [pan(6, size, seed) for seed, size in enumerate([(16, 24), (33, 21), (16, 24)])]
    for number, frames in enumerate(videos):
        write_frames(tmp_path / str(number), frames)
    data = load(tmp_path, size="native", split="test")
    clips = data.test
    assert (data.size, clips.sizes, clips.smallest) == ((16, 24), [(16, 24), (33, 21)], (16, 21))
    assert clips.groups(range(6), 3) == [[0, 1, 4], [5], [2, 3]]
    for index in range(6):
        assert np.array_equal(
            clips.batch([index])[0].permute(0, 2, 3, 1), videos[index // 2][index % 2 :][:5]
        )
    assert data.fingerprint == load(tmp_path, split="test").fingerprint
    assert clips.crops((16, 21)).batch(range(6)).shape == (6, 5, 3, 16, 21)
    with pytest.raises(ValueError, match="--crop or --size"):
        clips.batch([0, 2])
    with pytest.raises(ValueError, match="fits them all is 16x21"):
        clips.crops((17, 8))


def test_moving_crops_pan_steadily_within_their_own_split(tmp_path):
    train = load(coordinates(tmp_path, 100)).train
    crops = train.crops((8, 12), seed=3, moving=True, shake=0)
    clips = torch.cat([crops.batch(range(len(crops)), epoch) for epoch in range(20)]).long()
    steps = clips[..., 0, 0].diff(dim=1)  # of time, row and column
    assert (steps == steps[:, :1]).all()
    assert set(steps[:, 0, 0].tolist()) == {-2, -1, 1, 2}
    assert set(steps[:, 0, 1].tolist()) == set(steps[:, 0, 2].tolist()) == set(range(-6, 7))
    assert 0.4 < steps[:, 0, 1:].any(1).float().mean() < 0.6
    assert set(clips[:, :, 1].diff(dim=-2).unique().tolist()) == {-1, 1}
    assert set(clips[:, :, 2].diff(dim=-1).unique().tolist()) == {-1, 1}
    assert clips.amax((0, 1, 3, 4)).tolist() == [every(train)[..., 0].max(), 39, 59]


def test_some_moving_crops_shake_by_a_pixel(tmp_path):
    train = load(coordinates(tmp_path, 100), split="train").train
    steady, shaky = (
        train.crops((38, 12), moving=True, shake=share).batch(range(96)).long() for share in (0, 0.15)
    )
    moved = (shaky - steady).abs().amax((1, 2, 3, 4))
    assert moved.max() == 1
    assert 0.05 < moved.float().mean() < 0.3


def test_a_crop_depends_on_seed_epoch_and_clip_alone(tmp_path):
    clips = load(coordinates(tmp_path), split="train").train
    first = clips.crops((8, 8), seed=1).batch([4, 9], epoch=2)
    assert torch.equal(first[1:], clips.crops((8, 8), seed=1).batch([9], epoch=2))
    assert not torch.equal(first, clips.crops((8, 8), seed=2).batch([4, 9], epoch=2))
    assert not torch.equal(first, clips.crops((8, 8), seed=1).batch([4, 9], epoch=3))
    time, top, left = first[0, 0, :, 0, 0].tolist()
    assert torch.equal(first[0], clips.batch([time])[0, ..., top : top + 8, left : left + 8])


def test_drawn_clips_crop_and_stride_too(tmp_path):
    path = layouts.moving_mnist(tmp_path)
    plain, strided = load(path, (10, 10), 1).train, load(path, (5, 5), 1, frame_stride=2).train
    assert torch.equal(strided.batch([3]), plain.batch([3])[:, ::2])
    assert torch.equal(plain.crops((64, 64)).batch([3]), plain.batch([3]))


def test_a_frame_stride_spaces_clips_and_predictions_alike(tmp_path):
    path = coordinates(tmp_path)
    data = load(path, split="test", frame_stride=3)
    assert every(data.test)[:, :, 0, 0, 0].tolist() == [list(range(n, n + 13, 3)) for n in range(8)]
    frames, rate = read_frames(path, channels=3, last=4, options=data.options)
    assert (frames[:, 0, 0, 0].tolist(), rate) == ([10, 13, 16, 19], 25 / 3)
    assert [frame.index for frame in open_video(path, channels=3, options=data.options)] == [*range(0, 20, 3)]


def test_no_clip_crosses_a_scene_cut_when_asked(tmp_path):
    scenes = [pan(12, (64, 96), seed) for seed in (0, 2000, 20)]
    np.save(tmp_path / "a.npy", np.concatenate(scenes))
    plain, cut = (load(tmp_path, split="train", scene_cuts=on) for on in (False, True))
    assert (len(plain.train), plain.fingerprint) == (32, cut.fingerprint)
    assert np.array_equal(every(cut.train), [scene[n : n + 5] for scene in scenes for n in range(8)])
    assert "2 scene cuts, before a.npy frame 12" in cut.describe()


def test_clips_are_a_torch_dataset(tmp_path):
    clips = load(coordinates(tmp_path), split="train").train.crops((8, 8))
    clips.set_epoch(5)
    (batch,) = torch.utils.data.DataLoader(clips, batch_size=16)
    assert torch.equal(batch, clips.batch(range(16), epoch=5) / 255)
    assert torch.equal(clips[-1], batch[-1])


def test_renamed_training_videos_are_never_test_clips(tmp_path):
    folder = layouts.frame_folders(tmp_path)
    before = load(folder)
    ids = before.frame_ids("train", "val")
    assert before.excluding(ids) is before
    leaked = 0
    for turn in range(4):
        for video in list(folder.iterdir()):
            video.rename(f"{video}{turn}")
        after = load(folder)
        leaked += seen(after.test) != seen(before.test)
        assert seen(after.excluding(ids).test) == seen(before.test)
    assert leaked
    with pytest.raises(ValueError, match="trained on"):
        after.excluding(after.frame_ids("train", "val", "test")).require("test")


def test_a_run_inside_the_footage_is_not_footage(tmp_path):
    folder = layouts.frame_folders(tmp_path)
    before = load(folder)
    run = shutil.copytree(folder / "take 0", folder / "runs" / "first")
    (run / "run.yaml").write_text("format: 1\nsource:\n  fingerprint: abc\n")
    (folder / "take 1" / "run.yaml").write_text("viscosity: 3\n")
    after = load(folder)
    assert (after.fingerprint, counts(after)) == (before.fingerprint, counts(before))
    assert would_read(folder, folder / "next.mp4")
    assert not any(
        would_read(folder, file) for file in (run / "a.mp4", folder / "a.json", tmp_path / "a.mp4")
    )


def test_the_reader_marks_gaps_and_last_never_crosses_one(tmp_path):
    write_frames(tmp_path, pan(9), numbers=[0, 1, 2, 3, 4, 5, 8, 9, 10])
    (tmp_path / "2.png").write_bytes(b"damaged")
    video = open_video(tmp_path, channels=3, options=DataOptions())
    assert [frame.index for frame in video if frame.after_gap] == [3, 6]
    assert np.array_equal(video.last(5, at_least=2).permute(0, 2, 3, 1), pan(9)[6:])
    with pytest.raises(ValueError, match=r"gap before 8\.png"):
        video.last(4)
