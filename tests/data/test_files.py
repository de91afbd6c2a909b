"""Videos and pictures as people really save them."""

import struct

import numpy as np
import pytest

from fastvp.data import DataOptions, read_frames
from tests.data import layouts
from tests.data.layouts import grey, pan, write_frames, write_video
from tests.data.support import assert_apart, counts, error, every, load


def read(path, channels=3, **settings):
    return read_frames(path, channels=channels, **settings)[0].permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    "name",
    ["{}.png", "кадр {} 帧.PNG", "2538-5_{}.bmp", "shot_{}_cam2.tif", "{0}_t{0}00.png", "[a]{:05d}.png"],
)
def test_frames_are_ordered_by_number_among_stray_files(tmp_path, name):
    folder = write_frames(tmp_path / "мой фильм (1)", pan(12), name, range(95, 107))
    write_frames(folder, pan(1, seed=9), "cover.png")
    for stray in ("Thumbs.db", ".DS_Store", "._" + name.format(96), "notes.txt"):
        (folder / stray).write_bytes(b"stray")
    data = load(folder, (4, 8), split="test")
    assert np.array_equal(every(data.test), [pan(12)])
    assert "cover.png" in data.describe()
    write_frames(folder, pan(2, seed=9), "screenshot {}.png")
    assert np.array_equal(read(folder, last=4), pan(12)[-4:])


def test_grey_rgba_16_bit_and_odd_sized_frames_mix(tmp_path):
    colour, plain = pan(1), grey(1)
    rgba = np.concatenate([colour, np.full_like(colour[..., :1], 255)], -1)
    for n, frames in enumerate([colour, rgba, plain, plain.astype(np.uint16) * 257]):
        write_frames(tmp_path, frames, f"{n}.png")
    write_frames(tmp_path, colour.repeat(2, 1).repeat(2, 2), "4.JPG")
    found = np.rint(read(tmp_path) * 255)
    assert np.array_equal(found[:4], [colour[0], colour[0], *[plain[0, ..., None].repeat(3, -1)] * 2])
    assert error(found[4], colour[0]) < 4
    luma = pytest.importorskip("PIL.Image").fromarray(colour[0]).convert("L")
    assert error(read(tmp_path, 1)[0, ..., 0] * 255, np.asarray(luma)) < 0.01


def test_a_value_range_opens_up_12_bit_frames(tmp_path):
    write_frames(tmp_path, grey(2).astype(np.uint16) * 16)
    assert error(read(tmp_path, 1, options=DataOptions(value_range=(0, 4080)))[..., 0], grey(2) / 255) < 1e-6


def test_photos_are_turned_upright(tmp_path):
    image = pytest.importorskip("PIL.Image")
    exif = image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    for n, frame in enumerate(pan(2)):
        image.fromarray(frame).save(tmp_path / f"IMG_{n}.JPG", exif=exif)
    assert error(read(tmp_path), np.rot90(pan(2), -1, (1, 2))) < 6


def test_phone_video_is_turned_upright(tmp_path):
    file = write_video(tmp_path / "IMG: 1%d.MOV", pan(6), rate=30)
    plain = read(file)
    data = file.read_bytes()
    matrix = data.index(b"tkhd") + 44
    clockwise = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    file.write_bytes(data[:matrix] + clockwise + data[matrix + 36 :])
    assert np.array_equal(read(file), np.rot90(plain, -1, (1, 2)))
    assert read_frames(file, channels=3)[1] == 30


@pytest.mark.parametrize("claimed", [3, 2_000_000_000])
def test_the_headers_frame_count_is_ignored(tmp_path, claimed):
    file = write_video(tmp_path / "a.avi", pan(12))
    data = bytearray(file.read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    file.write_bytes(data)
    assert len(load(file, split="test").test) == 8


def test_corrupt_and_short_videos_are_named_and_the_rest_are_used(tmp_path):
    folder = layouts.video_folder(tmp_path)
    (folder / "cut off.mp4").write_bytes((folder / "take 0.mp4").read_bytes()[:200])
    (folder / "empty.avi").touch()
    (folder / "gone.mp4").symlink_to(tmp_path / "nowhere")
    write_video(folder / "brief.mp4", pan(3))
    np.save(folder / "poses.npy", np.zeros((12, 17, 2)))
    data = load(folder)
    assert counts(data) == (16, 8, 8)
    for text in (
        "cut off.mp4 can't be",
        "empty.avi is empty",
        "gone.mp4",
        "brief.mp4: too short",
        "poses.npy",
    ):
        assert text in data.describe()
    with pytest.raises(ValueError, match=r"cut off\.mp4 can't be decoded"):
        load(folder / "cut off.mp4")


@pytest.mark.parametrize("damage", ["overwritten", "truncated"])
def test_damaged_frames_of_a_video_reach_no_clip(tmp_path, damage):
    file = write_video(tmp_path / "a.avi", pan(40))
    sound = {frame.tobytes() for frame in read(file)}
    with pytest.importorskip("av").open(str(file)) as container:
        packet = list(container.demux())[24]
        middle, end = packet.pos + packet.size // 2, packet.pos + packet.size
    data = file.read_bytes()
    file.write_bytes(data[:middle] + (bytes(end - middle) + data[end:] if damage == "overwritten" else b""))
    data = load(file, split="test")
    assert len(data.test) >= 20
    assert {frame.tobytes() for clip in every(data.test) for frame in clip} <= sound
    assert "a.avi is damaged" in data.describe()


def test_no_clip_crosses_a_missing_or_corrupt_frame(tmp_path):
    write_frames(tmp_path, pan(17))
    (tmp_path / "5.png").unlink()
    (tmp_path / "11.png").write_bytes((tmp_path / "11.png").read_bytes()[:200])
    data = load(tmp_path, split="test")
    assert np.array_equal(every(data.test), [pan(17)[n : n + 5] for n in (0, 6, 12)])
    assert "before 6.png" in data.describe()
    assert "11.png can't be decoded" in data.describe()
    assert np.array_equal(read(tmp_path, last=5), pan(17)[12:])
    with pytest.raises(ValueError, match=r"11\.png"):
        read(tmp_path, last=6)


def test_a_playlist_is_not_followed_to_other_files(tmp_path):
    write_video(tmp_path / "other.mp4", pan(6))
    (tmp_path / "list.avi").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(ValueError, match=r"list\.avi"):
        read(tmp_path / "list.avi")


def test_a_video_and_its_extracted_frames_stay_in_one_split(tmp_path):
    for seed in range(3):
        write_frames(tmp_path / f"v{seed}", read(write_video(tmp_path / f"v{seed}.mp4", pan(6, seed=seed))))
    for seed in range(4):
        assert_apart(load(tmp_path, split_seed=seed))


def test_read_frames_keeps_the_last_of_one_video(tmp_path):
    folder = layouts.video_folder(tmp_path)
    assert np.array_equal(read(folder, last=3, clip=2), read(folder / "take 2.mp4")[-3:])
    with pytest.raises(ValueError, match="--clip, 0 to 3"):
        read(folder)


def test_a_path_without_footage_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="typo"):
        load(tmp_path / "typo")
    with pytest.raises(ValueError, match="found no video"):
        load(tmp_path)
