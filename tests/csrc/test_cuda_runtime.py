"""NVRTC, its cache and the driver calls. None of this needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastvp.csrc.depthwise import cuda_bindings as depthwise_cuda
from fastvp.csrc.depthwise import groups
from fastvp.csrc.runtime import cuda, toolchain
from fastvp.nn.depthwise import INCEPTION_KERNELS
from fastvp.runtime.launches import intercept

pytest.importorskip("cuda.bindings.nvrtc")
EMPTY = cuda.Kernel("empty", "depthwise/stencil.h", 'extern "C" __global__ void empty() {}')

#: (T, H, W, channels) of the widest mixers of each SIAM preset.
SIAM = {
    "mnist": (10, 16, 16, 256),
    "weather": (12, 16, 32, 32),
    "human": (4, 64, 64, 512),
}


def planned(x, filters, steps=groups.Steps(), tiles=depthwise_cuda.Tiles()):  # noqa: B008
    """The distinct kernels of a forward and a backward pass."""
    layout, parameters, found = groups.layout(x.shape[1], filters), torch.empty(1, device="meta"), set()
    y = groups.empty_in_order_of(x, x[..., :: steps.down[1], :: steps.down[2]].shape)
    with intercept(lambda launch: found.add(launch.kernel)):
        tiles.forward(x, y, parameters, layout, steps)
        tiles.backward(y, x, x, parameters, parameters, layout, steps)
    return found


def siam_kernels(batch, frames, height, width, channels, tiles=depthwise_cuda.Tiles()):  # noqa: B008
    x = torch.empty(batch, height, width, frames, channels, dtype=torch.bfloat16, device="meta")
    inception = tuple(n for k in INCEPTION_KERNELS for n in (channels // 8, *k, 1))
    layers = (inception, 1), ((channels, 1, 5, 5, 1), 1), ((channels, 1, 7, 7, 1), 3)
    return [planned(x.permute(0, 4, 3, 1, 2), filters, groups.Steps(d), tiles) for filters, d in layers]


def assert_fits(kernels, arch=86, count=2):
    assert len(kernels) == count  # at stride 1 the input's gradient reuses the forward kernel
    for kernel in kernels:
        registers, spills, shared = cuda.resources(kernel, arch)
        assert registers > 0 and spills == 0 and 0 < shared <= 48 * 1024, kernel.source


@pytest.mark.parametrize(
    ("preset", "candidate"), [("mnist", 0), ("weather", 0), ("human", 0), ("human", 1), ("mnist", 2)]
)
def test_siam_compiles_without_spills(preset, candidate):
    for kernels in siam_kernels(16, *SIAM[preset], depthwise_cuda.candidates(86)[candidate]):
        assert_fits(kernels)


@pytest.mark.parametrize("staged", [False, True])
def test_a_new_frame_size_or_batch_compiles_nothing(staged):
    sizes = (16, 64, 64), (1, 2, 2), (3, 135, 240), (2, 37, 5)
    first, *others = (siam_kernels(b, 4, h, w, 512, depthwise_cuda.Tiles(staged)) for b, h, w in sizes)
    assert others == [first] * 3
    for layout in torch.contiguous_format, torch.channels_last:
        images = (torch.empty(b, 96, h + 2, w + 2, device="meta", memory_format=layout) for b, h, w in sizes)
        first, *others = (planned(x, (96, 1, 5, 5, 1), groups.Steps(down=(1, 2, 2))) for x in images)
        assert others == [first] * 3


@pytest.mark.parametrize(
    ("dtype", "layout", "size", "stride", "arch"),
    [
        (torch.float16, torch.contiguous_format, 7, 1, 75),
        (torch.bfloat16, torch.channels_last, 3, 1, 75),
        (torch.float32, torch.channels_last, 63, 1, 90),
        (torch.bfloat16, torch.channels_last, 5, 2, 90),
    ],
)
def test_images_compile_without_spills(dtype, layout, size, stride, arch):
    x = torch.empty(32, 96, 56, 56, dtype=dtype, device="meta", memory_format=layout)
    kernels = planned(x, (96, 1, size, size, 1), groups.Steps(down=(1, stride, stride)))
    assert_fits(kernels, arch, 2 if stride == 1 else 3)


def test_machine_code_is_cached_by_source_and_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = cuda.machine_code(EMPTY, 86)
    assert code.startswith(b"\x7fELF") and cuda.machine_code(EMPTY, 90) != code
    assert len(list(toolchain.cache_folder().iterdir())) == 2
    monkeypatch.setattr(cuda, "_nvrtc", lambda *_: (b"compiled again", ""))
    assert cuda.machine_code(EMPTY, 86) == code
    assert cuda.machine_code(EMPTY._replace(source=""), 86) == b"compiled again"


def test_a_compile_error_is_quoted():
    with pytest.raises(toolchain.BuildError, match=r"sm_86.*nonsense"):
        cuda.resources(EMPTY._replace(source="int x = nonsense;"), 86)


LAUNCH_ON_A_NEW_THREAD = """
import concurrent.futures
from fastvp.runtime.launches import submit
from fastvp.csrc.runtime import cuda

cuda._architecture, cuda.current_stream = lambda device: 86, lambda device: 1234
kernel = cuda.Kernel("empty", "depthwise/stencil.h", 'extern "C" __global__ void empty() {}')
assert cuda.unavailable(0) is None, cuda.unavailable(0)
with concurrent.futures.ThreadPoolExecutor() as pool:
    for blocks in (7, 70_000):
        pool.submit(submit, cuda.CudaLaunch(kernel, blocks, 128, 0, (2**40, -5))).result()
"""


@pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="stands in for Linux's driver"
)
def test_the_real_bindings_carry_a_launch_to_the_driver(gxx, tmp_path):
    source, driver = Path(__file__).with_name("fake_driver.c"), tmp_path / "libcuda.so.1"
    subprocess.run(
        [gxx, "-x", "c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver], check=True
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", LAUNCH_ON_A_NEW_THREAD], env=environment, text=True
    )
    assert output.splitlines() == [
        "function probe",
        "function empty",
        *(f"launch {n} 1 1, 128 1 1, shared 0, stream 1234, argument {2**40} -5" for n in (7, 70_000)),
    ]
