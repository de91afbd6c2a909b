"""Compile each distinct launch of the presets for real GPUs, and look for faults. No GPU is needed.

Fails if a launch doesn't compile, overflows the card's shared memory or CUDA's grid, uses TF32 where PyTorch's flags
forbid it, or has one of the patterns in tests/compile/hazards.py. Lists registers and spills.
"""

import argparse
import multiprocessing
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

os.environ.pop("TRITON_INTERPRET", None)  # read when fastvp and Triton are imported

import triton

from fastvp.models.presets import PRESETS
from tests.compile.cards import CARDS, GRID
from tests.compile.collect import PRECISIONS, RunBodies, run_contract, run_preset


class Job(NamedTuple):
    """A binary to check, with the first launch of it and where that was made."""

    launch: Any
    architecture: int
    precision: str
    preset: str

    def __str__(self):
        return f"sm_{self.architecture} {self.precision} {self.preset} {self.launch.name}"


#: Forked workers inherit the jobs, whose kernels can't be pickled.
JOBS = []


def grid_faults(launch):
    """A list with the launch's fault, if its grid is too large."""
    too_large = any(size > limit for size, limit in zip(launch.grid, GRID, strict=False))
    return [f"{launch.name}: the grid {launch.grid} is past CUDA's limits"] * too_large


def collect(options):
    """A job for each binary, and the faults that show without compiling."""
    jobs, faults = {}, []
    # A binary is judged under the first precision that makes it, so the one that allows TF32 comes last.
    for precision in (precision for precision in PRECISIONS if precision in options.dtype):
        for preset in options.preset:
            recorder = RunBodies(options.arch, options.candidates)
            run_contract(recorder, precision) if preset == "contract" else run_preset(
                recorder, preset, precision
            )
            for launch, architectures in recorder.work.launches:
                faults += grid_faults(launch)
                for architecture in sorted(architectures) if re.search(options.kernel, launch.name) else ():
                    jobs.setdefault((launch.key, architecture), Job(launch, architecture, precision, preset))
    return list(jobs.values()), list(dict.fromkeys(faults))


def first_of_each(jobs, count):
    """The first jobs of each kernel on each architecture."""
    seen = Counter()
    for job in jobs:
        seen[job.launch.name, job.architecture] += 1
        if seen[job.launch.name, job.architecture] <= count:
            yield job


def check(job):
    """A line for the listing, the bytes spilled, and the faults."""
    settings, most = job.launch.settings, CARDS[job.architecture].shared
    try:
        (registers, spilled, shared), faults = job.launch.check(job.architecture, job.precision == "tf32")
    except Exception as error:
        return f"{job}: does not compile", 0, [f"{job} [{settings}]: {error!r}\n{error.__cause__ or ''}"]
    if shared > most:
        faults.append(f"needs {shared} bytes of shared memory, of {most}")
    line = f"{job}: {registers} registers, {shared} B shared, {spilled} B spilled [{settings}]"
    return line, spilled, [f"{job}: {'; '.join(faults)} [{settings}]"] if faults else []


def _check_inherited(index):
    return check(JOBS[index])


def parse():
    parser = argparse.ArgumentParser("python -m tests.compile", description=__doc__)
    add = parser.add_argument
    presets = [*PRESETS, "contract"]
    add(
        "--preset",
        nargs="+",
        choices=presets,
        default=list(PRESETS),
        help='"contract": the tests\' odd shapes',
    )
    add("--dtype", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--arch", nargs="+", type=int, choices=CARDS, default=list(CARDS))
    add("--candidates", action="store_true", help="every candidate for the tiles, and not only the defaults")
    add("--kernel", default="", help="only kernels whose name matches this regular expression")
    add(
        "--first", type=int, default=sys.maxsize, metavar="N", help="only the first N binaries of each kernel"
    )
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compiler processes")
    add("--list", action="store_true", help="list the launches and compile nothing")
    return parser.parse_args()


def main():
    options = parse()
    jobs, faults = collect(options)
    JOBS.extend(first_of_each(jobs, options.first))
    print(f"Triton {triton.__version__}: {len(JOBS)} binaries", flush=True)
    if not JOBS:
        sys.exit("No launch matches.")
    if options.list:
        print(*(f"{job} [{job.launch.settings}]" for job in JOBS), sep="\n")
        return
    spills = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for line, spilled, found in pool.map(_check_inherited, range(len(JOBS))):
            print(line + " FAULTY" * bool(found), flush=True)
            spills += [(spilled, line)] * (spilled > 0)
            faults += found
    print(
        f"\n{len(spills)} of {len(JOBS)} spill:",
        *(line for _, line in sorted(spills, reverse=True)),
        sep="\n",
    )
    print(f"\n{len(faults)} faults:", *faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
