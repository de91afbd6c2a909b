import itertools
import os
import shutil
import signal
import sys
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("av")
pytest.importorskip("matplotlib")

import av
from matplotlib.figure import Figure
from PIL import Image

from fastvp import cli
from fastvp.models.base import PatchMotion
from fastvp.models.checkpoint.files import load, save
from fastvp.models.presets import create_model
from fastvp.output import progress
from fastvp.output.figures import draw_comparison, draw_heat_map
from fastvp.output.formats import Display
from fastvp.output.outputs import Outputs
from fastvp.output.pictures import UNIT, to_pictures
from fastvp.training.rollout import roll_out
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
    with Outputs(tmp_path / "input", None) as outputs:
        out = tmp_path / f"pipe:100%d é{suffix}"
        files = outputs.write_frames(out, zip("abc", frames, strict=True), Display(10.0))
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
    draw_heat_map(tmp_path / "h.png", frames[0], frames, PatchMotion(torch.randn(20, 2, 2), 4, (4, 0)), UNIT)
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
        ((run, "in.npy", "--out", "a.gif", "--frames", 10**7), "at most 100,000"),
        ((run, "in.npy", "--out", "a.gif", "--side-by-side"), "goes with --every-frame"),
        ((run, "in.npy", "--out", "a.gif", "--every-frame", "--hold-back", 0), "--hold-back is for one"),
        ((run, "frames", "--out", "a.mp4", "--every-frame", "--frames", 2), "no 6 consecutive frames"),
        ((run, "in.npy", "--out", footage), "training data"),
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


def predictions_along(run, frames, ahead=1):
    """Of each frame from the first that has enough before it."""
    windows = frames[:-ahead].unfold(0, 4, 1).movedim(-1, 1)
    with torch.no_grad():
        return load(run)(windows, ahead)[:, -1].clamp(0, 1)


@pytest.mark.parametrize("ahead", [1, 3])
def test_every_frame_beside_its_truth_and_error(footage, run, tmp_path, ahead):
    np.save(tmp_path / "in.npy", np.load(footage)[:10])
    options = ["--every-frame", "--side-by-side", "--frames", ahead, "--device", "cpu"]
    fastvp("predict", run, tmp_path / "in.npy", "--out", tmp_path / "a.npy", *options)
    truth, predicted = (
        frames_of(footage)[3 + ahead : 10],
        predictions_along(run, frames_of(footage)[:10], ahead),
    )
    wanted = torch.cat([truth, predicted, (truth - predicted).abs()], -1)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "a.npy")), wanted)


def test_progress_is_reported_as_time_passes(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count(0, 2).__next__))
    assert list(progress.with_progress("abcd", 4)) == list("abcd")
    assert capsys.readouterr().err.startswith("frame 2 of 4 (50%), 0.5 a second, 0:00:04 left\nframe 4 of 4")


def test_nothing_is_predicted_across_a_gap(footage, run, tmp_path):
    (source := tmp_path / "in").mkdir()
    for number in (*range(6), *range(20, 25), 40, 41):
        Image.fromarray(np.load(footage)[number]).save(source / f"{number}.png")
    fastvp("predict", run, source, "--out", tmp_path / "a.npy", "--every-frame", "--device", "cpu")
    wanted = torch.cat(
        [predictions_along(run, frames_of(footage)[part]) for part in (slice(6), slice(20, 25))]
    )
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "a.npy")), wanted)
    with pytest.raises(ValueError, match="gap before"):
        fastvp("predict", run, source, "--out", tmp_path / "a.npy")


