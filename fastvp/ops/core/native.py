"""The predicates that the ops in csrc/ share."""

import torch
from torch import Tensor

from fastvp.csrc.runtime import cpu, cuda
from fastvp.ops.core.dispatch import dtype_reason


@torch.compiler.assume_constant_result
def _library_reason(name: str) -> str | None:
    return cpu.unavailable(name)


def cpu_reason(name: str, x: Tensor) -> str | None:
    """Why the CPU library of csrc/`name`.cpp can't take `x`, or None. The first call may build it."""
    if x.device.type != "cpu":
        return f"the {name} library runs on the CPU, and the input is on {x.device.type}"
    return dtype_reason(x) or _library_reason(name)


@torch.compiler.assume_constant_result
def _device_reason(device: torch.device) -> str | None:
    return cuda.unavailable(device.index)


def cuda_reason(x: Tensor) -> str | None:
    """Why the CUDA kernels can't take `x`, which is on a GPU, or None."""
    return dtype_reason(x) or _device_reason(x.device)
