"""Time the host's share of an eager forward and backward pass, with the launcher stubbed. No GPU is needed.

The model runs on small CPU tensors in float32, through the launch plans that a GPU would get. PyTorch's heavy
operators only allocate their results. Compare the figure only with another run on the same machine.
"""

import argparse
import os
import statistics
import time
from contextlib import ExitStack
from unittest.mock import patch

os.environ.update(TRITON_INTERPRET="1", FASTVP_INTERPRETER_AS_GPU="1")  # read when fastvp is imported

import torch

import fastvp
from fastvp.kernels.launch import TritonLaunch
from fastvp.ops.core import plans, registration
from tests.compile.stubs import stub_arithmetic


def _default_plan(call, demanded):
    """In place of the first-use check, which no stub could pass."""
    return call.plan(call.candidates[0])


def host_times(preset, size, steps):
    """The processor seconds of each step after the first two."""
    model = fastvp.create_model(preset)
    frames = torch.rand(1, model.config.in_frames, model.config.channels, size, size)
    launching, times, _library = plans._launching, [], stub_arithmetic()
    with ExitStack() as stack:
        stack.enter_context(patch.object(registration, "choose", _default_plan))
        stack.enter_context(patch.object(TritonLaunch, "starter", lambda launch: lambda args: None))
        stack.enter_context(patch.object(plans, "_launching", lambda launch, _: launching(launch, True)))
        for _ in range(steps + 2):
            start = time.process_time()
            model.zero_grad()
            model(frames).sum().backward()
            times.append(time.process_time() - start)
    return times[2:]


def main():
    parser = argparse.ArgumentParser("python -m tests.compile.host", description=__doc__)
    presets = [
        name for name in fastvp.list_models() if name.startswith("mmvp")
    ]  # SIAM's CUDA has no CPU stand-in
    parser.add_argument("preset", nargs="?", choices=presets, default="mmvp-ucf")
    parser.add_argument("--size", type=int, default=32, help="the frames' side")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel writes its results, so they hold any bits
    times = host_times(options.preset, options.size, options.steps)
    print(
        f"Host time of a step: median {1e3 * statistics.median(times):.1f} ms, least {1e3 * min(times):.1f} ms"
    )


if __name__ == "__main__":
    main()
