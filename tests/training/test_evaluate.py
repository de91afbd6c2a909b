from pathlib import Path

import numpy as np
import pytest
import torch

from fastvp.metrics import psnr
from fastvp.models.checkpoint.files import load
from fastvp.models.presets import PRESETS
from tests.data import layouts
from tests.training.support import evaluated, fastvp, train


def test_a_rollout_is_scored_on_the_test_clips(footage, run, tmp_path, capsys):
    from fastvp.data import open_dataset

    result = evaluated(tmp_path, run, "--frames", 6, "--batch-size", 4, "--device", "cpu")
    clips = open_dataset(footage, in_frames=4, out_frames=6, channels=3).test
    frames, targets = (clips.batch(range(len(clips))) / 255).split([4, 6], 1)
    with torch.no_grad():
        guesses = {"model": load(run)(frames, 6).clamp(0, 1), "last_frame": frames[:, 3:].expand_as(targets)}
    printed, scores = capsys.readouterr().out, result["subsets"]["all"]
    assert scores["clips"] == len(clips)
    for name, guess in guesses.items():
        wanted = psnr(guess, targets).mean(0).tolist()
        assert [step["psnr"] for step in scores[name]["steps"]] == pytest.approx(wanted, abs=1e-4)
        assert f"{wanted[-1]:.2f}" in printed
    assert scores["model"]["lpips"] is None and f"No LPIPS: {result['missing']['lpips']}" in printed
    assert "convention: standard" in printed and "not the run's own data" not in printed


def test_lpips_from_a_file(run, alexnet, tmp_path):
    result = evaluated(tmp_path, run, "--lpips-weights", alexnet, "--on", "val", "--convention", "mmvp")
    assert (result["missing"], result["split"], result["convention"]) == ({}, "val", "mmvp")
    assert result["subsets"]["all"]["model"]["lpips"] > result["subsets"]["all"]["last_frame"]["lpips"] > 0


def test_a_run_keeps_its_size_and_split(footage, tmp_path, capsys):
    np.save(tmp_path / "wide.npy", np.load(footage).astype(np.float32) * 4)
    train(tmp_path / "wide.npy", tmp_path / "run", "--size", "20x36", "--value-range", "0,1020", steps=1)
    result = evaluated(tmp_path, tmp_path / "run" / "last.safetensors", "--no-lpips")
    assert result["size"] == [20, 36] and "not the run's own data" not in capsys.readouterr().out
    result = evaluated(
        tmp_path, tmp_path / "run", "--no-lpips", "--size", "native", "--value-range", "0,2000"
    )
    assert result["size"] == [32, 32] and "not the run's own data" in capsys.readouterr().out


def test_the_authors_checkpoint(footage, tmp_path):
    checkpoint = Path(__file__).parents[1] / "parity" / "official-unet" / "checkpoint.pth"
    with pytest.raises(ValueError, match="pass --data"):
        fastvp("eval", checkpoint)
    result = evaluated(tmp_path, checkpoint, "--data", footage, "--no-lpips")
    assert result["size"] == [32, 32] and result["subsets"]["all"]["model"]["psnr"] > 5


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--convention", "paper", "standard, mmvp, openstl"),
        ("--on", "all", "test, val or train"),
        ("--frames", 90, "94 consecutive frames"),
        ("--device", "cuda:99", "PyTorch finds"),
        ("--size", "big", "HxW"),
        ("--json", "run.yaml", "replaces only a .json file"),
    ],
)
def test_bad_options_are_named(run, option, value, message):
    with pytest.raises((ValueError, OSError), match=message):
        fastvp("eval", run, option, run / value if option == "--json" else value)


