"""The compile check, in a process of its own: this one may have imported Triton as an interpreter."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_every_launch_of_the_presets_compiles_for_sm_86():
    result = python("-m", "tests.compile", "--arch", "86", "--dtype", "bfloat16")
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    sources = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    for kernel in re.findall(r"\blaunch\(\s*(\w+_kernel),", sources):
        assert f".{kernel}:" in result.stdout, f"no preset launched {kernel}"
    assert " cuda.depthwise:" in result.stdout and " cuda.depthwise_reduce:" in result.stdout


def test_planted_faults_are_found():
    result = python("-m", "tests.compile.planted")
    for fault in (
        "bytes of shared memory, of 101376",
        "uses float atomics",
        "uses TF32",
        "past CUDA's limits",
    ):
        assert fault in result.stdout, result.stdout + result.stderr
    assert result.returncode == 1
