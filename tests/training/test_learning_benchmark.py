import json

import numpy as np
import pytest

from tests.data import layouts

for package in ("cv2", "matplotlib", "tensorboard"):
    pytest.importorskip(package)

from benchmarks import learning  # noqa: E402


@pytest.fixture
def measure(tmp_path):
    """Runs the benchmark on one video to train on, one that pans and one that is frozen."""
    videos = {"seen": layouts.pan(8, (32, 48)), "panning": layouts.pan(8, (32, 48), seed=3)}
    videos["frozen"] = videos["panning"][:1].repeat(8, 0)
    for name, frames in videos.items():
        np.save(tmp_path / f"{name}.npy", frames)

    def run(mode, *arguments, held_out=("panning", "frozen")):
        paths = ["--videos", *(tmp_path / f"{name}.npy" for name in videos), "--held-out", *held_out]
        outputs = ["--out", tmp_path / "out.json", "--plot", tmp_path / "plot.svg", "--clips", 2]
        learning.main([str(word) for word in (mode, *arguments, *paths, *outputs)])
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_the_curve_scores_both_baselines_on_unseen_videos(measure, tmp_path):
    results = measure("curve", "--steps", 1, 3)
    last, flow = results["baselines"]["last frame"], results["baselines"]["DIS flow"]
    assert results["trained_on"] == ["seen"] and [run["steps"] for run in results["runs"]] == [1, 3]
    assert flow["video panning"] > last["video panning"] + 3
    assert results["runs"][-1]["psnr"]["video frozen"] == last["video frozen"] == learning.PSNR_CAP
    assert "DIS flow" in (tmp_path / "plot.svg").read_text()


def test_the_recipes_are_compared_for_each_seed(measure, monkeypatch):
    monkeypatch.setattr(learning, "RECIPES_SIZE", (32, 32))
    monkeypatch.setattr(learning, "SEEDS", (5,))
    runs = measure("recipes", "--steps", 2)["runs"]
    assert [run["steps"] for run in runs["published"]] == [2] and len(runs["fast"]) == 1


def test_a_held_out_name_must_be_a_video(measure):
    with pytest.raises(SystemExit):
        measure("curve", held_out=["missing"])
