import os
import re
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from fastvp import diagnosis
from fastvp.cli import app
from fastvp.ops.core.dispatch import OPS, backend, record, state
from fastvp.ops.motion.resize_matrices import resize_matrices


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def test_reports_every_op_and_each_of_its_implementations(device):
    result = doctor()
    assert result.exit_code == 0, result.output
    assert f"PyTorch {torch.__version__}" in result.output and f"Device {device}" in result.output
    for name, op in OPS.items():
        row = re.search(rf"^{name} +(\w+) +\S+ +ok\n((?:  not .*\n)*)", result.output, re.MULTILINE)
        assert row, name
        assert {row[1], *re.findall(r"not (\w+): \w", row[2])} - {"reference"} == set(op.public_names)


@pytest.mark.parametrize("name", diagnosis.samples())
def test_names_and_checks_the_implementation_that_really_runs(name, device):
    sample = diagnosis.samples()[name]
    with record() as checked:
        finding = diagnosis.examine(name, sample, device, torch.bfloat16)
    with backend("auto"), record() as usual:
        diagnosis._run(sample, device, torch.bfloat16)
    assert finding.fault is None
    assert (name, finding.implementation) in set(usual) & set(checked)


def wrong_gradient(y):
    return y + 0.01 * (y - y.detach())


def crash(y):
    raise RuntimeError("the [launch] failed")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y * 1.001, "its results differ"),
        (lambda y: y * torch.nan, "its results differ"),
        (wrong_gradient, "its results differ"),
        (crash, "RuntimeError: the [launch] failed"),
    ],
)
def test_a_faulty_op_fails_and_the_rest_are_still_checked(monkeypatch, spoil, message):
    def faulty(logits):
        y = resize_matrices(logits, (8, 8), (4, 4))
        return y if state.backend == "reference" else spoil(y)

    real = diagnosis.samples()
    samples = {"resize_matrices": (faulty, real["resize_matrices"][1]), "dwconv2d": real["dwconv2d"]}
    monkeypatch.setattr(diagnosis, "samples", lambda: samples)
    result = doctor("--device", "cpu")
    assert result.exit_code == 1
    assert f"FAILED: {message}" in result.output and "Failed: resize_matrices." in result.output
    assert re.search(r"^dwconv2d .* ok$", result.output, re.MULTILINE)


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_an_absent_device_is_named(name):
    with pytest.raises(ValueError, match=f"--device .*{name}"):
        CliRunner().invoke(app, ["doctor", "--device", name], catch_exceptions=False)


def test_works_without_triton_or_a_compiler(tmp_path):
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from fastvp.csrc.runtime import toolchain\n"
        "toolchain.library_name = lambda name, isa: 'absent.so'\n"
        "from fastvp.cli import main; main()"
    )
    environment = {**os.environ, "PATH": str(tmp_path), "CXX": "", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", script, "doctor", "--device", "cpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "not triton: Triton is not installed" in result.stdout
    assert re.search(r"^dwconv2d +reference .*\n  not native: .*compiler", result.stdout, re.MULTILINE)
