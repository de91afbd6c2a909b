"""TIFF, deep pictures, tensors, MATLAB files, and arrays with more than one reading."""

import gzip
import os
import shutil

import numpy as np
import pytest
import torch

from fastvp.data import DataOptions, open_video
from tests.data import layouts
from tests.data.layouts import grey, pan, write_frames, write_hdf5, write_video
from tests.data.support import counts, error, every, frames_of, load

tifffile = pytest.importorskip("tifffile")
Image = pytest.importorskip("PIL.Image")
RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)


def appended(file, frames):
    for frame in frames:
        tifffile.imwrite(file, frame, append=True)


def by_pillow(file, frames, **settings):
    first, *rest = map(Image.fromarray, frames)
    first.save(file, save_all=True, append_images=rest, **settings)


@pytest.mark.parametrize(
    "write",
    [
        tifffile.imwrite,
        appended,
        lambda file, x: by_pillow(file, x, compression="tiff_lzw"),
        lambda file, x: tifffile.imwrite(file, x, compression="zlib", tile=(16, 16), bigtiff=True),
        lambda file, x: tifffile.imwrite(file, x, imagej=True, truncate=True, metadata={"axes": "TYX"}),
        lambda file, x: tifffile.imwrite(file, x[:, None], ome=True, metadata={"axes": "TCYX"}),
        lambda file, x: tifffile.imwrite(file, 255 - x, photometric="miniswhite"),
        lambda file, x: tifffile.imwrite(file, x, colormap=np.tile(np.arange(256, dtype="u2") * 257, (3, 1))),
        lambda file, x: tifffile.imwrite(file, x.astype("u2") * 257, byteorder=">"),
        lambda file, x: tifffile.imwrite(file, x[..., None].repeat(3, -1), photometric="rgb"),
    ],
)
def test_each_tiff_stack_is_a_video(tmp_path, write):
    for seed in range(3):
        write(tmp_path / f"{seed}.tif", grey(7, seed=seed))
    assert counts(load(tmp_path, channels=1)) == (3, 3, 3)
    assert error(frames_of(tmp_path, clip=1)[:, 0], grey(7, seed=1) / 255) < 1e-6
    assert error(frames_of(tmp_path / "2.tif", last=2)[:, 0], grey(7, seed=2)[-2:] / 255) < 1e-6


def test_the_slices_of_a_hyperstack_are_asked_about(tmp_path):
    volume = np.stack([grey(6, seed=z) for z in range(2)], 1)
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, metadata={"axes": "TZYX"})
    with pytest.raises(ValueError, match="TNHW"):
        frames_of(tmp_path)
    assert error(frames_of(tmp_path, clip=1, axes="TNHW")[:, 0], volume[:, 1] / 255) < 1e-6


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "1", "CMYK", "LA"])
def test_a_single_tiff_looks_as_pillow_shows_it(tmp_path, mode):
    ops = pytest.importorskip("PIL.ImageOps")
    for orientation in range(1, 9):
        file = tmp_path / f"{orientation}.tif"
        Image.fromarray(pan(1, (16, 16))[0]).convert(mode).save(
            file, compression="tiff_lzw", tiffinfo={274: orientation}
        )
    shown = [
        np.asarray(ops.exif_transpose(Image.open(file)).convert("RGB")) for file in sorted(tmp_path.iterdir())
    ]
    assert error(frames_of(tmp_path, 3).transpose(0, 2, 3, 1) * 255, np.array(shown)) < 1e-4


def test_a_geotiffs_nodata_is_a_mask(tmp_path):
    for n, frame in enumerate(grey(5).astype("i2")):
        frame[0] = -9999
        tifffile.imwrite(tmp_path / f"{n}.tif", frame, extratags=[(42113, "s", 0, "-9999")])
    data = load(tmp_path, channels=1, split="train", standardise=True)
    assert data.train.masked
    assert data.scale.mean == pytest.approx(grey(5)[:, 1:].mean())


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_an_animated_picture_is_a_video(tmp_path, suffix):
    for seed in range(2):
        by_pillow(tmp_path / f"{seed}.{suffix}", pan(6, seed=seed), lossless=True)
    assert error(frames_of(tmp_path, 3, clip=1).transpose(0, 2, 3, 1), pan(6, seed=1) / 255) < 1e-6


