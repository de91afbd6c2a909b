"""Recording an operator's body and replaying it."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from fastvp.ops.core.plans import Plan
from fastvp.runtime.launches import intercept
from fastvp.runtime.torch_private import TorchDispatchMode

CONSTANT = torch.arange(3.0)


def body(a, b, factor):
    out = a.new_empty(2, 2, 3)
    out[0] = a.T[1:].T * factor
    torch.add(b[:, 1:], CONSTANT, out=out[1])
    out.view(torch.int32)[0, 0, 0].zero_()
    values, places = out.max(2)
    return out.mT, [values.sum(0), places]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_repeats_its_body_on_new_tensors_that_no_longer_share_memory(mode):
    with mode():
        shared = torch.randn(2, 4)
        plan = Plan(body, (shared, shared, 2.0))
        args = torch.randn(6, 4)[4:], torch.randn(2, 4), 2.0
        torch.testing.assert_close(plan(args), body(*args), check_stride=True)


def test_a_plan_makes_no_views_for_launches_keeps_no_argument_and_frees_as_it_goes():
    def chain(x):
        for _ in range(4):
            x = x[:].flatten().exp()
        return x

    x = torch.zeros(8)
    plan, argument, results = Plan(chain, (x,)), weakref.ref(x), []
    del x
    assert argument() is None

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is torch.ops.aten.exp.default and sum(r() is not None for r in results) <= 1
            y = function(*args)
            results.append(weakref.ref(y.untyped_storage()))
            return y

    x = torch.zeros(8)
    with Watch():
        plan((x,))
    assert len(results) == 4


def test_a_body_that_reads_values_is_refused():
    with pytest.raises(RuntimeError, match="read a value on the host"):
        Plan(lambda x: x * x.sum().item(), (torch.ones(2),))


def test_an_empty_grid_launches_nothing():
    kernels = pytest.importorskip("fastvp.kernels.composition.steps")
    launches = []
    with intercept(launches.append):
        for batch in (0, 3):
            kernels.Tiles().dots(*torch.zeros(2, batch, 1, 4, 4))
    assert [launch.grid for launch in launches] == [(3,)]


@pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="stands in for Linux's driver"
)
def test_a_plan_hands_the_driver_what_triton_would_and_tells_binaries_apart_as_it_does(gxx, tmp_path):
    include = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "include"
    source, driver = Path(__file__).with_name("triton_driver.c"), tmp_path / "libcuda.so.1"
    flags = ["-x", "c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", include]
    subprocess.run([gxx, *flags, source, "-o", driver], check=True)
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    *launches, binaries = subprocess.check_output(
        [sys.executable, "-m", "tests.ops.core.on_a_driver"],
        env=os.environ | folders | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[3],
        text=True,
    ).splitlines()
    assert len(launches) == 3 and len(set(launches)) == 1
    assert launches[0].startswith("launch 3 2 1, 64 threads, stream 1234: ") and launches[0].endswith(
        " 7 0.5"
    )
    assert binaries == "binaries 8 8 8"
