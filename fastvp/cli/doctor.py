"""`fastvp doctor`."""

import importlib.metadata
import platform
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: "torch.device") -> str:
    import torch

    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        return f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {torch.version.cuda}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"cpu: {platform.machine()}, {capability}, threads: {torch.get_num_threads()}"


def doctor(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Say which implementation serves each op and why, and check it against the reference."""
    import torch

    from fastvp.diagnosis import examine, samples
    from fastvp.runtime.devices import choose_device

    where = choose_device(device)
    print(f"fastvp {_version('fastvp')}, Python {platform.python_version()} on {platform.system()}")
    print(f"PyTorch {torch.__version__}, Triton {_version('triton')}, NumPy {_version('numpy')}")
    print(f"Device {_describe(where)}")
    dtypes = [torch.float32]
    if where.type == "cuda":
        dtypes.append(torch.bfloat16 if torch.cuda.get_device_capability(where) >= (8, 0) else torch.float16)
    faults = []
    for dtype in dtypes:
        print(f"\n{str(dtype).removeprefix('torch.'):<20}{'served by':<11}{'error':<9}check", flush=True)
        for name, sample in samples().items():
            found = examine(name, sample, where, dtype)
            verdict = "ok" if found.fault is None else f"FAILED: {found.fault}"
            print(f"{name:<20}{found.implementation:<11}{found.error:<9.1e}{verdict}")
            for other, reason in found.passed_over.items():
                print(f"  not {other}: {reason}", flush=True)
            faults += [] if found.fault is None else [name]
    if faults:
        print(
            f'\nFailed: {", ".join(dict.fromkeys(faults))}. fastvp.backend("reference") avoids the fast paths.'
        )
        raise typer.Exit(1)
    print("\nEvery op agrees with the reference, forward and backward. Errors are relative, against float64.")
