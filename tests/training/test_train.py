import errno
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("tensorboard")

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastvp.cli import app
from fastvp.data import open_dataset
from fastvp.models.checkpoint.files import load
from fastvp.ops.core import dispatch
from fastvp.runs.folder import RunFolder
from fastvp.runs.recipes import Recipe
from fastvp.runs.settings import Settings
from fastvp.training import loop
from fastvp.training.batches import Batches
from fastvp.training.corpus import from_path
from fastvp.training.validation import Validation
from tests.training.support import (
    STATEFUL,
    assert_same_run,
    before_each_step,
    contents,
    damage,
    evaluated,
    fastvp,
    interrupt,
    train,
    training,
)

OUTCOME = r"held-out PSNR [\d.]+ dB; repeating the last frame gives [\d.]+ dB \((\d+) of \d+ (\w+) clips\)"


def test_it_learns_reports_and_logs(footage, tmp_path, capfd, recwarn):
    out = tmp_path / "[bold]my run"
    train(footage, out, "--set", "val_every=10", "--lr", "1e-2", preset="siam-human", steps=20)
    printed, noise = capfd.readouterr()
    assert not noise and not [str(warning.message) for warning in recwarn]
    assert "train: " in printed and "step 10/20  loss" in printed and str(out) in printed
    assert re.fullmatch(OUTCOME, printed.splitlines()[-1])[2] == "val"
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    losses = [event.value for event in board.Scalars("train/loss")]
    assert losses[-1] < 0.8 * losses[0]
    assert [event.step for event in board.Scalars("val/psnr")] == [10, 20]
    assert board.Images("val/target_and_prediction")[-1].height == 64


def test_a_short_run_validates_on_few_clips(footage, tmp_path, capsys):
    train(footage, tmp_path, steps=3)
    assert re.search(OUTCOME, capsys.readouterr().out)[1] == "3"


@pytest.mark.parametrize(
    ("steps", "interval", "clips"), [(2000, 2000, 7), (9000, 4500, 17), (90000, 9000, 26)]
)
def test_a_run_on_crops_validates_seldom_and_on_enough_clips(footage, steps, interval, clips):
    settings = Settings.of("mmvp-local").override({"steps": steps, "crop": 4, "batch_size": 2})
    corpus = from_path(footage, settings)
    corpus = replace(corpus, held_out=open_dataset(footage, in_frames=4, out_frames=1, channels=3).test)
    validation = Validation(corpus, corpus.training_clips(settings), settings, None)
    assert (validation.interval, len(validation.indices)) == (interval, clips)


def test_best_is_the_best_and_not_the_last(footage, tmp_path, monkeypatch, capsys):
    kept = {}

    def spoil(step, number, _):
        if number == 3:
            kept.update({name: x.clone() for name, x in step.model.state_dict().items()})
            list(step.model.parameters())[-1].data += 5

    before_each_step(monkeypatch, spoil)
    train(footage, tmp_path, "--set", "val_every=2", steps=4)
    torch.testing.assert_close(load_file(tmp_path / "best.safetensors"), kept, rtol=0, atol=0)
    assert "the best is step 2" in capsys.readouterr().out


def test_test_clips_choose_no_checkpoint(footage, tmp_path, capsys):
    np.save(tmp_path / "short.npy", np.load(footage)[:20])
    train(tmp_path / "short.npy", tmp_path / "run", "--set", "val_every=1", steps=2)
    assert [split for _, split in re.findall(OUTCOME, capsys.readouterr().out)] == ["test"]
    assert not (tmp_path / "run" / "best.safetensors").exists()


def test_the_backend_is_selected(footage, tmp_path):
    with dispatch.record() as calls:
        train(footage, tmp_path, "--backend", "reference", steps=1)
    assert {implementation for _, implementation in calls} == {"reference"}


def test_recompute_changes_no_gradient_or_statistic(footage, tmp_path):
    for flag in ("--recompute", "--no-recompute"):
        train(footage, tmp_path / flag, flag, "--lr", 0, steps=2)
    assert "recompute: true" in (tmp_path / "--recompute" / "run.yaml").read_text()
    torch.testing.assert_close(*map(load_file, tmp_path.glob("*/resume.safetensors")), rtol=1e-4, atol=1e-7)


