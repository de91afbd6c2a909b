"""What needs real processes: SIGKILL and torchrun."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.training.support import STATEFUL, assert_same_run, fastvp, torchrun, train, training

#: Runs the command, and kills it once a file has been renamed into place so often, or just before.
KILLED = """
import os, signal, sys
from fastvp.cli import main

name, count, moment = sys.argv[1:4]
del sys.argv[1:4]
rename, seen = os.replace, []

def replace(source, target):
    seen.append(os.path.basename(target))
    due = seen.count(name) == int(count)
    if due and moment == "writing":
        os.truncate(source, 100)
    else:
        rename(source, target)
    if due:
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = replace
main()
"""


@pytest.mark.parametrize(
    "when", [("resume.safetensors", "2", "writing"), ("resume.safetensors", "3", "after")]
)
def test_a_run_killed_while_saving_resumes_to_the_same_weights(footage, run, tmp_path, when):
    arguments = training(footage, tmp_path, "--save-every", 2, "--precision", "float32")
    code = f"import torch; torch.set_num_threads({torch.get_num_threads()})\n{KILLED}"
    killed = subprocess.run([sys.executable, "-c", code, *when, *arguments], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert not (tmp_path / "best.safetensors").exists()
    fastvp(*arguments, "--resume")
    assert_same_run(tmp_path, run)
    assert not list(tmp_path.glob(".partial*"))


def test_sigterm_leaves_no_temporary_file_and_lightning_is_not_imported(footage, run, tmp_path):
    code = f"""
import sys
sys.modules["lightning"] = None
from fastvp.cli import app
app(["eval", sys.argv.pop(), "--no-lpips"], standalone_mode=False)
{KILLED.replace("SIGKILL", "SIGTERM")}"""
    arguments = ["last.safetensors", "1", "writing", *training(footage, tmp_path), str(run)]
    ended = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert ended.returncode == 128 + signal.SIGTERM and "Traceback" not in ended.stderr
    assert (tmp_path / "resume.safetensors").exists() and not list(tmp_path.rglob(".partial*"))


def launched(*arguments):
    done = subprocess.run(torchrun(*arguments), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_train_as_one_does_in_two_passes(footage, tmp_path):
    extra = ["--batch-size", 3, "--set", "val_every=2", "--precision=float32", *STATEFUL]  # an uneven share
    printed = launched(*training(footage, tmp_path / "two", *extra))
    assert printed.count("in 2 processes") == printed.count("saved in") == 1
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun
    try:
        train(footage, tmp_path / "one", *extra, "--accumulate", 2)
    finally:
        torch.set_num_threads(threads)
    one, two = (load_file(tmp_path / name / "resume.safetensors") for name in ("one", "two"))
    learned = [name for name in one if "running_" not in name and "num_batches" not in name]
    torch.testing.assert_close({name: two[name] for name in learned}, {name: one[name] for name in learned})


def test_two_processes_score_each_clip_once(run, tmp_path):
    arguments = ["eval", run, "--frames", 2, "--batch-size", 4, "--no-lpips", "--device", "cpu", "--json"]
    assert launched(*arguments, tmp_path / "two.json").count("Mean of the steps") == 1
    fastvp(*arguments, tmp_path / "one.json")
    one, two = (json.loads((tmp_path / name).read_text())["subsets"] for name in ("one.json", "two.json"))
    assert one["all"]["clips"] % 8  # the shares are uneven
    for name, subset in one.items():
        assert two[name]["clips"] == subset["clips"]
        for predictor in ("model", "last_frame"):
            for ours, theirs in zip(two[name][predictor]["steps"], subset[predictor]["steps"], strict=True):
                assert ours == {m: x and pytest.approx(x, rel=1e-5, abs=1e-6) for m, x in theirs.items()}
