import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from fastvp.cli import app
from fastvp.diagnosis import ops as diagnosis
from fastvp.ops.core.dispatch import OPS, backend, record, state
from fastvp.ops.core.samples import samples
from fastvp.ops.motion.resize_matrices import resize_matrices


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


def test_reports_every_op_and_each_of_its_implementations(device):
    result = doctor("mmvp-ucf-mini", "--size", "64x64")
    assert result.exit_code == 0, result.output
    assert f"PyTorch {torch.__version__}" in result.output and f"Device {device}" in result.output
    for name, op in OPS.items():
        row = re.search(rf"^{name} +(\w+) +\S+ +ok\n((?:  not .*\n)*)", result.output, re.MULTILINE)
        assert row, name
        assert {row[1], *re.findall(r"not (\w+): \w", row[2])} - {"reference"} == set(op.public_names)


@pytest.mark.parametrize("name", samples())
def test_names_and_checks_the_implementation_that_really_runs(name, device):
    sample = samples()[name]
    finding = diagnosis.examine(sample, device, torch.bfloat16)
    with backend("auto"), record() as usual:
        diagnosis.run_sample(sample, device, torch.bfloat16)
    assert finding.fault is None
    assert (name, finding.implementation) in usual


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
    def faulty(logits, grid, size):
        y = resize_matrices(logits, grid, size)
        return y if state.backend == "reference" else spoil(y)

    real = samples()
    few = {"resize_matrices": replace(real["resize_matrices"], call=faulty), "dwconv2d": real["dwconv2d"]}
    monkeypatch.setattr("fastvp.ops.core.samples.samples", lambda: few)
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
