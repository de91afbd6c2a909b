import os
import shutil

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when fastvp and Triton are imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from tests.machine import skip_if_lacking  # imports fastvp, so it waits for the setting above

    with skip_if_lacking():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_store(tmp_path_factory):
    os.environ["FASTVP_CACHE"] = str(tmp_path_factory.mktemp("stores"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_input_is_tiny(monkeypatch):
    """Tests use tiny inputs, on which "auto" would otherwise compare the reference with itself."""
    from fastvp.ops.core.dispatch import OPS

    for op in OPS.values():
        monkeypatch.setattr(op, "least", 0)
    monkeypatch.setattr("fastvp.ops.linear.mlp.REMADE_FROM", 0)


@pytest.fixture
def device():
    """The GPU where there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def no_tf32():
    flags = torch.backends.cudnn, torch.backends.cuda.matmul
    before = [flag.allow_tf32 for flag in flags]
    for flag in flags:
        flag.allow_tf32 = False
    yield
    for flag, value in zip(flags, before, strict=True):
        flag.allow_tf32 = value


@pytest.fixture
def gxx():
    return shutil.which("g++") or pytest.skip("needs g++")
