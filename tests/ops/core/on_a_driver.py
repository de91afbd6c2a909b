"""Launches through Triton's real compiler and launcher, on the stand-in for libcuda in triton_driver.c."""

import itertools
import os
import sys

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver

from fastvp.kernels.launch import launch
from fastvp.ops.core import plans
from fastvp.runtime.launches import intercept


@triton.jit(do_not_specialize=["free"])
def kernel(x, absent, step, free, factor, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK) * step + free
    tl.store(at, tl.load(at) * factor)


def body(x):
    launch(kernel, (3, 2), x[4:], None, 1, 7, factor=0.5, BLOCK=16, num_warps=2)
    return x


def main():
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the functions that get called
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 1234
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)

    launching = plans._launching
    plans._launching = lambda launch, by_address: launching(launch, True)  # as for tensors on a GPU
    plan, x = plans.Plan(body, [torch.empty(64)]), torch.empty(64)
    kernel[3, 2](x[4:], None, 1, 7, 0.5, BLOCK=16, num_warps=2)
    body(x)
    plan([x])

    launches = []
    with intercept(launches.append):
        for start, step, free in itertools.product((0, 1, 4), (1, 5, 16, 2**31), (1, 16)):
            launch(kernel, (1,), x[start:], None, step, free, 0.5, 16)
    pairs = {(each.binary, each.compile().hash) for each in launches}
    print("binaries", len(pairs), *(len(set(side)) for side in zip(*pairs, strict=True)))


if __name__ == "__main__":
    main()
