import sys

import pytest
import torch

pytest.importorskip("tensorboard")

from fastvp.models.mmvp.frame_networks import Encoder
from fastvp.runtime import memory
from fastvp.runtime.memory import available
from tests.training.support import fastvp, train

CPU = torch.device("cpu")


def exhaust_cpu(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def exhaust_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(("place", "exhaust"), [("CPU", exhaust_cpu), ("GPU", exhaust_gpu)])
def test_each_command_names_what_to_change(footage, run, tmp_path, monkeypatch, place, exhaust):
    pytest.importorskip("matplotlib")
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "forward", exhaust)
        with pytest.raises(
            MemoryError, match=f"{place} memory.*--recompute.*--accumulate.*--size .now 32x32"
        ):
            train(footage, tmp_path)
        with pytest.raises(MemoryError, match=f"{place} memory.*--batch-size.*--size"):
            fastvp("eval", run)
        with pytest.raises(MemoryError, match=f"{place} memory.*--size"):
            fastvp("predict", run, footage, "--out", tmp_path / "next.npy")
    train(footage, tmp_path, "--accumulate", 2, steps=1)  # the advice works in the same folder
    assert (tmp_path / "last.safetensors").exists()


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="size"), memory.memory_advice(CPU, "advice"):
        torch.zeros(2) + torch.zeros(3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux grants memory that it does not have")
def test_more_than_is_free_fails_before_the_kernel_would_kill(monkeypatch):
    assert available() > 0
    monkeypatch.setattr("fastvp.runtime.memory.available", lambda: 1 << 28)
    with pytest.raises(MemoryError, match="advice"), memory.memory_advice(CPU, "advice"):
        torch.empty(1 << 30, dtype=torch.uint8)
    assert len(torch.empty(1 << 30, dtype=torch.uint8))  # the cap is lifted