def png(file, values):
    file.write_bytes(pytest.importorskip("imagecodecs").png_encode(values))


def ppm(file, values):
    file.write_bytes(b"P%d 32 32 1023\n" % (3 + values.ndim) + values.astype(">u2").tobytes())


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(("suffix", "write"), [("png", png), ("tif", tifffile.imwrite), ("ppm", ppm)])
def test_deep_pictures_keep_every_level(tmp_path, suffix, write, colour):
    values = np.stack([RAMP, RAMP.T, RAMP[::-1]], -1) if colour else RAMP
    for n in range(5):
        write(tmp_path / f"{n}.{suffix}", values)
    found = frames_of(tmp_path, 3, value_range="0,1023")[0].transpose(1, 2, 0)
    assert error(found * 1023, np.atleast_3d(values)) < 1e-3
    data = load(tmp_path, split="test")
    assert open_video(tmp_path, channels=3).depth == 16
    assert len(np.unique(every(data.test))) == 1024
    assert ("--value-range" in data.describe()) == (suffix != "ppm")


@pytest.mark.parametrize(
    "build",
    [layouts.video_file, layouts.frame_folders, layouts.array_file, layouts.ucf_mmvp, layouts.kth_hickle],
)
def test_range_and_standardising_apply_to_every_kind_of_input(tmp_path, build):
    path = build(tmp_path)
    plain = every(load(path).test).astype(float)
    assert error(every(load(path, value_range="50,150").test), ((plain - 50) / 100).clip(0, 1)) < 1e-6
    field = load(path, standardise=True)
    assert error(every(field.test) * field.scale.std + field.scale.mean, plain) < 1e-4
    assert abs(every(field.train).mean()) < 0.5


@pytest.mark.parametrize(
    "write",
    [
        lambda file, x: torch.save(x, file),
        lambda file, x: torch.save({"video": x.permute(0, 3, 1, 2) / 255, "fps": 25}, file),
        lambda file, x: torch.save(list(x.bfloat16()), file),
        lambda file, x: torch.save(x, file, _use_new_zipfile_serialization=False),
    ],
)
def test_tensors_open(tmp_path, write):
    write(tmp_path / "a.pt", torch.from_numpy(pan(12)))
    assert error(frames_of(tmp_path, 3).transpose(0, 2, 3, 1), pan(12) / 255) < 1e-6


