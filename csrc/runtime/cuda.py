"""Compiling CUDA kernels with NVRTC and launching them through the driver.

Both come from `cuda-bindings`, which PyTorch's CUDA wheel installs along with NVRTC itself.
"""

import array
import contextlib
import functools
import importlib
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastvp.csrc.runtime import toolchain
from fastvp.csrc.runtime.toolchain import BuildError
from fastvp.runtime.torch_private import current_stream


class Kernel(NamedTuple):
    """A source that defines `extern "C" __global__ void name(...)`, and may include `file` of this folder."""

    name: str
    file: str
    source: str


class Resources(NamedTuple):
    """What a compiled kernel needs: registers a thread, bytes spilled a thread and shared bytes a block."""

    registers: int
    spills: int
    shared: int


@functools.cache
def _binding(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def _checked(result: tuple[Any, ...]) -> Any:
    """The value that a binding returned after its status."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


def _nvrtc(kernel: Kernel, arch: int) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    nvrtc, headers = _binding("nvrtc"), toolchain.read_sources(kernel.file)
    names = [name.encode() for name in headers]
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            kernel.source.encode(), b"kernel.cu", len(names), list(headers.values()), names
        )
    )
    try:
        options = [b"-std=c++17", b"-default-device", b"-Xptxas=-v", b"-arch=sm_%d" % arch]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        text = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, text))
        log = text.rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildError(f"NVRTC failed on {kernel.file} for sm_{arch}: {toolchain.complaint(log)}")
        code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def machine_code(kernel: Kernel, arch: int) -> bytes:
    """The cubin for an architecture such as 86, through the cache on disk."""
    version = _checked(_binding("nvrtc").nvrtcVersion())
    key = toolchain.digest(kernel, toolchain.read_sources(kernel.file), version)
    path = toolchain.cache_folder() / f"{kernel.name}-sm{arch}-{key}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    code, _ = _nvrtc(kernel, arch)
    with (
        contextlib.suppress(OSError),
        toolchain.publishing(path) as draft,
    ):  # a read-only cache only costs time
        draft.write_bytes(code)
    return code


def resources(kernel: Kernel, arch: int) -> Resources:
    """Compile for an architecture such as 86, which needs no GPU, and report what the kernel needs."""
    # NVRTC has a cache of its own, and a hit leaves no log.
    _, log = _nvrtc(kernel._replace(source=f"{kernel.source}\n// {uuid.uuid4()}\n"), arch)
    found = (
        re.search(pattern, log) for pattern in (r"Used (\d+) reg", r"(\d+) bytes stack", r"(\d+) bytes smem")
    )
    return Resources(*(int(match[1]) if match else 0 for match in found))


def _architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def _context(device: int) -> Any:
    driver = _binding("driver")
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@contextlib.contextmanager
def _driver(device: int) -> Iterator[Any]:
    """The driver, in PyTorch's context. A thread of autograd's may not have made it current yet."""
    driver = _binding("driver")
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        yield driver
    finally:
        _checked(driver.cuCtxPopCurrent())


@functools.cache
def _function(kernel: Kernel, device: int) -> Any:
    code = machine_code(kernel, _architecture(device))
    with _driver(device) as driver:
        module = _checked(driver.cuModuleLoadData(code))
        return _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))


@functools.cache
def unavailable(device: int) -> str | None:
    """Why no kernel can be compiled and loaded for a GPU, or None."""
    if torch.version.hip is not None:
        return "the CUDA kernels are built for NVIDIA GPUs"
    try:
        _function(Kernel("probe", "depthwise/stencil.h", 'extern "C" __global__ void probe() {}'), device)
    except ImportError:
        return "the CUDA kernels need the cuda-bindings package, at the major version of PyTorch's CUDA"
    except (RuntimeError, OSError) as error:
        return f"the CUDA kernels are unavailable: {toolchain.complaint(str(error))}"
    return None


class CudaLaunch(NamedTuple):
    """A `fastvp.runtime.launches.Launch`. The kernel takes one structure, with 8 bytes for each of `args`."""

    kernel: Kernel
    blocks: int
    threads: int
    device: int
    args: tuple[Any, ...]

    @property
    def name(self) -> str:
        return f"cuda.{self.kernel.name}"

    @property
    def grid(self) -> tuple[int, ...]:
        return (self.blocks,)

    @property
    def binary(self) -> str:
        return self.kernel.source

    def compile(self) -> None:
        _function(self.kernel, self.device)

    def starter(self) -> Callable[[Sequence[Any]], None]:
        function, device = _function(self.kernel, self.device), self.device
        shape = self.blocks, 1, 1, self.threads, 1, 1

        def start(args: Sequence[Any]) -> None:
            structure = packed(args)
            pointers = array.array("Q", [structure.buffer_info()[0]])
            with _driver(device) as driver:
                stream = driver.CUstream(current_stream(device))
                _checked(driver.cuLaunchKernel(function, *shape, 0, stream, pointers.buffer_info()[0], 0))

        return start


def packed(args: Sequence[Any]) -> array.array:
    """The bytes of a launch's structure: integers, and the addresses of tensors."""
    return array.array("q", [x.data_ptr() if isinstance(x, torch.Tensor) else x or 0 for x in args])
