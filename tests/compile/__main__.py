"""Compile each distinct launch of the presets for real GPUs. No GPU is needed.

Fails if a launch doesn't compile, overflows the card's shared memory or CUDA's grid, adds floats with atomics,
or uses TF32 where PyTorch's flags forbid it. Lists registers and spills.
"""

import argparse
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ.pop("TRITON_INTERPRET", None)  # read when fastvp and Triton are imported

import triton

from fastvp.models.presets import PRESETS
from fastvp.runtime.launches import intercept
from tests.compile.collect import PRECISIONS, run_contract, run_preset
from tests.compile.launches import compilable

#: The most shared memory that a block may ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
GRID = (2**31 - 1, 65_535, 65_535)
#: (launch, preset, precision), by the launch's key. Forked workers inherit it.
LAUNCHES = {}


def collect(presets, precisions):
    """Fill `LAUNCHES`. Returns the faults that show without compiling."""
    faults = []
    for precision in precisions:
        for preset in presets:

            def keep(launch, preset=preset, precision=precision):
                LAUNCHES.setdefault(launch.key, (launch, preset, precision))
                if any(size > limit for size, limit in zip(launch.grid, GRID, strict=False)):
                    faults.append(f"{launch.name} in {preset}: the grid {launch.grid} is past CUDA's limits")

            with intercept(lambda launch, keep=keep: keep(compilable(launch))):
                run_contract(precision) if preset == "contract" else run_preset(preset, precision)
    return faults


def check(job):
    """A line for the listing, the bytes spilled, and the faults."""
    key, architecture = job
    launch, preset, precision = LAUNCHES[key]
    title = f"sm_{architecture} {precision} {preset} {launch.name}"
    try:
        (registers, spilled, shared), uses = launch.compile(architecture)
    except Exception as error:
        return (
            f"{title}: does not compile",
            0,
            [f"{title} {launch.settings}: {error}\n{error.__cause__ or ''}"],
        )
    faults = [f"uses {use}" for use in sorted(uses) if (use, precision) != ("TF32", "tf32")]
    if shared > SHARED_MEMORY[architecture]:
        faults.append(f"needs {shared} bytes of shared memory, of {SHARED_MEMORY[architecture]}")
    line = f"{title}: {registers} registers, {shared} B shared, {spilled} B spilled [{launch.settings}]"
    return line, spilled, [f"{title} [{launch.settings}]: {fault}" for fault in faults]


def parse():
    parser = argparse.ArgumentParser("python -m tests.compile", description=__doc__)
    parser.add_argument(
        "--preset",
        nargs="+",
        choices=[*PRESETS, "contract"],
        default=list(PRESETS),
        help='"contract" is the test suite\'s odd shapes',
    )
    parser.add_argument("--dtype", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--arch", nargs="+", type=int, choices=SHARED_MEMORY, default=list(SHARED_MEMORY))
    parser.add_argument(
        "--kernel", default="", help="only kernels whose name matches this regular expression"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compiler processes")
    parser.add_argument("--list", action="store_true", help="list the launches and compile nothing")
    return parser.parse_args()


def main():
    options = parse()
    # A launch is judged under the first precision that makes it, so the one that allows TF32 comes last.
    faults = collect(options.preset, [precision for precision in PRECISIONS if precision in options.dtype])
    keys = [key for key, (launch, _, _) in LAUNCHES.items() if re.search(options.kernel, launch.name)]
    print(f"Triton {triton.__version__}: {len(keys)} distinct launches", flush=True)
    if not keys:
        sys.exit("No launch matches.")
    if options.list:
        for launch, preset, precision in map(LAUNCHES.get, keys):
            print(f"{precision} {preset} {launch.name} [{launch.settings}]")
        return
    jobs = [(key, architecture) for architecture in options.arch for key in keys]
    spills = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for line, spilled, found in pool.map(check, jobs):
            print(line, flush=True)
            spills += [(spilled, line)] * (spilled > 0)
            faults += found
    print(
        f"\n{len(spills)} of {len(jobs)} spill:",
        *(line for _, line in sorted(spills, reverse=True)),
        sep="\n",
    )
    print(f"\n{len(faults)} faults:", *faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
