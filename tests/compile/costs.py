"""List what a preset's forward and backward passes cost on a GPU, from its compiled kernels. No GPU is needed.

These are counts, not timings. `kernel_costs.Cost` defines the columns. `python -m tests.compile.host` times the host.
"""

import argparse
import os
import re
from collections import Counter, defaultdict

os.environ.pop("TRITON_INTERPRET", None)  # read when fastvp and Triton are imported

from fastvp.csrc.runtime import cuda
from fastvp.models.presets import PRESETS
from fastvp.runs.recipes import RECIPES
from tests.compile import kernel_costs
from tests.compile.cards import CARDS
from tests.compile.collect import PRECISIONS, RunBodies, run_model
from tests.compile.launches import CudaLaunch

_LINE = "{:<40}{:>9}{:>7}{:>6}{:>11}{:>10}{:>14}{:>10}{:>8}{:>11}  {}"
HEADER = _LINE.format(
    "",
    "launches",
    "loop",
    "MMAs",
    "issued, M",
    "padding",
    "requested, MB",
    "least, MB",
    "ratio",
    "occupancy",
    "",
)


def line(title, costs, settings=""):
    """A line of the listing, for a list of (launches, `Cost`). A single binary's has its loop and occupancy too."""

    def total(name):
        return sum(launches * getattr(cost, name) for launches, cost in costs)

    def ratio(a, b):
        return f"{total(a) / total(b):.2f}x" if total(b) else "-"

    first = costs[0][1]
    loop, mmas, occupancy = (first.loop, first.mmas, f"{first.occupancy:.0%}") if settings else ("", "", "")
    issued, requested, least = (f"{total(name) / 1e6:,.1f}" for name in ("issued", "requested", "least"))
    figures = issued, ratio("multiplies", "useful"), requested, least, ratio("requested", "least")
    return _LINE.format(
        title, sum(count for count, _ in costs), loop, mmas, *figures, occupancy, settings
    ).rstrip()


def cost_of(launch, architecture):
    if isinstance(launch, CudaLaunch):
        code, resources = (
            cuda.machine_code(launch.key, architecture),
            cuda.resources(launch.key, architecture),
        )
        return kernel_costs.untraced_cost(code, resources, launch.threads // 32, architecture)
    return kernel_costs.cost(launch.binary(architecture), architecture)


def list_kernels(work, architecture, pattern):
    """Print a line for each binary, then the totals of each kernel and of each of our operators."""
    costs, by_binary, by_kernel, by_operator = {}, defaultdict(list), defaultdict(list), defaultdict(list)
    for (launch, _), count in Counter(work.launches).items():
        if re.search(pattern, f"{launch.name} {launch.operator}"):
            if (size := (launch.key, launch.grid, launch.sizes)) not in costs:
                costs[size] = cost_of(launch, architecture)
            by_binary[launch.name, launch.settings, launch.key].append((count, costs[size]))
            by_kernel[launch.name].append((count, costs[size]))
            by_operator[launch.operator].append((count, costs[size]))
    print("\nBy binary", HEADER, sep="\n")
    for (name, settings, _), found in sorted(by_binary.items(), key=lambda item: item[0][0]):
        print(line(name, found, f"[{settings}]"))
    for title, groups in (("By kernel", by_kernel), ("By operator", by_operator)):
        print(f"\n{title}", HEADER, *(line(name, found) for name, found in sorted(groups.items())), sep="\n")


def step(options, **shape):
    recorder = RunBodies([options.arch], candidates=False)
    run_model(recorder, options.preset, options.dtype, **shape)
    return recorder.work


def list_step(work, options):
    """Print the step's launches and ATen calls, and the binaries that it and other shapes compile."""
    binaries = {launch.key for launch, _ in work.launches}
    commonest = ", ".join(f"{name} {count}" for name, count in work.aten.most_common(12))
    print(f"Launches: {len(work.launches)}")
    print(f"ATen calls that launch a kernel: {work.aten.total()} ({commonest})")
    print(f"Binaries compiled on a cold cache: {len(binaries)}")
    batch, size = RECIPES[options.preset].batch_size + 1, tuple(options.second_size)
    for title, shape in ((f"{size[0]}x{size[1]}", dict(size=size)), (f"batch {batch}", dict(batch=batch))):
        new = {
            launch.key: launch.name
            for launch, _ in step(options, **shape).launches
            if launch.key not in binaries
        }
        names = ", ".join(f"{name} {count}" for name, count in Counter(new.values()).most_common())
        print(f"New binaries at {title}: {len(new)}" + f" ({names})" * bool(new), flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.compile.costs", description=__doc__)
    parser.add_argument("preset", nargs="?", choices=PRESETS, default="mmvp-ucf")
    parser.add_argument("--dtype", choices=PRECISIONS, default="bfloat16")
    parser.add_argument("--arch", type=int, choices=CARDS, default=90)
    parser.add_argument("--second-size", type=int, nargs=2, default=(480, 720), metavar=("H", "W"))
    parser.add_argument(
        "--kernel", default="", help="only kernels or operators that match this regular expression"
    )
    parser.add_argument("--only", choices=("step", "kernels"), help="the step's counts compile nothing")
    options = parser.parse_args()
    print(f"{options.preset}, {options.dtype}, sm_{options.arch}")
    work = step(options)
    if options.only != "kernels":
        list_step(work, options)
    if options.only != "step":
        list_kernels(work, options.arch, options.kernel)


if __name__ == "__main__":
    main()
