"""Runs of format 1 open forever.

tests/checkpoints/v1-run was written by fastvp 0.1.0 on `stripes`, and stopped after step 4 of 6. v1-run.json has
what that release gave for it: the PSNR of `eval`, and the PSNR after resuming to the end.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

pytest.importorskip("tensorboard")

from fastvp.runs.folder import RunFolder
from tests.training.support import contents, damage, evaluated, fastvp

STORED = Path(__file__).parents[1] / "checkpoints" / "v1-run"
RELEASED = json.loads(STORED.with_suffix(".json").read_text())


def stripes():
    t, y, x = np.ogrid[:100, :16, :16]
    return (abs((9 * (x + t) + 5 * y) % 254 - 127) + t).astype(np.uint8)[..., None]


@pytest.fixture
def old(tmp_path):
    np.save(tmp_path / "stripes.npy", stripes())
    return Path(shutil.copytree(STORED, tmp_path / "run"))


def resume(run, *extra):
    data = run.parent / "stripes.npy"
    fastvp("train", "siam-mnist", "--data", data, "--out", run, "--resume", "--device", "cpu", *extra)
    return RunFolder(run).load()[1]


def test_it_scores_and_resumes_as_in_the_release(old, tmp_path, monkeypatch):
    scores = evaluated(tmp_path, old, "--data", tmp_path / "stripes.npy", "--no-lpips")
    assert scores["subsets"]["all"]["model"]["psnr"] == pytest.approx(RELEASED["eval"], abs=1e-3)
    monkeypatch.setattr("fastvp.runtime.precision.cpu_multiplies_bfloat16", lambda: True)
    status = resume(old)
    assert (status.step, status.precision) == (6, "float32")
    assert status.psnr == pytest.approx(RELEASED["resumed"], abs=1e-3)
    assert "format: 2" in (old / "run.yaml").read_text() and RunFolder(old).frame_ids()


def test_damage_is_found_without_a_checksum(old):
    damage(old / "resume.safetensors", "model.readout.weight")
    before = contents(old)
    with pytest.raises(ValueError, match="is damaged"):
        resume(old)
    assert contents(old) == before


def test_a_kill_before_its_last_checkpoint_resumes_and_loses_nothing(old):
    earlier = {name: x + 1 for name, x in load_file(old / "last.safetensors").items()}
    save_file(earlier, old / "last.safetensors")
    before = (old / "last.safetensors").read_bytes()
    assert resume(old).psnr == pytest.approx(RELEASED["resumed"], abs=1e-3)
    assert (old / "earlier-last.safetensors").read_bytes() == before


def test_its_training_frames_are_kept_out_or_eval_is_refused(old, tmp_path):
    np.save(tmp_path / "seen.npy", stripes()[:40][::-1])
    arguments = [old, "--data", tmp_path / "seen.npy", "--no-lpips"]
    with pytest.raises(ValueError, match=r"does not list its training frames.*--split test"):
        fastvp("eval", *arguments)
    record = old / "run.yaml"
    record.write_text(
        record.read_text().replace("/data/stripes.npy", json.dumps(str(tmp_path / "stripes.npy")))
    )
    with pytest.raises(ValueError, match="trained on, and so does every other clip"):
        fastvp("eval", *arguments)