@pytest.mark.parametrize(("size", "aspect"), [("native", Fraction(4, 3)), ("32x32", 2)])
def test_the_frame_rate_and_the_shape_on_screen_are_kept(run, tmp_path, size, aspect):
    rate = Fraction(30000, 1001)
    with Outputs(tmp_path / "input", None) as outputs:
        frames = [("", frame) for frame in torch.rand(1, 3, 32, 48).expand(7, -1, -1, -1)]
        outputs.write_frames(tmp_path / "in.mp4", frames, Display(float(rate), pixel_aspect=Fraction(4, 3)))
    fastvp("predict", run, tmp_path / "in.mp4", "--out", tmp_path / "a.mp4", "--every-frame", "--size", size)
    with av.open(tmp_path / "a.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.frames, stream.average_rate, stream.sample_aspect_ratio) == (3, rate, aspect)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_pictures_keep_their_depth(tmp_path, channels):
    (source := tmp_path / "in").mkdir()
    for number in range(4):
        Image.fromarray(np.random.default_rng(number).integers(0, 65536, (16, 16), np.uint16)).save(
            source / f"{number}.png"
        )
    save(
        create_model("mmvp-ucf", channels=channels, **NARROW["mmvp"]), model := tmp_path / "model.safetensors"
    )
    for name in ("a.npy", "a.png", "a.mp4"):
        fastvp("predict", model, source, "--out", tmp_path / name)
    with av.open(tmp_path / "a.png") as container:
        found = next(container.decode(video=0)).to_ndarray(format="rgb48le" if channels == 3 else "gray16le")
    wanted = np.load(tmp_path / "a.npy")[0].transpose(1, 2, 0).squeeze()
    np.testing.assert_allclose(found, wanted * 65535, atol=0.51)
    with av.open(tmp_path / "a.mp4") as container:
        assert next(container.decode(video=0)).format.name == "yuv420p10le"


def test_a_bare_checkpoint_runs_at_its_training_size(footage, tmp_path):
    model = create_model("mmvp-ucf", **NARROW["mmvp"])
    model.training_size = (20, 24)
    save(model, tmp_path / "model.safetensors")
    for options, size in ((), (20, 24)), (("--size", "native"), (32, 32)):
        fastvp("predict", tmp_path / "model.safetensors", footage, "--out", tmp_path / "a.npy", *options)
        assert np.load(tmp_path / "a.npy").shape[2:] == size


def exit_of(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["fastvp", *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's always-full device")
@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a.png", "a.npy", "f.png", "f.pdf"])
def test_a_full_disk_names_the_file(footage, run, tmp_path, monkeypatch, name):
    (full := tmp_path / name).symlink_to("/dev/full")
    out, figure = (full, tmp_path / "f.svg") if name[0] == "a" else (tmp_path / "a.npy", full)
    message = exit_of(monkeypatch, "predict", run, footage, "--out", out, "--figure", figure)
    assert message == f"error: [Errno 28] No space left on device: '{full}'"
    assert set(tmp_path.iterdir()) <= {full}


@pytest.mark.parametrize("name", ["a.mp4", "a.png"])
def test_sigterm_leaves_no_temporary_files(footage, run, tmp_path, monkeypatch, name):
    def stopped(frames, total):
        yield from itertools.islice(frames, 3)
        assert list(tmp_path.iterdir()) and callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(progress, "with_progress", stopped)
    assert exit_of(monkeypatch, "predict", run, footage, "--out", tmp_path / name, "--frames", 9) == 143
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    ["train mmvp-ucf --out a --out=b", "eval a --frames 1 --frames 2", "predict a b --out c.gif --out d.gif"],
)
def test_an_option_given_twice_is_refused(arguments, monkeypatch):
    assert "is given 2 times" in exit_of(monkeypatch, *arguments.split())


def test_masked_cells_are_fed_back_as_in_training(footage, run, tmp_path):
    frames = frames_of(footage)[:8]
    land = torch.zeros(3, 32, 32, dtype=torch.bool)
    land[:, :9] = True
    np.save(tmp_path / "sea.npy", (280 + 20 * frames).masked_fill(land, torch.nan).numpy())
    observed = frames[None].masked_fill(land, 0)
    with torch.no_grad():
        wanted = 280 + 20 * roll_out(load(run), observed[:, :4], observed[:, 4:], land[None, None])[0]
    options = ["--out", tmp_path / "a.npy", "--scale", "280,20", "--frames", 4, "--mask-missing"]
    for mode, first in (["--hold-back", 4], 0), (["--every-frame"], 3):
        fastvp("predict", run, tmp_path / "sea.npy", *options, *mode)
        np.testing.assert_allclose(np.load(tmp_path / "a.npy"), wanted[first:], atol=2e-3)