LAYOUTS = {
    "mmvp-ucf": layouts.ucf_raw,
    "mmvp-ucf-mini": layouts.ucf_mmvp,
    "mmvp-kth": layouts.kth_raw,
    "mmvp-mnist": layouts.moving_mnist,
    "mmvp-local": layouts.ucf_raw,
    "siam-mnist": layouts.moving_mnist,
    "siam-taxibj": layouts.taxibj,
    "siam-weather": layouts.weatherbench,
    "siam-human": layouts.human,
}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_evaluates_and_predicts_on_its_layout(preset, tmp_path, capsys):
    for package in ("av", "matplotlib"):
        pytest.importorskip(package)
    data, run, config = LAYOUTS[preset](tmp_path / "data"), tmp_path / "run", PRESETS[preset].config
    train(data, run, preset=preset, steps=2)
    scores = evaluated(tmp_path, run, "--data", data, "--no-lpips")["subsets"]["all"]
    assert "not the run's own data" not in capsys.readouterr().out
    assert (
        scores["clips"] and len(scores["model"]["steps"]) == config.out_frames and scores["model"]["mse"] > 0
    )
    fastvp("predict", run, data, "--clip", 0, "--out", tmp_path / "next.npy")
    predicted = np.load(tmp_path / "next.npy")
    assert predicted.shape == (config.out_frames, config.channels, 32, 32)
    low, high = (150, 400) if preset == "siam-weather" else (0, 1)  # kelvin
    assert low <= predicted.min() <= predicted.max() <= high


def test_training_videos_are_never_scored_as_test_ones(tmp_path, capsys):
    videos, generator = tmp_path / "videos", np.random.default_rng(0)
    videos.mkdir()
    for number in range(4):  # the brightness of its noise tells each video's baseline apart
        np.save(videos / f"{number}.npy", generator.integers(0, 16 << number, (30, 16, 16, 3), np.uint8))
    train(videos, tmp_path / "first", "--size", "16x16", preset="siam-human", steps=1)

    def baseline(run):
        return evaluated(tmp_path, tmp_path / run, "--no-lpips")["subsets"]["all"]["last_frame"]["mse"]

    wanted = baseline("first")
    for number in (3, 2, 1, 0):
        (videos / f"{number}.npy").rename(videos / f"{number + 1}.npy")
    (videos / "4.npy").rename(videos / "0.npy")
    assert baseline("first") == pytest.approx(wanted)
    assert "holds frames that the model was trained on" in capsys.readouterr().out
    train(videos, tmp_path / "second", "--init", tmp_path / "first", preset="siam-human", steps=1)
    with pytest.raises(ValueError, match="and so does every other clip"):
        baseline("second")


def test_several_runs_share_a_table(footage, run, tmp_path, capsys):
    other = tmp_path / "[red]other"
    train(footage, other, "--seed", 1, steps=1)
    alone = evaluated(tmp_path, other, "--no-lpips")
    capsys.readouterr()
    results = evaluated(tmp_path, run, other, "--no-lpips")["runs"]
    assert results[1] == alone != results[0]
    rows = capsys.readouterr().out.split("LPIPS\n")[1].splitlines()
    for row, result in zip(rows, results, strict=False):
        assert row.startswith(result["run"]) and f"{result['subsets']['all']['model']['psnr']:.2f}" in row
    assert rows[2].startswith("last frame")


def test_a_mask_is_left_out_of_training_and_scores(tmp_path):
    sea = np.random.default_rng(0).normal(280, 5, (120, 3, 16, 16)).astype(np.float32)
    np.save(tmp_path / "sea.npy", sea[..., :8])
    sea[..., 8:] = np.nan
    np.save(tmp_path / "coast.npy", sea)
    found = []
    for name in ("sea", "coast"):
        options = ["--standardise", "--mask-missing", "--size", "native"]
        train(tmp_path / f"{name}.npy", tmp_path / name, *options, preset="siam-human", steps=1)
        scores = evaluated(tmp_path, tmp_path / name, "--frames", 5)["subsets"]["all"]["last_frame"]
        found.append([scores[metric] for metric in ("mse", "mae", "psnr", "ssim")])
    assert found[1] == pytest.approx(found[0], rel=1e-4)
