"""Building and finding the CPU libraries, and what a wheel holds."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fastvp.csrc.runtime import cpu, toolchain
from fastvp.ops.core.dispatch import BackendError, backend, record
from fastvp.ops.depthwise.dwconv2d import dwconv2d

ROOT = Path(__file__).parents[2]
TINY = (
    '#include "tiny/answer.h"\n'
    'extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }\n'
)


def write_tiny(folder):
    (folder / "tiny").mkdir()
    (folder / "tiny" / "__init__.py").touch()
    (folder / "tiny" / "tiny.cpp").write_text(TINY)
    (folder / "tiny" / "answer.h").write_text("#define ANSWER 42\n")


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, in a process that has loaded nothing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    cpu._load.cache_clear()
    yield
    cpu._load.cache_clear()


@pytest.fixture
def sources(cold, gxx, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "SOURCES", tmp_path)
    write_tiny(tmp_path)
    return tmp_path


def test_builders_on_a_cold_cache_leave_one_whole_library(sources):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: cpu._open("tiny", "portable").answer(), range(3))) == [42] * 3
    assert os.listdir(toolchain.cache_folder()) == [toolchain.library_name("tiny", "portable")]


def test_an_installed_library_serves_until_its_sources_change(sources):
    toolchain.build("tiny", "portable", sources / toolchain.library_name("tiny", "portable"))
    (sources / "unrelated.h").write_text("")
    assert cpu._open("tiny", "portable").answer() == 42
    assert not toolchain.cache_folder().exists()
    (sources / "tiny" / "answer.h").write_text("#define ANSWER 7\n")
    assert cpu._open("tiny", "portable").answer() == 7


def test_a_damaged_library_is_built_again(sources):
    with toolchain.publishing(toolchain.cache_folder() / toolchain.library_name("tiny", "portable")) as draft:
        draft.write_bytes(b"")
    assert cpu._open("tiny", "portable").answer() == 42


def test_a_cache_that_cannot_be_written_is_not_needed(sources):
    (sources / "my cache").write_text("a file where the folder would be")
    assert cpu.library("tiny").answer() == 42


def test_a_compiler_without_openmp_serves(sources, monkeypatch):
    script = sources / "c++"
    script.write_text(
        'case "$*" in *" -fopenmp"*) echo "unsupported option -fopenmp" >&2; exit 1;; esac\ng++ "$@"'
    )
    monkeypatch.setenv("CXX", f"sh {script}")
    assert cpu.library("tiny").answer() == 42


def test_the_reason_quotes_the_compiler(sources):
    (sources / "tiny" / "answer.h").write_text("#error out of order\n")
    assert "out of order" in cpu.unavailable("tiny")
    with pytest.raises(toolchain.BuildError, match="out of order"):
        cpu.library("tiny")


def test_with_no_compiler_the_op_runs_through_pytorch(cold, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    x, weight = torch.randn(1, 2, 9, 9), torch.randn(2, 1, 5, 5)
    with record() as log:
        torch.testing.assert_close(dwconv2d(x, weight), F.conv2d(x, weight, padding=2, groups=2))
    assert log == [("dwconv2d", "reference")]
    with backend("fused"), pytest.raises(BackendError, match=r"no C\+\+ compiler"):
        dwconv2d(x, weight)


def package(kind, folder):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, capture_output=True)
    return next((folder / "dist").iterdir())


def test_the_wheel_of_the_sdist_holds_the_sources_and_what_compiles(gxx, tmp_path):
    pytest.importorskip("setuptools", "77")
    checkout = tmp_path / "checkout"
    for name in ("fastvp", "kernels", "csrc"):
        shutil.copytree(
            ROOT / name, checkout / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, checkout)
    for source in checkout.glob("csrc/*/*.cpp"):
        source.write_text("#error a library that fails must not fail the install\n")
    write_tiny(checkout / "csrc")

    with tarfile.open(package("sdist", checkout)) as sdist:
        sdist.extractall(
            tmp_path / "unpacked", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {})
        )
    wheel = package("wheel", next((tmp_path / "unpacked").iterdir()))

    names = set(zipfile.ZipFile(wheel).namelist())
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"fastvp"}
    wanted = [path for name in ("csrc", "kernels") for path in (checkout / name).rglob("*.*")]
    assert {f"fastvp/{path.relative_to(checkout)}" for path in wanted} <= names
    built = {Path(name).name.rpartition("-")[0] for name in names if name.endswith(".so")}
    assert built == {f"libtiny-{isa}" for isa in toolchain.INSTRUCTION_SETS}
