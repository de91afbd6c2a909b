"""Faults planted in the norm's forward kernel, and a small model that uses it.

As a script: `python -m tests.ops.core.planted FAULT` runs the model, and prints what happened as JSON.
"""

import itertools
import json
import os
import sys
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton
import triton.language as tl

import fastvp
from fastvp.kernels.launch import TritonLaunch, launch
from fastvp.kernels.norm import passes


@triton.jit(do_not_specialize=["place"])
def spoil_kernel(out, place, BY: tl.constexpr, TILES: tl.constexpr):
    tl.store(out + place, tl.load(out + place) + BY)


@triton.jit
def unfinished_kernel(out, TILES: tl.constexpr):
    tl.store(out + tl.arange(0, 3), 0.0)  # a range must be a power of two


def wrong(out, tiles, call):
    launch(spoil_kernel, (1,), out, 0, BY=1.0, TILES=tiles.elements)


def intermittent(out, tiles, call):
    launch(spoil_kernel, (1,), out, 0, BY=1e-5, TILES=tiles.elements)  # too little for any tolerance


def uncompilable(out, tiles, call):
    launch(unfinished_kernel, (1,), out, TILES=tiles.elements)


FAULTS = {"wrong": wrong, "intermittent": intermittent, "uncompilable": uncompilable, "fatal": wrong}


@contextmanager
def planted(fault, where=lambda tiles: True):
    """Yields the names of the kernels that are started meanwhile."""
    forward, starter, started, turns = passes.Tiles.forward, TritonLaunch.starter, [], itertools.count(1)

    def faulty(tiles, *args):
        out = forward(tiles, *args)
        if fault and where(tiles):
            FAULTS[fault](out, tiles, args)
        return out

    def watched(launch):
        start, name = starter(launch), launch.name

        def run(args):
            started.append(name)
            if "spoil" in name and fault == "fatal":
                os._exit(11)
            if "spoil" not in name or fault != "intermittent" or next(turns) % 3 == 0:
                start(args)

        return run

    with patch.object(passes.Tiles, "forward", faulty), patch.object(TritonLaunch, "starter", watched):
        yield started


def step(device, compiler=None):
    """The output, gradients and running statistics of a convolution and a fused norm."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        conv, norm = torch.nn.Conv2d(3, 16, 1).to(device), torch.nn.BatchNorm2d(16).to(device)
        x = torch.randn(2, 3, 6, 5).to(device, memory_format=torch.channels_last)

    def model(x):
        return fastvp.nn.norm.norm_act(conv(x), norm, 0.1)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        y = (torch.compile(model, backend=compiler, fullgraph=True) if compiler else model)(x)
        return y, *torch.autograd.grad(y.sin().sum(), [conv.weight, norm.weight]), *norm.buffers()


def assert_right(results, device):
    with fastvp.backend("reference"):
        torch.testing.assert_close(results, step(device), rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with planted(sys.argv[1]) as started, warnings.catch_warnings(record=True) as said:
        assert_right(step(device), device)
    print(json.dumps({"started": started, "warnings": [str(each.message) for each in said]}))