def test_a_tensor_file_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Call(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="could run code"):
        frames_of(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_matlab_files_open_in_matlabs_axis_order(tmp_path):
    savemat = pytest.importorskip("scipy.io").savemat
    movie = pan(12).transpose(1, 2, 3, 0)
    savemat(tmp_path / "old.mat", {"movie": movie, "fps": 25, "name": "a"}, do_compression=True)
    with pytest.importorskip("h5py").File(tmp_path / "new.mat", "w", userblock_size=512) as root:
        root["movie"] = movie.T
    with open(tmp_path / "new.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    for name in ("old.mat", "new.mat"):
        assert error(frames_of(tmp_path / name, 3).transpose(0, 2, 3, 1), pan(12) / 255) < 1e-6
    savemat(tmp_path / "grey.mat", {"movie": movie[:, :, 0]})
    with pytest.raises(ValueError, match="THW or HWT"):
        frames_of(tmp_path / "grey.mat")


def test_labels_and_weights_beside_videos_are_not_footage(tmp_path):
    folder = layouts.video_folder(tmp_path)
    before = load(folder).fingerprint
    torch.save(torch.rand(64, 3, 7, 7), folder / "weights.pt")
    for n in range(6):
        np.save(folder / f"depth{n}.npy", np.zeros((8, 8)))
    assert load(folder).fingerprint == before


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar", "gz"])
def test_an_archive_is_named_as_one(tmp_path, form):
    video = write_video(tmp_path / "in" / "a.avi", pan(6))
    (tmp_path / "out").mkdir()
    if form == "gz":
        (tmp_path / "out" / "a.nc.gz").write_bytes(gzip.compress(video.read_bytes()))
    else:
        shutil.make_archive(tmp_path / "out" / "a", form, video.parent)
    for path in (tmp_path / "out", *(tmp_path / "out").iterdir()):
        with pytest.raises(ValueError, match="is an archive; unpack it"):
            load(path)


@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (lambda x: x[..., 1], {}),
        (lambda x: x[None, ..., 1], {}),
        (lambda x: x[..., 1:2], {}),
        (lambda x: x[..., 1].T, {"axes": "WH"}),
    ],
)
def test_one_array_a_file_is_a_sequence(tmp_path, arrange, options):
    for n, frame in zip([0, 1, 2, 3, 4, 5, 8, 9], pan(8), strict=True):
        np.save(tmp_path / f"u_{n * 0.25:g}.npy", arrange(frame))
    data = load(tmp_path, channels=1, split="test", **options)
    assert np.array_equal(every(data.test)[..., 0], [grey(8)[:5], grey(8)[1:6]])


def test_numbered_frames_within_a_file_are_a_sequence(tmp_path):
    file = write_hdf5(tmp_path / "a.h5", **{f"step {n}/u": frame for n, frame in enumerate(grey(12))})
    assert error(frames_of(file)[:, 0], grey(12) / 255) < 1e-6


@pytest.mark.parametrize(
    ("arrange", "axes"),
    [
        (lambda x: x[..., 1].transpose(0, 2, 3, 1), "NHWT"),
        (lambda x: x.swapaxes(0, 1), "TNHWC"),
        (lambda x: x[0].transpose(1, 2, 3, 0), "HWCT"),
        (lambda x: x.transpose(0, 2, 3, 4, 1), "NHWCT"),
    ],
)
def test_the_hint_for_an_ambiguous_array_includes_the_right_order(tmp_path, arrange, axes):
    np.save(tmp_path / "a.npy", arrange(np.stack([pan(7, seed=5 * seed) for seed in range(9)])))
    with pytest.raises(ValueError, match=axes):
        frames_of(tmp_path, 3, clip=0)
    assert len(frames_of(tmp_path, 3, clip=0, axes=axes)) == 7


def test_predrnns_sequences_stay_apart(tmp_path):
    for split, count in (("train", 3), ("valid", 1), ("test", 2)):
        starts = [[[6 * n + offset, 3] for n in range(count)] for offset in (0, 3)]
        frames = grey(6 * count, seed=count)[:, None] / 255
        np.savez(
            tmp_path / f"moving-mnist-{split}.npz", input_raw_data=frames, clips=starts, dims=[[1, 32, 48]]
        )
    assert counts(load(tmp_path, (3, 3), 1)) == (3, 1, 2)


@pytest.mark.parametrize("size", [8, 32])
def test_own_pairs_are_not_taxibj(tmp_path, size):
    flows = np.random.default_rng(0).random((3, 4, 2, size, size), "f4")
    np.savez(tmp_path / "uv.npz", X_train=flows, Y_train=flows, X_test=flows, Y_test=flows)
    assert np.array_equal(frames_of(tmp_path / "uv.npz", 2, clip=0)[:4], flows[0])
    assert load(tmp_path / "uv.npz", channels=2).kind == "arrays"


def test_own_subjects_are_not_human36m(tmp_path):
    write_frames(tmp_path, pan(12), "S1_Walking_{:06d}.png")
    assert open_video(tmp_path, channels=3, options=DataOptions()).length == 12
