"""Compiling one launch: through the JIT's own code with a driver that has no device, or through NVRTC."""

import math
import re
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastvp.csrc.runtime import cuda
from tests.compile import hazards
from tests.compile.binary import Binary


class Driver:
    """Each architecture is a device of its own, so the JIT keeps their kernels apart."""

    architecture = 86

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


DRIVER = Driver()
triton.runtime.driver.set_active(DRIVER)


@dataclass(frozen=True)
class Pointer:
    """What the JIT and the trace read of a tensor. PyTorch aligns every storage.

    Attributes:
        offset: The bytes from the start of its storage to its first element.
        storage: The bytes of that storage.
        size: The bytes of its elements.
        identity: Equal for the arguments of a launch that are one tensor.
    """

    dtype: torch.dtype
    offset: int
    storage: int
    size: int
    identity: int

    def data_ptr(self):
        return self.offset


def _pointer(x):
    if not isinstance(x, torch.Tensor):
        return x
    elements = math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    offset, size = x.storage_offset() * x.itemsize, elements * x.itemsize
    return Pointer(x.dtype, offset, x.untyped_storage().nbytes(), size, id(x))


def _sizes(launch):
    return tuple(x.shape if isinstance(x, torch.Tensor) else x for x in launch.args)


class TritonLaunch:
    """A launch without its tensors. `key` is equal for launches that share a binary."""

    def __init__(self, launch, operator):
        self.operator, self.sizes = operator, _sizes(launch)
        self.kernel, self.grid, self.name = launch.kernel, launch.grid, launch.name
        self.args, self.options = tuple(map(_pointer, launch.args)), launch.options
        bind = self.kernel.device_caches[DRIVER.architecture][-1]
        self.arguments, specialisation, options = bind(*self.args, **self.options)
        self.key = repr((self.name, specialisation, sorted(options.items())))
        constants = {p.name: self.arguments[p.name] for p in self.kernel.params if p.is_constexpr}
        self.settings = " ".join(f"{name}={value}" for name, value in (constants | options).items())

    def binary(self, architecture):
        DRIVER.architecture = architecture
        compiled = self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.options)
        return Binary(compiled, self.arguments, self.grid)

    def check(self, architecture, tf32):
        """The kernel's resources and its faults. `tf32` says whether PyTorch's flags allow that."""
        binary = self.binary(architecture)
        forbidden = ["uses TF32"] if hazards.tf32_products(binary) and not tf32 else []
        return cuda.Resources(*binary.resources), hazards.find(binary) + forbidden


class CudaLaunch:
    """The same for a CUDA kernel."""

    def __init__(self, launch, operator):
        self.operator, self.sizes = operator, _sizes(launch)
        self.key, self.grid, self.name, self.threads = launch.kernel, launch.grid, launch.name, launch.threads
        groups = re.findall(r"constexpr int (.*?);", launch.kernel.source)
        self.settings = " | ".join(group.replace(" = ", "=").replace(",", "") for group in groups)

    def check(self, architecture, tf32):
        return cuda.resources(self.key, architecture), []


def compilable(launch, operator=None):
    """A `fastvp.runtime.launches.Launch` in the form that can be compiled here. `operator` names what made it."""
    return (CudaLaunch if isinstance(launch, cuda.CudaLaunch) else TritonLaunch)(launch, operator)
