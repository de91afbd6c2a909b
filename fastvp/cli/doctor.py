"""`fastvp doctor`."""

import platform
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from fastvp.cli.kernels import Presets, chosen_presets, compile_with_progress

if TYPE_CHECKING:
    import torch


def _describe(device: "torch.device") -> str:
    import torch

    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        return f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {torch.version.cuda}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"cpu: {platform.machine()}, {capability}, threads: {torch.get_num_threads()}"


def _check_ops(device: "torch.device", dtype: "torch.dtype") -> list[str]:
    """Print a row for each op, and return the names of those that failed."""
    from fastvp.diagnosis.ops import examine
    from fastvp.ops.core.samples import samples

    print(f"\n{str(dtype).removeprefix('torch.'):<22}{'served by':<11}{'error':<9}check", flush=True)
    faults = []
    for name, sample in samples().items():
        found = examine(sample, device, dtype)
        verdict = "ok" if found.fault is None else f"FAILED: {found.fault}"
        print(f"{name:<22}{found.implementation:<11}{found.error:<9.1e}{verdict}")
        for other, reason in found.passed_over.items():
            print(f"  not {other}: {reason}", flush=True)
        faults += [] if found.fault is None else [name]
    return faults


def _check_presets(names: list[str], device: "torch.device", size: tuple[int, int] | None) -> None:
    """Have each preset use its kernels as in training, which checks those that have no verdict."""
    from fastvp.diagnosis.presets import preset_passes
    from fastvp.runtime.memory import memory_advice
    from fastvp.runtime.precision import choose_dtype

    print()
    for name in names:
        print(f"Checking the kernels of {name}", flush=True)
        run = preset_passes(name, device, choose_dtype("auto", device), 2, size)
        with memory_advice(device, "Name smaller presets, or give --size."):
            compile_with_progress(run, device)
            run()


def _show_verdicts(device: "torch.device") -> list[str]:
    """Print what is known of the card, and return the operators whose kernels failed."""
    from fastvp.ops.core import tables
    from fastvp.ops.core.first_use import pytorch_wins
    from fastvp.ops.core.verdicts import verdicts_of

    verdicts, table = verdicts_of(device), tables.table_of(device)
    print(f"\nVerdicts, kept in {verdicts.path}")
    for name, count in sorted(Counter(verdicts.proven().values()).items()):
        print(f"  {name}: {count} {'binary' if count == 1 else 'binaries'} passed")
    for failure in verdicts.failures:
        print(f"  FAILED in {failure.operator}, and replaced: {failure}")
    rows = (verdicts.timings | table).values()
    lost = sum(all(pytorch_wins(times, name) for name in times if name != tables.PYTORCH) for times in rows)
    print(f"PyTorch is faster, and runs, on {lost} of {len(rows)} kinds of call that were timed.")
    print(
        f"The tuning table has {len(table)} rows." if table else "No tuning table: `fastvp tune` makes one."
    )
    return [failure.operator for failure in verdicts.failures]


def doctor(
    presets: Presets = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Default: each preset's.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Forget the GPU's verdicts first, even on a kernel that crashed.")
    ] = False,
) -> None:
    """Say which implementation serves each op and why, and check it. On a GPU, check the presets' kernels too."""
    import torch

    from fastvp.ops.core.backends import checks_kernels
    from fastvp.ops.core.registration import forget_plans
    from fastvp.ops.core.verdicts import package_version, verdicts_of
    from fastvp.runs.values import parse_size
    from fastvp.runtime.devices import choose_device

    names, where = chosen_presets(presets), choose_device(device)
    frame = None if size is None else parse_size(size)
    print(f"fastvp {package_version('fastvp')}, Python {platform.python_version()} on {platform.system()}")
    print(
        f"PyTorch {torch.__version__}, Triton {package_version('triton')}, NumPy {package_version('numpy')}"
    )
    print(f"Device {_describe(where)}")
    if again and checks_kernels(where):
        verdicts_of(where).forget()
        forget_plans()
    dtypes = [torch.float32]
    if where.type == "cuda":
        dtypes.append(torch.bfloat16 if torch.cuda.get_device_capability(where) >= (8, 0) else torch.float16)
    faults = [name for dtype in dtypes for name in _check_ops(where, dtype)]
    if checks_kernels(where):
        _check_presets(names, where, frame)
        faults += _show_verdicts(where)
    if faults:
        print(
            f'\nFailed: {", ".join(dict.fromkeys(faults))}. fastvp.backend("reference") avoids the fast paths.'
        )
        raise typer.Exit(1)
    print("\nEvery op agrees with the reference, forward and backward. Errors are relative, against float64.")
