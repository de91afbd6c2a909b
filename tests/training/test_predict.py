import shutil

import numpy as np
import pytest
import torch

pytest.importorskip("av")
pytest.importorskip("matplotlib")

import av
from matplotlib.figure import Figure
from PIL import Image

from fastvp.models.checkpoint.files import load, save
from fastvp.models.presets import create_model
from fastvp.output.figures import draw_comparison, draw_heat_map
from fastvp.output.formats import frame_files, write_frames
from fastvp.output.pictures import UNIT, to_pictures
from tests.data import layouts
from tests.training.support import NARROW, contents, fastvp


def frames_of(footage):
    return torch.from_numpy(np.load(footage)).permute(0, 3, 1, 2) / 255


@pytest.fixture
def drawn(monkeypatch):
    """The figures that get saved."""
    figures, real = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), real(f, *a, **k)))
    return figures


def pictures_in(figure):
    return [np.asarray(image.get_array()) for panel in figure.axes for image in panel.images]


@pytest.mark.parametrize("held", [0, 7])
def test_it_continues_the_input(footage, run, tmp_path, held):
    out = tmp_path / "new" / "next.NPY"
    fastvp("predict", run, footage, "--out", out, "--frames", 3, "--hold-back", held, "--device", "cpu")
    with torch.no_grad():
        wanted = load(run)(frames_of(footage)[None, 96 - held : 100 - held], 3)[0].clamp(0, 1)
    torch.testing.assert_close(torch.from_numpy(np.load(out)), wanted)


def test_the_observed_frames_are_enough(run, tmp_path, drawn):
    source = layouts.write_frames(tmp_path / "in", layouts.pan(4, (21, 35)))
    fastvp(
        "predict",
        run,
        source,
        "--out",
        tmp_path / "a.png",
        "--size",
        "native",
        "--figure",
        tmp_path / "f.svg",
    )
    assert Image.open(tmp_path / "a.png").size == (35, 21) and len(pictures_in(drawn[0])) == 5
    with pytest.raises(ValueError, match="has 4 frames; the model observes 4, and --hold-back 1 more"):
        fastvp("predict", run, source, "--out", tmp_path / "a.png", "--hold-back", 1)


@pytest.mark.parametrize("size", [(32, 48), (21, 35), (1, 2)])
@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("suffix", [".mp4", ".gif", ".png"])
def test_formats_keep_frames_size_and_colour(tmp_path, suffix, channels, size):
    colours = torch.tensor([[0.9, 0.1, 0.3], [0.2, 0.7, 0.1], [0.5, 0.4, 1.0]])[:, :channels]
    frames = colours[..., None, None].expand(-1, -1, *size)
    files = frame_files(tmp_path / f"pipe:100%d é{suffix}", 3)
    write_frames(files, frames, 10.0, UNIT)
    found = []
    for path in files:
        with path.open("rb") as file, av.open(file) as container:
            found += [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            assert suffix != ".mp4" or container.streams.video[0].average_rate == 10
    wanted = to_pictures(frames).astype(int)
    assert np.shape(found) == wanted.shape == (3, size[0], size[1] * (2 if channels == 2 else 1), 3)
    assert np.abs(np.stack(found) - wanted).mean() <= (4 if suffix == ".mp4" else 0)


def test_both_figures_show_the_right_frames(footage, run, tmp_path, drawn):
    files = ["--out", tmp_path / "a.npy", "--figure", tmp_path / "f.png", "--heatmap", tmp_path / "h.pdf"]
    fastvp("predict", run, footage, *files, "--frames", 2, "--patch", "20,3", "--device", "cpu")
    frames, predicted = frames_of(footage), torch.from_numpy(np.load(tmp_path / "a.npy"))
    comparison, heat = map(pictures_in, drawn)
    np.testing.assert_array_equal(comparison[:8], to_pictures(torch.cat([frames[94:], predicted])))
    np.testing.assert_allclose(comparison[8:], (predicted - frames[98:]).abs().mean(1), atol=1e-6)
    with torch.no_grad():
        row = load(run).matrices(frames[None, 94:98]).future[0, 0, 1]
    np.testing.assert_array_equal(heat[:2], to_pictures(frames[97:99]))
    np.testing.assert_allclose(heat[2], row.softmax(0).view(2, 2), rtol=1e-5)
    assert drawn[1].axes[0].patches[0].get_xy() == (15.5, -0.5)
    assert (tmp_path / "h.pdf").read_bytes().startswith(b"%PDF")


def test_figures_of_long_two_channel_clips(tmp_path, drawn):
    frames = torch.rand(40, 2, 8, 8)
    draw_comparison(tmp_path / "f.png", frames[:2], frames, frames[:5], UNIT)
    draw_heat_map(tmp_path / "h.png", frames[0], frames, torch.randn(20, 2, 2), (1, 0), 4, UNIT)
    assert [len(pictures_in(figure)) for figure in drawn] == [2 + 2 + 10 + 2, 1 + 2 * 4]


def test_a_failure_destroys_nothing(footage, run, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("disk full")

    for name in ("a_001.png", "f.png"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    monkeypatch.setattr(Figure, "savefig", full)
    with pytest.raises(OSError, match="disk full"):
        fastvp(
            "predict",
            run,
            footage,
            "--frames",
            2,
            "--out",
            tmp_path / "a.png",
            "--figure",
            tmp_path / "f.png",
        )
    assert contents(tmp_path) == before


def test_bad_requests_are_named_and_write_nothing(footage, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(footage, "in.npy")
    (tmp_path / "link.npy").symlink_to("in.npy")
    layouts.write_frames(tmp_path / "frames", layouts.pan(5))
    save(create_model("siam-human", **NARROW["siam"]), "siam.safetensors")
    before = contents(tmp_path)
    for arguments, message in [
        ((run, "in.npy", "--out", "in.npy"), "is the input"),
        ((run, "in.npy", "--out", "link.npy"), "is the input"),
        ((run, "frames", "--out", "frames/0.png"), "is in the input"),
        ((run, "in.npy", "--out", "a.png", "--figure", "./a.png"), "two outputs"),
        ((run, "in.npy", "--out", "a.avi"), "--out must end in .mp4"),
        ((run, "in.npy", "--out", "a.gif", "--figure", "f.gif"), "--figure must end in"),
        ((run, "in.npy", "--out", "a.gif", "--heatmap", "h.png", "--patch", "32,0"), "to 31,31"),
        ((run, "in.npy", "--out", "a.gif", "--patch", "1,1"), "add --heatmap"),
        (("siam.safetensors", "in.npy", "--out", "a.gif", "--heatmap", "h.png"), "holds a SIAM"),
    ]:
        with pytest.raises(ValueError, match=message):
            fastvp("predict", *arguments)
    assert contents(tmp_path) == before


def test_a_scale_makes_an_array_a_field(footage, run, tmp_path):
    np.save(tmp_path / "kelvin.npy", 280 + 20 * frames_of(footage).numpy())
    fastvp("predict", run, tmp_path / "kelvin.npy", "--scale", "280,20", "--out", tmp_path / "a.npy")
    with torch.no_grad():
        wanted = 280 + 20 * load(run)(frames_of(footage)[None, -4:])[0]
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), wanted, atol=0.1)
