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
def no_input_is_tiny(request, monkeypatch):
    """Tests use tiny inputs, on which "auto" would otherwise compare the reference with itself."""
    from fastvp.ops.core.dispatch import OPS

    for op in () if request.node.get_closest_marker("real_thresholds") else OPS.values():
        monkeypatch.setattr(op, "least", 0)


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


@pytest.fixture(autouse=True)
def no_plan_outlives_its_test():
    """A test may change the constants that a plan was recorded under."""
    from fastvp.ops.core.registration import forget_plans

    forget_plans()


@pytest.fixture
def card(device, tmp_path, monkeypatch):
    """A GPU, or else the interpreter playing one, with no verdict or tuning table yet."""
    from fastvp.ops.core import first_use, tables, verdicts
    from fastvp.ops.core.backends import machine

    pytest.importorskip("triton")
    monkeypatch.setattr(machine, "interpreter_as_gpu", device.type == "cpu")
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path / "fastvp")
    monkeypatch.setattr(tables, "cache_folder", lambda: tmp_path / "fastvp")
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(first_use, "_warned", set())
    monkeypatch.setattr(first_use, "_may_time", lambda device: False)
    caches = verdicts.verdicts_of, tables.table_of
    [cache.cache_clear() for cache in caches]
    yield torch.device("cuda", 0) if device.type == "cuda" else device
    [cache.cache_clear() for cache in caches]
