"""Compiling one launch: through the JIT's own code with a driver that has no device, or through NVRTC."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastvp.csrc.runtime import cuda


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
    """What the JIT reads of a tensor: its dtype and alignment. PyTorch aligns every storage."""

    dtype: torch.dtype
    offset: int

    def data_ptr(self):
        return self.offset


def _pointers(value):
    if isinstance(value, torch.Tensor):
        return Pointer(value.dtype, value.storage_offset() * value.element_size())
    if isinstance(value, tuple):
        items = [_pointers(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _usage(cubin):
    """Registers a thread, bytes of stack (where spills go) and bytes of static shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return [max(map(int, re.findall(rf"\b{name}:(\d+)", report))) for name in ("REG", "STACK", "SHARED")]


class TritonLaunch:
    def __init__(self, launch):
        self.kernel, self.grid, self.name = launch.kernel, launch.grid, launch.name
        self.args, self.meta = _pointers(launch.args), launch.options
        bind = self.kernel.device_caches[DRIVER.architecture][-1]
        bound, specialisation, options = bind(*self.args, **self.meta)
        #: Equal for launches that share a binary.
        self.key = repr((self.name, specialisation, sorted(options.items())))
        constants = {p.name: bound[p.name] for p in self.kernel.params if p.is_constexpr}
        self.settings = " ".join(f"{name}={value}" for name, value in (constants | options).items())

    def compile(self, architecture):
        """The kernel's resources, and what its code uses that the contract restricts."""
        DRIVER.architecture = architecture
        compiled = self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.meta)
        uses = set()
        if re.search(r"\b(atom|red)\.\S*add\S*\.b?f\d\d", compiled.asm["ptx"]):
            uses.add("float atomics")
        if re.search(r"inputPrecision = tf32 : tensor<[\dx]+xf32>", compiled.asm["ttir"]):
            uses.add("TF32")
        registers, spilled, static = _usage(compiled.asm["cubin"])
        return cuda.Resources(registers, spilled, static + compiled.metadata.shared), uses


class CudaLaunch:
    def __init__(self, launch):
        self.key, self.grid, self.name = launch.kernel, launch.grid, launch.name
        groups = re.findall(r"constexpr int (.*?);", launch.kernel.source)
        self.settings = " | ".join(group.replace(" = ", "=").replace(",", "") for group in groups)

    def compile(self, architecture):
        return cuda.resources(self.key, architecture), set()


def compilable(launch):
    return CudaLaunch(launch) if isinstance(launch, cuda.CudaLaunch) else TritonLaunch(launch)