def test_a_batch_is_the_same_clips_for_any_number_of_processes(footage):
    clips = open_dataset(footage, in_frames=4, out_frames=1, channels=3).train
    steps, cpu = range(2 * (len(clips) // 5)), torch.device("cpu")
    recipe = Recipe((32, 32), batch_size=5, augment=True)
    whole = list(Batches(clips, recipe).over(steps, cpu))
    parts = zip(*(Batches(clips, recipe, rank, 3).over(steps, cpu) for rank in range(3)), strict=True)
    assert all(torch.equal(torch.cat(part), batch) for part, batch in zip(parts, whole, strict=True))
    plain = torch.cat(list(Batches(clips, Recipe((32, 32), batch_size=5)).over(steps, cpu)))
    first, second = plain.chunk(2)
    assert len(first.unique(dim=0)) == len(first) and not torch.equal(first, second)
    assert not torch.equal(plain, torch.cat(whole))
    with pytest.raises(ValueError, match="raise --batch-size"):
        Batches(clips, recipe, 0, 6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("preset", "recipe"), [("siam-human", []), ("mmvp-ucf", STATEFUL)])
def test_resuming_gives_the_same_bits(footage, tmp_path, monkeypatch, capsys, preset, recipe, device):
    extra = ["--save-every", 2, "--set", "val_every=3", "--batch-size", 8, "--accumulate", 2, "--resume"]
    extra += [*recipe, "--deterministic"] if device == "cuda" else recipe
    train(footage, tmp_path / "whole", *extra, preset=preset, device=device)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        interrupt(patch, at=3)
        train(footage, tmp_path / "broken", *extra, preset=preset, device=device)
    moved = shutil.copy(footage, tmp_path / "moved.npy")
    fastvp("train", preset, "--data", moved, "--out", tmp_path / "broken", "--resume", "--device", device)
    assert "resuming after step 2" in capsys.readouterr().out
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_by_default_it_saves_by_the_clock(footage, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    interrupt(monkeypatch, at=2)
    with pytest.raises(InterruptedError):
        train(footage, tmp_path)
    assert RunFolder(tmp_path).load()[1].step == 1


def test_an_existing_run_is_never_overwritten(footage, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    np.save(tmp_path / "other.npy", np.load(footage)[::-1])
    before = contents(out)
    with pytest.raises(FileExistsError, match="--resume"):
        train(footage, out)
    with pytest.raises(ValueError, match=r"lr is 0\.001 in the run, and 0\.1 here; seed is 0 in the run"):
        train(footage, out, "--resume", "--lr", "0.1", "--seed", 1, steps=9)
    with pytest.raises(ValueError, match="steps is 6 in the run, and 5 here"):
        train(footage, out, "--resume", steps=5)
    with pytest.raises(ValueError, match="its preset is mmvp-ucf"):
        train(footage, out, "--resume", preset="siam-human")
    with pytest.raises(ValueError, match="frames or their split differ"):
        train(tmp_path / "other.npy", out, "--resume")
    with RunFolder(out).lock(), pytest.raises(OSError, match="another training is using"):
        train(footage, out, "--resume")
    train(footage, out, "--resume")
    assert contents(out) == before
    (out / "resume.safetensors").write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"resume\.safetensors is damaged"):
        train(footage, out, "--resume")
    (out / "resume.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"resume\.safetensors is missing"):
        train(footage, out, "--resume")
    assert (out / "best.safetensors").read_bytes() == before[out / "best.safetensors"]


def test_a_failed_start_leaves_nothing_and_loses_nothing(footage, tmp_path):
    with pytest.raises(FileNotFoundError):
        train(tmp_path / "absent.mp4", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    (tmp_path / "run.yaml").write_text("lr: 1")
    with pytest.raises(ValueError, match="not written by fastvp"):
        train(footage, tmp_path)
    assert (tmp_path / "run.yaml").read_text() == "lr: 1"


@pytest.mark.parametrize("fault", ["loss", "gradient", "overflow"])
def test_divergence_keeps_the_last_good_checkpoint(footage, tmp_path, monkeypatch, fault):
    good = {}

    def spoil(step, number, frames):
        if number == 3:
            good.update({path: path.read_bytes() for path in tmp_path.glob("*.safetensors")})
        if number == 3 and fault == "loss":
            frames.fill_(torch.nan)
        if number == 4 and fault == "gradient":  # the step that is saved, whose own loss is finite
            next(step.model.parameters()).register_hook(lambda gradient: gradient * 1e38)
        if number == 4 and fault == "overflow":
            step.optimizer.param_groups[0]["lr"] = torch.tensor(1e30)

    before_each_step(monkeypatch, spoil)
    with pytest.raises(FloatingPointError, match=f"step {3 if fault == 'loss' else 4}.*keeps step 2"):
        train(footage, tmp_path, "--save-every", 2)
    assert len(good) == 3 and good == {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}


@pytest.mark.parametrize(
    "part", ["model.encoder.stem.weight", "optimizer.encoder.stem.weight.exp_avg", "step"]
)
def test_a_damaged_state_overwrites_nothing(footage, run, tmp_path, part):
    out = shutil.copytree(run, tmp_path / "run")
    state = out / "resume.safetensors"
    if part == "step":
        state.write_bytes(state.read_bytes().replace(rb"\"step\": 6", rb"\"step\": 2"))
    else:
        damage(state, part)
    before = contents(out)
    with pytest.raises(ValueError, match=r"do not match their checksum.*--init"):
        train(footage, out, "--resume")
    assert contents(out) == before


def test_a_finished_run_takes_more_steps_in_its_own_precision(footage, run, tmp_path, monkeypatch, capsys):
    out = shutil.copytree(run, tmp_path / "run")
    monkeypatch.setattr("fastvp.runtime.precision.cpu_multiplies_bfloat16", lambda: True)
    train(footage, out, "--resume", steps=9)
    assert "9 steps at batch size 2, float32 on cpu; resuming after step 6" in capsys.readouterr().out
    before, after = (RunFolder(folder).load()[1] for folder in (run, out))
    assert (after.step, after.scored_clips) == (9, before.scored_clips) and after.psnr != before.psnr
    assert (out / "log.csv").read_text().startswith((run / "log.csv").read_text())


def test_init_takes_the_checkpoints_model_and_size(footage, run, tmp_path):
    common = ["--data", footage, "--steps", 1, "--lr", 0, "--init", run / "best.safetensors"]
    fastvp("train", "mmvp-ucf-mini", *common, "--out", tmp_path / "a")
    first, second = load(run), load(tmp_path / "a")
    assert (second.config, second.training_size) == (first.config, (32, 32))
    torch.testing.assert_close(list(second.parameters()), list(first.parameters()))
    with pytest.raises(ValueError, match="holds a MMVP, and siam-human is a SIAM"):
        fastvp("train", "siam-human", *common, "--out", tmp_path / "b")
    with pytest.raises(ValueError, match=r"does not fit the model: .* has shape"):
        fastvp("train", "mmvp-ucf", *common, "--out", tmp_path / "b", "--set", "model.width=8")


def test_videos_of_several_sizes_and_a_run_inside_them(footage, tmp_path, capsys):
    for number, (height, width) in enumerate([(32, 20), (16, 32), (24, 24)]):
        np.save(tmp_path / f"{number}.npy", np.load(footage)[:80, :height, :width])
    options = ["--size", "native", "--split", "time", "--resume"]
    for steps in (1, 2):
        train(tmp_path, tmp_path / "run", *options, preset="siam-human", steps=steps)
        np.save(tmp_path / "run" / "prediction.npy", np.load(footage))
    assert "on crops of 16x20" in capsys.readouterr().out and load(tmp_path / "run").training_size is None
    assert evaluated(tmp_path, tmp_path / "run", "--no-lpips")["size"] == "native"
    (tmp_path / "more").mkdir()
    shutil.copy(footage, tmp_path / "more")
    for out in (tmp_path, tmp_path / "more"):
        with pytest.raises(ValueError, match="holds the training data"):
            train(tmp_path, out)


@pytest.mark.parametrize(
    "name", ["log.csv", "events.out", "run.yaml", "resume.safetensors", "last.safetensors"]
)
def test_a_full_disk_names_the_file(footage, tmp_path, monkeypatch, name):
    real_open, real_replace = Path.open, os.replace

    def check(path):
        if Path(path).name.startswith(name):
            raise OSError(errno.ENOSPC, "No space left on device")

    def rename(old, new):
        check(new)
        real_replace(old, new)

    def open_file(path, mode="r", *rest, **options):
        if mode == "ab":
            check(path)
        return real_open(path, mode, *rest, **options)

    monkeypatch.setattr(os, "replace", rename)
    monkeypatch.setattr(Path, "open", open_file)
    with pytest.raises(OSError, match=f"No space left.*{name}"):
        train(footage, tmp_path, preset="siam-human", steps=1)
    assert not list(tmp_path.rglob(".partial*"))


def test_a_log_of_the_users_own_is_kept(footage, tmp_path):
    (tmp_path / "log.csv").write_text("day,rain\n1,3\n")
    with pytest.raises(FileExistsError, match="not a training log"):
        train(footage, tmp_path)
    assert (tmp_path / "log.csv").read_text() == "day,rain\n1,3\n"


@pytest.mark.parametrize("extra", [["--data", "other"], ["--set", "out=x"], ["--set", "lr=1", "--lr", "2"]])
def test_no_option_is_dropped(footage, tmp_path, extra):
    with pytest.raises(ValueError, match=r"--data|unknown setting 'out'|lr is set twice"):
        app([*training(footage, tmp_path), *extra], standalone_mode=False)


def test_compiling_ahead_leaves_no_trace_in_the_run(footage, run, tmp_path, monkeypatch, capsys):
    def compile_ahead(one_pass, device, progress):
        one_pass()
        progress(1, 2)

    monkeypatch.setattr("fastvp.training.compiling.checks_kernels", lambda _: True)
    monkeypatch.setattr("fastvp.training.compiling.compile_ahead", compile_ahead)
    train(footage, tmp_path)
    assert_same_run(tmp_path, run)
    fastvp("eval", tmp_path, "--no-lpips")
    assert capsys.readouterr().out.count("compiled 1/2 kernels") == 2
